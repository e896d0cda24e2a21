"""Exports of models that read ids, features or prompts."""

import importlib

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer import Status
from tests import support
from tests.decoding import graphs
from tests.serving import classifiers
from tests.serving.files import batching_of
from tests.support import assert_close, floats, padded_ids

pytestmark = pytest.mark.tensorflow


def assert_same_tokens(served, own):
    assert [row[row != 0].tolist() for row in served] == [row[row != 0].tolist() for row in own]


def test_versions_count_up_and_ids_are_served_without_a_tokenizer(tmp_path):
    (tmp_path / "9").mkdir()
    model, source = support.perturbed(support.small_model()), padded_ids([9, 2, 4, 0])
    options = {"top_p": 0.9, "seed": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2}
    assert kt.export(model, tmp_path, signatures=[], max_source_length=8, **options).name == "10"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9"]
    source[2, 0] = support.VOCAB
    outputs = kt.ExportedModel(tmp_path)(source=source)
    assert outputs["status"].tolist() == [Status.SOURCE_CUT, 0, Status.BAD_INPUT, Status.EMPTY]
    assert_same_tokens(outputs["tokens"][1:2], model.generate(source[1:2], **options).tokens[0])
    # The server would pad these rows with their first id.
    assert batching_of(tmp_path / "10").max_execution_batch_size.value == 1


@pytest.mark.slow
def test_features_are_searched_and_scored(tmp_path):
    model, frames = graphs.feature_model(explicit_mask=True), floats(4, 8, 3)
    source = {"source": frames, "source_mask": np.arange(8) < np.array([[8], [5], [8], [8]])}
    version = kt.export(model, tmp_path, signatures=["score", "with_options"])
    exported, good = kt.ExportedModel(version), slice(0, 2)
    frames[2, 1, 1], frames[3] = np.nan, 3e38
    outputs, alone = exported(**source), {name: array[good] for name, array in source.items()}
    assert outputs["status"].tolist() == [0, 0, Status.BAD_INPUT, Status.NO_ANSWER]
    assert np.isfinite(outputs["score"]).all()
    assert_same_tokens(outputs["tokens"][good], model.generate(alone).tokens[:, 0])

    target = padded_ids([3, 5])
    scores = exported("score", **alone, target=target)["score"]
    assert_close(scores, model.score(alone, target).per_sentence)
    options = {"prefix": target, "max_length": [7, 7], "length_penalty": [0.6, 0.6]}
    own = model.generate(alone, prefix=target, max_length=7).tokens[:, 0]
    assert_same_tokens(exported("with_options", **alone, **options)["tokens"], own)


@pytest.mark.slow
def test_prompts_are_served_also_without_a_cache(tmp_path, tokenizer):
    target, embed = support.id_inputs()[1], kt.TokenEmbedding(tokenizer.vocab_size, 8)
    logits = embed(graphs.RunningSum()(embed(target)), reverse=True)
    model, prompts = kt.Seq2Seq({"target": target}, logits, tokenizer=tokenizer), ["one two", ""]
    with pytest.warns(kt.DecodingWarning):
        exported = kt.ExportedModel(kt.export(model, tmp_path, beam_size=2, max_length=4))
    assert exported.translate(prompts) == model.translate(prompts, beam_size=2, max_length=4)
    assert_close(
        exported("score", target=prompts)["score"], model.score(None, prompts).per_sentence
    )
    ids = [[model.start_id, *tokenizer.encode(prompts)[0]]]
    tokens = exported("tokens", prompt=ids, length=[len(ids[0])])["tokens"]
    assert support.whole(tokenizer.decode(tokens)) == exported.translate(prompts[:1])


@pytest.mark.slow
def test_a_lora_model_in_half_precision_loads_back(tmp_path):
    target = support.id_inputs()[1]
    embed, dense = kt.TokenEmbedding(11, 8, dtype="bfloat16"), keras.layers.Dense(11)
    model = kt.Seq2Seq({"target": target}, dense(embed(target)))
    dense.enable_lora(2)
    support.perturbed(model)
    loaded, ids = kt.load_model(kt.export(model, tmp_path, signatures=[])), padded_ids([4, 2])
    assert_close(loaded({"target": ids}), model({"target": ids}))


@pytest.mark.slow
def test_a_model_whose_weights_are_nan_is_not_published(tmp_path):
    model = graphs.language_model()
    model.weights[0].assign(model.weights[0] * np.nan)
    with pytest.warns(kt.DecodingWarning), pytest.raises(kt.ExportError, match="hold NaN"):
        kt.export(model, tmp_path, signatures=[], max_length=3)


@pytest.mark.slow
@pytest.mark.parametrize("searches", [True, False])
def test_recurrent_layers_are_exported_for_a_cpu_where_keras_sees_a_gpu(
    tokenizer, tmp_path, monkeypatch, searches
):
    import tensorflow as tf

    gru = keras.layers.GRU(graphs.WIDTH, return_sequences=True)
    both_ways = keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True))
    if searches:
        model = graphs.model_of(graphs.around(encode=lambda x: gru(both_ways(x))))
        settings = {"signatures": [], "beam_size": 1, "max_length": 3}
    else:
        embed = keras.layers.Embedding(tokenizer.vocab_size, 8, mask_zero=True)
        model = classifiers.functional(embed, both_ways, gru, keras.layers.GlobalAveragePooling1D())
        settings = {"tokenizer": tokenizer, "max_source_length": 16}
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)

    version = kt.export(model, tmp_path, **settings)
    assert b"Cudnn" not in (version / "saved_model.pb").read_bytes()
    afterwards = tf.function(gru, autograph=False).get_concrete_function(floats(2, 3, 8))
    assert "CudnnRNNV3" in {op.type for op in afterwards.graph.get_operations()}


@pytest.mark.slow
def test_a_model_that_reads_padding_answers_each_text_as_if_alone(tokenizer, tmp_path):
    source, target = support.id_inputs()
    embed = kt.PositionalEmbedding(tokenizer.vocab_size, 8, pad_id=None)
    logits = embed(kt.DecoderBlock(2, 8)(embed(target), embed(source)), reverse=True)
    model = support.perturbed(kt.Seq2Seq([source, target], logits, tokenizer=tokenizer))
    options, texts = {"beam_size": 1, "max_length": 3}, ["one", "two three four five", "", "two"]
    with pytest.warns(kt.DecodingWarning, match="padding"):
        exported = kt.ExportedModel(kt.export(model, tmp_path, signatures=["score"], **options))
    for signature, others in {"serving_default": {}, "score": {"target": ["eins"] * 4}}.items():
        together = exported(signature, text=texts, **others)["score"]
        rows = [{name: x[:1] for name, x in others.items()} | {"text": [text]} for text in texts]
        assert_close(together, np.concatenate([exported(signature, **x)["score"] for x in rows]))
    assert exported(text=[""])["status"] == [Status.EMPTY]
