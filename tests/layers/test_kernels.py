"""Each tuned twin is taken where it should be, and computes what its portable form does."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import nested_layers
from tests import support
from tests.support import assert_close, assert_same_weights, floats, padded_ids, teacher_forcing

on_tensorflow = pytest.mark.tensorflow

ROWS, COLUMNS = floats(3, 5, 2), np.array([[4, 0], [1, 1], [2, 3]], "int32")
SMALL, LARGE = floats(70, 16, seed=1), floats(4200, 512, seed=1)


@pytest.fixture
def taken(monkeypatch):
    """The names of the twins that have been called."""
    from keras_transformer.backend.tf import twins

    names = set()

    def spy(twin):
        return lambda *args, **kwargs: names.add(twin.__name__) or twin(*args, **kwargs)

    for twin in {x for p in ("training", "search", "xla") for x in kernels._twins(p).values()}:
        monkeypatch.setattr(twins, twin.__name__, spy(twin))
    return names


@on_tensorflow
def test_search_takes_its_twins_and_a_plain_call_takes_none(taken):
    model, source = support.small_model(), padded_ids([3, 2])
    model(teacher_forcing(source, source))
    assert not taken
    model.generate(source, max_length=3)
    products = {"affine", "small_matmul", "tied_projection"}
    assert taken == products | {"softmax", "take", "pick", "log_sum_exp"}


@on_tensorflow
def test_fit_takes_its_twins(taken):
    embed, ids = kt.TokenEmbedding(support.VOCAB, 8), padded_ids([3, 2])
    target = support.id_inputs()[1]
    model = kt.Seq2Seq({"target": target}, embed(kt.DecoderBlock(2, 8)(embed(target)), True))
    model.compile("sgd")
    model.train_on_batch({"target": ids}, ids)
    assert taken == {"layer_norm", "dropout"}


@on_tensorflow
@pytest.mark.parametrize(
    ("dtype", "twins"), [("float32", {"blocked_projection"}), ("float16", set())]
)
def test_xla_takes_its_twin_but_not_in_half_precision(taken, dtype, twins):
    with kernels.tuned("xla"):
        kt.TokenEmbedding(70, 2, dtype=dtype)(ROWS, reverse=True)
    assert taken == twins


@pytest.mark.parametrize("purpose", [None, "search", "xla"])
@pytest.mark.parametrize("table", [SMALL, LARGE], ids=["small", "large"])
def test_products_of_any_size_equal_numpys(purpose, table):
    rows, bias = floats(3, table.shape[1]), floats(len(table))
    with kernels.tuned(purpose):
        x, weights, shift = map(ops.convert_to_tensor, (rows, table, bias))
        assert_close(kernels.tied_projection(weights)(x), rows @ table.T, 1e-3)
        assert_close(kernels.affine(x, ops.transpose(weights), shift), rows @ table.T + bias, 1e-3)


@pytest.mark.parametrize("purpose", [None, "search"])
def test_the_small_kernels_equal_numpys(purpose):
    rows, columns = ops.convert_to_tensor(ROWS), ops.convert_to_tensor(COLUMNS)
    odds = np.exp(ROWS)
    with kernels.tuned(purpose):
        assert_close(kernels.take(rows, columns[1]), ROWS[[1, 1]])
        assert_close(kernels.pick(rows, columns), ROWS[np.arange(3)[:, None], COLUMNS])
        assert_close(kernels.small_matmul(rows, rows, True), ROWS @ ROWS.swapaxes(1, 2))
        assert_close(kernels.softmax(rows), odds / odds.sum(-1, keepdims=True))
        assert_close(kernels.log_sum_exp(rows[0], ops.max(rows[0], 1)), np.log(odds[0].sum(1)))


@on_tensorflow
@pytest.mark.parametrize("rate", [0.001, 0.15, 0.9, 0.999])
def test_cheap_dropout_keeps_its_rate_and_the_mean(rate):
    import tensorflow as tf

    ones, seeds = tf.ones((37, 111)), keras.random.SeedGenerator(0)
    with kernels.tuned("training"), tf.GradientTape() as tape:
        tape.watch(ones)
        draws = [kernels.dropout(ones, rate, seeds) for _ in range(200)]
    spread = 4 * (rate * (1 - rate) / 8e5) ** 0.5 + 4e-4
    assert np.mean(np.equal(draws, 0)) == pytest.approx(rate, abs=spread)
    assert_close(np.unique(draws), [0, 1 / (1 - rate)], 1e-3)
    assert_close(tape.gradient(draws[0], ones), draws[0], 1e-6)


@on_tensorflow
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_tuned_block_has_the_gradients_of_the_portable_one(use_bias):
    import tensorflow as tf

    block, inputs = kt.DecoderBlock(2, 8, use_bias=use_bias), [floats(3, 4, 8), floats(1, 6, 8)]
    block.build((None, None, 8), (None, None, 8))
    support.perturbed(block)

    def outputs_and_gradients(purpose):
        # Free shapes, so that only the running graph learns which operands are broadcast.
        @tf.function(input_signature=[[tf.TensorSpec([None, None, 8])] * 2], autograph=False)
        def run(inputs):
            with kernels.tuned(purpose), tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = block(*inputs)
                loss = tf.reduce_sum(tf.sin(outputs))
            return [outputs, *tape.gradient(loss, [*inputs, *block.weights])]

        return [tensor.numpy() for tensor in run(inputs)]

    assert_same_weights(outputs_and_gradients("training"), outputs_and_gradients(None), 1e-4)


@on_tensorflow
def test_grappler_is_off_only_within_the_call():
    import tensorflow as tf

    from keras_transformer.backend.tf.tracing import without_grappler

    # Grappler makes this one `log1p`, which does not round a small x away.
    def log_of_sum():
        return tf.function(lambda x: tf.math.log(1 + x))(tf.constant(1e-10)).numpy()

    assert without_grappler(log_of_sum)() == 0
    assert log_of_sum() > 0


@on_tensorflow
def test_a_function_that_is_traced_once_is_not_inlined_again():
    import tensorflow as tf

    from keras_transformer.backend.tf.tracing import traced_once

    # Inlined, the sum and the logarithm would become `log1p`, as above.
    add_one = traced_once(by_shape=True)(lambda x: 1 + x)
    assert tf.function(lambda x: tf.math.log(add_one(x)))(tf.constant(1e-10)) == 0


def test_nested_layers_reach_every_depth():
    block = kt.EncoderBlock(2, 8)
    block.build((None, None, 8))
    assert {block, block.self_attention.key_dense} <= set(nested_layers(block))
