"""int8 in a SavedModel. The product is a private op of TensorFlow's, and these tests guard it."""

import os
import shutil

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.serving.files import GRAPH, INT8_OP, MODEL_ANSWERS
from keras_transformer.serving.runtime.exported import read_card
from keras_transformer.serving.weights import stored_weights
from tests import support
from tests.support import SHIPPED, floats

pytestmark = pytest.mark.tensorflow

WORDS = "I think that my old friend will not come to the party with her two dogs tomorrow".split()  # noqa: SIM905
ORDINARY = [
    f"{who} {what}."
    for who in ("Tom", "My sister", "The old man", "Our teacher")
    for what in ("is tired", "opened the window", "has two dogs", "lives in Boston", "can't swim")
]


def multiplied(matrix, rows):
    import tensorflow as tf

    spec = tf.TensorSpec([None, rows.shape[1]])
    return tf.function(lambda x: matrix.product()(x), [spec], autograph=False)(rows).numpy()


def int8_matrix(weights):
    from keras_transformer.serving.graph.int8.matrix import Int8Matrix

    return Int8Matrix(weights.T)


@pytest.mark.parametrize("width", [17, 512])
def test_the_product_is_that_of_the_integers_even_at_their_largest(width):
    """Without VNNI, the processor clips the sums of weights that use all of int8."""
    rng = np.random.default_rng(0)
    weights = np.vstack([floats(30, width), rng.choice([-1, 1], (9, width)), np.zeros((1, width))])
    rows = np.vstack([rng.integers(-127, 128, (20, width)), 127 * np.sign(weights[:-1])])
    rows[:, 0] = 127
    matrix = int8_matrix(weights.astype("float32"))
    values, steps, _ = (variable.numpy() for variable in matrix.variables)
    assert values.dtype == "int8"
    assert (np.abs(values * steps - weights.T) <= 0.501 * steps).all()
    for batch in (rows, rows[-1:], rows[:0]):
        found = multiplied(matrix, batch.astype("float32")) / steps.astype("float64")
        exact = batch.astype("int64") @ values.astype("int64")
        np.testing.assert_allclose(found, exact, rtol=1e-6, atol=0.25)


def test_a_rows_product_is_the_same_beside_any_others():
    matrix, rows = int8_matrix(floats(24, 40)), floats(5, 40, seed=1)
    rows[1], rows[2], rows[3, 7] = 0, rows[2] * 1e20, np.nan
    together = multiplied(matrix, rows)
    np.testing.assert_array_equal(together[4:], multiplied(matrix, rows[4:]))
    assert not together[1].any() and np.isnan(together[3]).all()


def test_a_few_huge_features_spoil_nothing_once_they_are_known():
    from keras_transformer.serving.graph.int8.matrix import Int8Matrix

    sizes = np.where(np.arange(64) < 2, 200, 1).astype("float32")
    weights, rows = floats(64, 50) / sizes[:, None], floats(40, 64, seed=1) * sizes
    plain, balanced = (Int8Matrix(weights, True, seen) for seen in (None, rows[:20]))
    exact = rows[20:] @ weights
    errors = [np.std(multiplied(x, rows[20:]) - exact) / exact.std() for x in (plain, balanced)]
    assert errors[0] > 0.3 and errors[1] < 0.03
    for found in (balanced.take(np.arange(50)).numpy().T, balanced.read().whole()):
        np.testing.assert_allclose(found * sizes[:, None], weights * sizes[:, None], atol=0.1)


_REORDERS = """
import numpy as np, tensorflow as tf
from keras_transformer.serving.graph.int8.matrix import Int8Matrix
matrix = Int8Matrix(np.ones((512, 2048), "float32"))
product = tf.function(lambda rows: matrix.product()(rows), [tf.TensorSpec([None, 512])])
for rows in (4, 128, 64, 1, 600):
    product(tf.ones((rows, 512)))
"""


