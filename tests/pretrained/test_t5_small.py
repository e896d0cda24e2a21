"""The real t5-small, from the hub."""

import keras
import numpy as np
import pytest

import keras_transformer as kt

pytestmark = pytest.mark.slow

NAME, PREFIX = "google-t5/t5-small", "translate English to German: "
TEXTS = ["The house is wonderful.", "Two children play with a red ball in the garden, don't they?"]


@pytest.fixture(scope="module")
def model():
    return kt.import_pretrained(NAME, prefix=PREFIX)


@pytest.mark.tensorflow
def test_its_export_translates_bare_text(model, tmp_path):
    exported = kt.ExportedModel(kt.export(model, tmp_path, signatures=[]))
    assert exported.translate(TEXTS[:1]) == ["Das Haus ist wunderbar."]


def test_it_agrees_with_transformers(model):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)
    source = tokenizer([PREFIX + text for text in TEXTS], padding=True, return_tensors="pt")
    ids = theirs.generate(**source, num_beams=4, max_length=64)
    assert model.translate(TEXTS) == tokenizer.decode(ids, skip_special_tokens=True)

    target = ids[:, :5]
    logits = model({"source": source.input_ids.int().numpy(), "target": target.int().numpy()})
    expected = theirs(**source, decoder_input_ids=target).logits.detach().numpy()
    np.testing.assert_allclose(keras.ops.convert_to_numpy(logits), expected, atol=1e-3)
