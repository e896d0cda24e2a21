import json
import shutil

import numpy as np
import pytest

import keras_transformer as kt
from tests import support
from tests.decoding import graphs
from tests.support import assert_close, floats, padded_ids

pytestmark = pytest.mark.tensorflow

# Everything else in an export must come from TensorFlow's own kernels.
TEXT_OPS = {"SentencepieceOp", "SentencepieceTokenizeOp", "SentencepieceDetokenizeOp"}

SESSION_ONLY = """
import sys
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

saved = SavedModel.FromString(open("1/saved_model.pb", "rb").read())
ops = {op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op}
print(*sorted(op for op in ops if not op_def_registry.get(op) or "Xla" in op or "PyFunc" in op))

import tensorflow_text
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    loaded = tf.compat.v1.saved_model.load(session, ["serve"], "1")
    signature = loaded.signature_def["serving_default"]
    feed = {signature.inputs["text"].name: ["four two", "one"]}
    print(session.run(signature.outputs["text"].name, feed).tolist())
assert "keras_transformer" not in sys.modules
"""


@pytest.fixture(scope="module")
def exported(translator, tmp_path_factory):
    return kt.ExportedModel(
        kt.export(translator, tmp_path_factory.mktemp("m"), max_source_length=9)
    )


def test_any_batch_and_length_is_answered_as_the_model_answers(exported, translator):
    texts = [source for source, _ in support.number_pairs(45, seed=3)] + ["one two three four five"]
    for batch in (texts, texts[:1], []):
        outputs, own = exported(text=batch), [t[0] for t in translator.translate_n_best(batch)]
        assert set(outputs) == {"text", "score", "truncated", "status"}
        assert {value.shape for value in outputs.values()} == {(len(batch),)}
        assert [text.decode() for text in outputs["text"]] == [t.text for t in own]
        assert_close(outputs["score"], np.array([t.score for t in own]))
        assert not outputs["status"].any()


def test_a_bad_row_gets_a_status_and_leaves_the_others_alone(exported):
    outputs = exported(text=["two one", " ", "three " * 5000, b"\xff one", "\0"])
    assert outputs["status"][:4].tolist() == [0, 1, 2, 3]
    assert outputs["text"][:2].tolist() == [b"zwei eins", b""]
    assert np.isfinite(outputs["score"]).all()
    assert_close(outputs["score"][0], exported(text=["two one"])["score"][0])


def test_a_process_without_the_package_answers_through_a_session(exported):
    assert not list(exported.path.glob("assets/*"))  # The vocabulary is in the graph.
    foreign_ops, answers = support.python(
        "-c", SESSION_ONLY, cwd=exported.path.parent
    ).stdout.splitlines()
    assert set(foreign_ops.split()) == TEXT_OPS
    assert answers == "[b'vier zwei', b'eins']"
    assert b"_XlaMustCompile" not in (exported.path / "saved_model.pb").read_bytes()


def test_weights_are_stored_once_and_without_the_optimizer(exported, translator):
    stored = sum(path.stat().st_size for path in exported.path.glob("variables/*.data*"))
    assert 1 <= stored / (4 * translator.count_params()) <= 1.1


def test_the_card_records_the_decoding(exported):
    card = json.loads((exported.path / "assets.extra" / "model_card.json").read_text())
    assert (card["format_version"], card["decoding"]["beam_size"]) == (1, 4)


def test_versions_count_up_and_ids_are_served_without_a_tokenizer(tmp_path):
    (tmp_path / "9").mkdir()
    model, source = support.perturbed(support.small_model()), padded_ids([9, 2, 4])
    options = {"top_p": 0.9, "seed": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2}
    assert kt.export(model, tmp_path, **options) == tmp_path / "10"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9"]
    tokens = kt.ExportedModel(tmp_path)(source=source)["tokens"]
    alone = model.generate(source[1:2], **options).tokens[0, 0]
    np.testing.assert_array_equal(tokens[1, : len(alone)], alone)


def test_features_are_served(tmp_path):
    model, frames = graphs.feature_model(), floats(3, 8, 3)
    outputs = kt.ExportedModel(kt.export(model, tmp_path, beam_size=1))(source=frames)
    np.testing.assert_array_equal(
        outputs["tokens"], model.generate(frames, beam_size=1).tokens[:, 0]
    )


def test_prompts_are_served_also_without_a_cache(tmp_path, tokenizer):
    target, embed = support.id_inputs()[1], kt.TokenEmbedding(tokenizer.vocab_size, 8)
    logits = embed(graphs.RunningSum()(embed(target)), reverse=True)
    model, prompts = kt.Seq2Seq({"target": target}, logits, tokenizer=tokenizer), ["one two", ""]
    with pytest.warns(kt.DecodingWarning):
        exported = kt.ExportedModel(kt.export(model, tmp_path, beam_size=2, max_length=4))
    assert exported.translate(prompts) == model.translate(prompts, beam_size=2, max_length=4)


def test_an_export_that_answers_differently_is_not_published(tmp_path, monkeypatch):
    from keras_transformer.serving.signatures import Server

    answer = Server._answer
    monkeypatch.setattr(
        Server,
        "_answer",
        lambda self, found, status: answer(self, found._replace(scores=found.scores - 1), status),
    )
    with pytest.raises(kt.ExportError, match="Nothing was published"):
        kt.export(graphs.language_model(), tmp_path, beam_size=1, max_length=2)
    assert not list(tmp_path.iterdir())


def test_a_graph_that_touches_files_is_not_loaded(exported, tmp_path):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(text):
        tf.io.write_file(str(tmp_path / "written"), "x")
        return {"text": text}

    tf.saved_model.save(tf.Module(), str(tmp_path / "1"), serve)
    shutil.copytree(exported.path / "assets.extra", tmp_path / "1" / "assets.extra")
    with pytest.raises(kt.InputError, match="WriteFile"):
        kt.ExportedModel(tmp_path)


def test_kerass_own_export_keeps_working(translator, tmp_path):
    import tensorflow as tf

    inputs = {"source": padded_ids([5, 2]), "target": padded_ids([3, 4])}
    translator.export(tmp_path / "plain", verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "plain"))
    assert_close(loaded.serve(inputs), translator(inputs))


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [("s3://bucket/m", {}, "not a local path"), ("m", {"n_best": 2}, "one answer per row")],
)
def test_mistakes_are_refused_before_any_work(translator, path, options, words):
    with pytest.raises(kt.InputError, match=words):
        kt.export(translator, path, **options)