@pytest.mark.slow
def test_a_kernel_is_laid_out_once_whatever_the_rows():
    log = support.python("-c", _REORDERS, ONEDNN_VERBOSE="1").stdout
    assert log.count(",convolution,") == 5
    assert sum(",reorder," in line and "2048x512" in line for line in log.splitlines()) == 1


class OwnMatrix(keras.Layer):
    supports_masking = True

    def build(self, shape):
        self.matrix = self.add_weight((shape[-1], 64))

    def call(self, inputs):
        return ops.matmul(inputs, self.matrix) + self.matrix[0]


def test_keras_layers_multiply_in_int8_and_are_left_as_they_were():
    import tensorflow as tf

    ids = keras.Input((None,), dtype="int32")
    tied, plain = layers.ReversibleEmbedding(50, 64, mask_zero=True), layers.Embedding(50, 64)
    dense, ours = layers.Dense(64, "tanh"), kt.FeedForward(64)
    x = tied(ids)
    x = layers.MultiHeadAttention(2, 32)(x, x) + plain(ids)
    model = keras.Model(ids, tied(OwnMatrix()(ours(dense(x))), reverse=True))
    for layer in (dense, plain):
        layer.enable_lora(2)
    ours.inner_dense.add_adapter(2, 2)
    batch, before = support.padded_ids([5, 2]), support.perturbed(model, 0.1).get_weights()
    expected = model(batch).numpy()

    with stored_weights(model, int8=True) as variables:
        traced = tf.function(model.__call__, autograph=False).get_concrete_function(batch)
    assert 0 < np.linalg.norm(traced(batch) - expected) < 0.04 * np.linalg.norm(expected)
    assert [op.type for op in traced.graph.get_operations()].count(INT8_OP) == 8
    assert set(map(id, traced.variables)) <= set(map(id, variables))
    assert sum(x.dtype == "int8" for x in variables) == 10
    assert all(x.dtype == "int8" or np.prod(x.shape) <= 64 for x in variables)
    np.testing.assert_array_equal(model(batch), expected)
    support.assert_same_weights(model.get_weights(), before)
    assert "call" not in vars(dense)


def test_what_cannot_work_is_refused_at_once(tmp_path, monkeypatch):
    model = support.small_model()
    with pytest.raises(kt.InputError, match="must be one of None, 'int8'"):
        kt.export(model, tmp_path, quantization="int4")
    with pytest.raises(kt.InputError, match="XLA cannot"):
        kt.export(model, tmp_path, quantization="int8", xla=True)
    monkeypatch.setattr("keras_transformer.serving.graph.int8.matrix.INT8_OP", "_Absent")
    with pytest.raises(kt.InputError, match=r"cannot export in int8.*x86"):
        kt.export(model, tmp_path, quantization="int8")
    model.quantize("int8")
    with pytest.raises(kt.InputError, match="already quantized"):
        kt.export(model, tmp_path, quantization="int8")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    out = tmp_path_factory.mktemp("int8")
    flags = ["--quantization", "int8", "--signatures", "serving_default"]
    assert not main(["export", str(SHIPPED), "--out", str(out), *flags])
    return out / "1"


def sentences(count):
    rng = np.random.default_rng(0)
    starts, lengths = rng.integers(0, 8, count), rng.integers(2, 14, count)
    return [" ".join(WORDS[at : at + n]) + "." for at, n in zip(starts, lengths, strict=True)]


@pytest.mark.slow
def test_it_is_small_and_close_to_the_model_and_says_so(rounded, capsys):
    sizes = [sum(x.stat().st_size for x in v.glob("variables/*")) for v in (rounded, SHIPPED)]
    assert sizes[0] <= 0.3 * sizes[1]
    exported = kt.ExportedModel(rounded)
    found, own = (x.translate(ORDINARY) for x in (exported, kt.ExportedModel(SHIPPED, [])))
    assert sum(map(str.__eq__, found, own)) >= 0.8 * len(ORDINARY)
    for name in ("about", "n_best", "sampling"):
        assert exported.card[name] == read_card(SHIPPED)[name]
    assert exported.card["decoding"]["length_penalty"] == 1.0
    stated = exported.card["quantization"]
    assert "private" in stated["needs"] and "x86" in stated["needs"]
    assert 0 < stated["divergence"] < 0.01 and stated["agreement"] > 0.8
    assert not main(["verify", str(rounded), "--repeats", "1"])
    assert "scores differ from the model's by" in capsys.readouterr().out
    with pytest.raises(kt.InputError, match="int8"):
        kt.load_model(rounded)


