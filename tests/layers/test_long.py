"""Attention in blocks, windows and remat give what the whole matrix gives, gradients included."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.layers import blockwise
from tests import reference
from tests.layers.gradients import outputs_and_gradients
from tests.support import assert_close, assert_same_weights, floats, numpy, perturbed

QUERY, VALUE = floats(2, 11, 8), floats(2, 14, 8, seed=1)
REAL = np.arange(14) < np.array([[14], [3]])
EXPLICIT = np.random.default_rng(0).random((2, 11, 14)) < 0.7
OFFSETS = np.arange(14) - np.arange(11)[:, None]

CASES = {
    "plain": ({}, {}),
    "padding, causal, rotary, grouped": (
        {"rotary_base": 10.0, "num_key_value_heads": 2},
        {"value_mask": REAL, "use_causal_mask": True},
    ),
    "window, padding": ({"sliding_window": 3, "value_dim": 3}, {"value_mask": REAL}),
    "window, causal, full mask": (
        {"sliding_window": 2},
        {"use_causal_mask": True, "attention_mask": EXPLICIT},
    ),
    "one row of mask": ({"sliding_window": 50}, {"attention_mask": REAL[:, None]}),
}


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK", 4)
    monkeypatch.setattr(blockwise, "LONG", 5)


def built(**options):
    layer = kt.MultiHeadAttention(4, 2, **options)
    layer.build(QUERY.shape, VALUE.shape)
    return perturbed(layer)


def assert_as_the_whole_matrix(layer, call, *arrays, compiled=None):
    def attend(query, value, bias=None, **more):
        return layer(query, value, attention_bias=bias, **call, **more)

    def whole(*tensors):
        return attend(*tensors, return_attention_scores=True)[0]

    found = outputs_and_gradients(layer, attend, *arrays, compiled=compiled)
    assert_same_weights(found, outputs_and_gradients(layer, whole, *arrays), 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_blocks_give_the_outputs_and_gradients_of_the_whole(name, short_blocks):
    options, call = CASES[name]
    assert_as_the_whole_matrix(built(**options), call, QUERY, VALUE)


@pytest.mark.parametrize("shape", [(1, 4, 11, 14), (2, 1, 1, 14)])
def test_a_bias_gets_its_gradient(shape, short_blocks):
    call = {"use_causal_mask": True}
    assert_as_the_whole_matrix(built(sliding_window=4), call, QUERY, VALUE, floats(*shape))


@pytest.mark.parametrize("query, value", [(QUERY[:1], VALUE), (QUERY, VALUE[:1])])
def test_one_row_may_serve_the_whole_batch(query, value, short_blocks):
    layer, tiled = built(), [np.broadcast_to(x, (2, *x.shape[1:])).copy() for x in (query, value)]
    assert_close(layer(query, value), reference.attention(layer, *tiled)[0])
    assert_as_the_whole_matrix(layer, {}, query, value)
    assert layer(keras.Input((3, 8), 1), keras.Input((None, 8))).shape == (None, 3, 8)


def test_queries_beyond_all_keys_see_nothing(short_blocks):
    assert_as_the_whole_matrix(built(sliding_window=2), {}, VALUE, QUERY[:, :3])


@pytest.mark.tensorflow
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("length", [5, 11])
def test_a_trace_for_any_length_chooses_as_it_runs(xla, length, short_blocks):
    layer = built(sliding_window=3, num_key_value_heads=2)
    call = {"use_causal_mask": True, "value_mask": REAL}
    assert_as_the_whole_matrix(layer, call, QUERY[:, :length], VALUE, compiled=xla)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_follows_the_formula(causal, short_blocks):
    layer, visible = built(sliding_window=3), (np.abs(OFFSETS) < 3) & (OFFSETS * causal <= 0)
    expected, _ = reference.attention(layer, QUERY, VALUE, visible=visible)
    assert_close(layer(QUERY, VALUE, use_causal_mask=causal), expected)


def test_no_block_is_larger_than_it_need_be(short_blocks, monkeypatch):
    from keras_transformer.layers import attention

    sizes, attend = [], attention.attend

    def spy(queries, keys, *rest):
        sizes.append((queries.shape[2], keys.shape[2]))
        return attend(queries, keys, *rest)

    monkeypatch.setattr(attention, "attend", spy)
    x = floats(1, 40, 8)
    built(sliding_window=3)(x, x, use_causal_mask=True)
    assert max(sizes) == (4, 6)


def test_dropout_in_blocks_is_drawn_again_for_the_gradient(short_blocks):
    """The outputs are linear in the values. So, with equal masks, they are gradient times value."""
    layer = built(dropout=0.5, use_bias=False)

    def summed(value):
        return ops.sum(layer(QUERY, value, VALUE, training=True)) * 1e-3  # sin(x) is x, there.

    total, gradient, *_ = outputs_and_gradients(layer, summed, floats(2, 14, 8, seed=2))
    assert_close((gradient * floats(2, 14, 8, seed=2)).sum() / total, 1, 1e-2)


def test_each_block_has_a_dropout_mask_of_its_own(short_blocks):
    same = np.tile(QUERY[:, :1], (1, 12, 1))
    outputs = numpy(built(dropout=0.5, seed=1)(same, VALUE, training=True))
    assert np.abs(outputs[:, :4] - outputs[:, 4:8]).max() > 0.01


@pytest.mark.tensorflow
def test_blocks_have_a_second_derivative(short_blocks):
    import tensorflow as tf

    def curvature(x, **call):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                outputs = tf.nest.flatten(layer(x, x, **call))[0]
            penalty = tf.reduce_sum(inner.gradient(outputs, x) ** 2)
        return outer.gradient(penalty, x)

    layer, x = built(), tf.constant(QUERY)
    traced = tf.function(curvature, [tf.TensorSpec([None, None, 8])], autograph=False)
    assert_close(traced(x), curvature(x, return_attention_scores=True), 1e-3)


# Remat.

DROPOUTS = {"dropout": 0.3, "attention_dropout": 0.3, "activation_dropout": 0.3}


def trained_once(block, compiled=None):
    """Two calls, so that the second shows whether the seeds have moved on."""

    def twice(x, memory):
        for _ in range(2):
            x = block(x, memory, memory_mask=REAL, training=True)
        return x

    keras.utils.set_random_seed(1)
    return outputs_and_gradients(block, twice, QUERY, VALUE, compiled=compiled)


def decoder(**options):
    keras.utils.set_random_seed(0)
    block = kt.DecoderBlock(2, 8, **DROPOUTS, **options)
    block.build(QUERY.shape, VALUE.shape)
    return block


@pytest.mark.parametrize(
    "compiled", [None, *(pytest.param(x, marks=pytest.mark.tensorflow) for x in (False, True))]
)
def test_remat_gives_equal_gradients_under_dropout(compiled):
    expected = trained_once(decoder(), compiled)
    assert_same_weights(trained_once(decoder(remat=True), compiled), expected, 1e-4)


def test_keras_remat_scope_does_the_same_also_in_blocks(short_blocks, monkeypatch):
    with keras.RematScope("full"):
        block = decoder()
    calls, call = [], block.feed_forward._as_function
    monkeypatch.setattr(block.feed_forward, "_as_function", lambda x: calls.append(x) or call(x))
    assert_same_weights(trained_once(block), trained_once(decoder()), 1e-4)
    assert len(calls) == (2 if keras.backend.backend() == "jax" else 4)  # JAX reuses its trace.


def test_remat_trains_with_fit_under_mixed_precision_and_keeps_its_penalties():
    def loss_and_weights(remat):
        keras.utils.set_random_seed(0)
        block = kt.EncoderBlock(
            2, 8, 0.3, kernel_regularizer="l2", dtype="mixed_bfloat16", remat=remat
        )
        block.build((None, None, 8))
        block.self_attention.projection_regularizer = keras.regularizers.L1(0.1)
        model = keras.Sequential([keras.Input((14, 8)), keras.layers.Masking(), block])
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        return [model.train_on_batch(VALUE * REAL[..., None], VALUE), *model.get_weights()]

    assert_same_weights(loss_and_weights(True), loss_and_weights(False), 2e-3)
