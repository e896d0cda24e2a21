"""A large request is cut up, and comes back as if it had not been."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.backend import kernels
from tests import reference
from tests.decoding.graphs import around, model_of
from tests.support import assert_close, floats, numpy, padded_ids, teacher_forcing


@pytest.mark.tensorflow
@pytest.mark.parametrize("count", [0, 1, 5, 40])
def test_pieces_are_bounded_and_rows_keep_their_places(count):
    import tensorflow as tf

    from keras_transformer.backend.tf.loops import in_pieces

    def describe(sizes):
        return sizes, tf.fill(tf.shape(sizes), tf.size(sizes)), 0 * sizes + tf.reduce_max(sizes)

    sizes = np.random.default_rng(count).integers(1, 60, count, dtype="int32")
    run = tf.function(lambda x: in_pieces(describe, x, x, 6, 50), [tf.TensorSpec([None], tf.int32)])
    same, rows, largest = map(numpy, run(sizes))
    assert same.tolist() == sizes.tolist()
    assert (rows <= 6).all() and ((rows * largest <= 50) | (rows == 1)).all()
    assert count < 40 or rows.max() > 2


def test_each_row_of_a_large_request_gets_its_own_answer_and_score():
    model = model_of(around(norm_first=True))
    source = padded_ids(np.random.default_rng(0).integers(1, 5, 70).tolist())
    found = model.generate(source, beam_size=2)
    labels = found.tokens[:, 0]
    real = labels != 0
    losses = reference.cross_entropy(labels, numpy(model(teacher_forcing(source, labels)))) * real
    assert len(set(real.sum(1))) > 2
    assert_close(found.scores[:, 0], -losses.sum(1) / ((5 + real.sum(1)) / 6) ** 0.6, 1e-3)
    assert_close(model.score(source, labels).per_token, -losses, 1e-3)


@pytest.mark.tensorflow
def test_scores_inside_a_users_function_have_the_gradient_of_a_full_pass():
    import tensorflow as tf

    model, source, labels = model_of(around()), padded_ids([4, 2, 3]), padded_ids([2, 5, 1], seed=1)

    def gradient(total):
        with tf.GradientTape() as tape:
            value = total()
        return tf.convert_to_tensor(tape.gradient(value, model.weights[0]))

    def full_pass():
        logits = model(teacher_forcing(source, labels))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return -tf.reduce_sum(losses * (labels != 0))

    scored = tf.function(lambda *x: gradient(lambda: tf.reduce_sum(model.score(*x).per_token)))
    assert_close(scored(tf.constant(source), tf.constant(labels)), gradient(full_pass), 1e-3)


def test_a_mask_for_each_head_may_blind_one():
    layer = kt.MultiHeadAttention(4, num_key_value_heads=2)
    query, memory = floats(6, 1, 8), ops.convert_to_tensor(floats(2, 5, 8))
    mask = np.random.default_rng(0).random((1, 4, 1, 5)) < 0.6
    mask[:, 1] = False
    expected = layer(query, ops.repeat(memory, 3, 0), attention_mask=mask)
    pending, visible = keras.KerasTensor((None, 1, 8)), ops.convert_to_tensor(mask)
    step, _ = layer.start_decoding(kt.Decoding(2, 3, 4), pending, memory, attention_mask=visible)
    assert_close(
        step(ops.convert_to_tensor(0), (), ops.convert_to_tensor(query))[0], expected, 1e-5
    )


@pytest.mark.tensorflow
def test_large_weights_take_other_ops_to_the_same_result():
    rows, table, bias = floats(3, 512), floats(4200, 512), floats(4200)
    with kernels.tuned("search"):
        x, weights = ops.convert_to_tensor(rows), ops.convert_to_tensor(table)
        assert_close(kernels.tied_projection(weights)(x), rows @ table.T, 1e-3)
        assert_close(kernels.affine(x, ops.transpose(weights), bias), rows @ table.T + bias, 1e-3)