@pytest.mark.slow
def test_a_rows_answer_does_not_depend_on_its_batch(rounded):
    """One float that rounds otherwise would move a score by a thousandth or so."""
    exported, texts = kt.ExportedModel(rounded), sentences(30)
    together = exported(text=[*texts, " ".join(WORDS * 9)])
    for at, text in enumerate(texts):
        alone = exported(text=[text])
        assert alone["text"][0] == together["text"][at]
        assert alone["score"][0] == pytest.approx(together["score"][at], abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif("OLD_TENSORFLOW" not in os.environ, reason="`make test-slow` installs it")
def test_it_answers_alike_on_tensorflow_2_20(rounded, monkeypatch):
    new = kt.verify_export(rounded, repeats=1)
    monkeypatch.setenv("PYTHONPATH", os.environ["OLD_TENSORFLOW"])
    old = kt.verify_export(rounded, repeats=1)
    assert INT8_OP in old.ops and old.distance == pytest.approx(new.distance, abs=0.01)
    texts = [seen.outputs["serving_default"]["text"][0] for seen in (old, new)]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_a_machine_without_the_op_is_told_so(rounded, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    copy = shutil.copytree(rounded, tmp_path / "1")
    saved = SavedModel.FromString((copy / GRAPH).read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            node.op = node.op.replace(INT8_OP, f"{INT8_OP}Absent")
    (copy / GRAPH).write_bytes(saved.SerializeToString())
    for use in (kt.verify_export, lambda path: kt.ExportedModel(path).translate(["Hi."])):
        with pytest.raises(kt.ExportError, match=r"cannot run the int8 export.*x86"):
            use(copy)


@pytest.mark.slow
def test_a_model_that_int8_would_ruin_is_not_published(tmp_path):
    """One huge input leaves nothing of the others, although no weight reads it."""
    target, inner = support.id_inputs()[1], layers.Dense(16)
    x = layers.Embedding(support.VOCAB, 16)(target) * 100.0 + np.eye(16, dtype="float32")[0] * 1e5
    model = kt.Seq2Seq({"target": target}, layers.Dense(support.VOCAB)(inner(x)))
    inner.kernel.assign(inner.kernel * (np.arange(16) > 0)[:, None])
    with pytest.raises(kt.ExportError, match="diverge from the model's"):
        kt.export(model, tmp_path, quantization="int8", signatures=[], beam_size=1, max_length=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_classifier_gets_it_and_verification_sees_damage(tokenizer, tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = kt.EncoderBlock(2, 64)(kt.PositionalEmbedding(tokenizer.vocab_size, 32)(ids))
    model = keras.Model(ids, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    version = kt.export(model, tmp_path, tokenizer=tokenizer, labels=[*"abc"], quantization="int8")
    seen, exported = kt.verify_export(version, repeats=1), kt.ExportedModel(version)
    assert INT8_OP in seen.ops and 0 < seen.distance["gap"] < 0.02
    texts = ["one two", "five four three two one " * 5, "four", "one two three " * 3]
    alone = [exported(text=[text])["scores"][0] for text in texts]
    support.assert_close(exported(text=texts)["scores"], np.array(alone), 1e-6)

    answers = dict(np.load(version / MODEL_ANSWERS))
    np.savez(version / MODEL_ANSWERS, **answers | {"scores": answers["scores"] + 0.5})
    with pytest.raises(kt.ExportError, match="differ from its model's"):
        kt.verify_export(version, repeats=1)
