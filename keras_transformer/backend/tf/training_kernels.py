"""The forms of `kernels` for training in float32 on TensorFlow's CPU ops.

There each op is one pass over memory, and nothing fuses them, so these make fewer passes. Each is
also traced once and then called, since the wait for a first step follows the size of the graph.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_transformer.backend.tensors import HIDDEN
from keras_transformer.backend.tf.tracing import traced_once

Saved = tuple[tf.Tensor, ...]  # What a gradient needs of its forward pass.


def _joined(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> tf.Tensor:
    """`forward(*inputs)` gives outputs and `Saved`; `backward(upstream, saved)`, the gradients."""

    @tf.custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
        outputs, saved = forward(*inputs)

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            gradients = backward(tf.convert_to_tensor(upstream), saved)
            return [_shaped(g, x.shape) for g, x in zip(gradients, inputs, strict=True)]

        return outputs, gradient

    return differentiable(*map(tf.convert_to_tensor, inputs))


def _shaped(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """A trace that serves several shapes knows none of them."""
    tensor.set_shape(shape)
    return tensor


def layer_norm(inputs: tf.Tensor, gamma: Any, beta: Any, epsilon: float) -> tf.Tensor:
    beta = tf.zeros(inputs.shape[-1]) if beta is None else beta
    outputs = _joined(lambda *x: _norm(*x, epsilon), _norm_gradients, inputs, gamma, beta)
    return _shaped(outputs, inputs.shape)


@traced_once()
def _norm(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, Saved]:
    rows = tf.reshape(inputs, (-1, tf.size(gamma)))
    centered = rows - tf.reduce_mean(rows, 1, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centered), 1, keepdims=True) + epsilon)
    normal = centered * inverse
    outputs = tf.reshape(tf.nn.bias_add(normal * gamma, beta), tf.shape(inputs))
    return outputs, (normal, inverse, gamma)


@traced_once()
def _norm_gradients(upstream: tf.Tensor, saved: Saved) -> Saved:
    normal, inverse, gamma = saved
    shape, upstream = tf.shape(upstream), tf.reshape(upstream, tf.shape(normal))
    aligned, column = upstream * normal, gamma[:, None] / tf.cast(tf.size(gamma), tf.float32)
    inner = upstream * gamma - upstream @ column - normal * (aligned @ column)
    return tf.reshape(inner * inverse, shape), tf.reduce_sum(aligned, 0), tf.reduce_sum(upstream, 0)


def dropout(inputs: tf.Tensor, rate: float, seeds: Any) -> tf.Tensor:
    mask = _shaped(_dropout_mask(tf.shape(inputs), rate, seeds.next()), inputs.shape)
    return _joined(lambda x: (x * mask, ()), lambda upstream, _: [upstream * mask], inputs)


@traced_once()
def _dropout_mask(shape: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Spends one random byte on an element, not four: the generator is most of dropout's cost."""
    size = tf.reduce_prod(shape)
    words = tf.raw_ops.StatelessRandomUniformFullInt(
        shape=[size // 4 + 2], seed=seed, dtype=tf.int32
    )
    draws = tf.reshape(tf.bitcast(words, tf.uint8), (-1,))
    # The threshold is rounded up or down at random, so that the rate is not bound to 256ths.
    threshold = tf.cast(rate * 256 + tf.cast(draws[-1], tf.float32) / 256, tf.int32)
    kept = draws[:size] >= tf.cast(tf.minimum(threshold, 255), tf.uint8)
    scale = tf.cast(threshold < 256, tf.float32) / (1 - rate)
    return tf.reshape(tf.cast(kept, tf.float32) * scale, shape)


def split_heads(rows: tf.Tensor, sequence: tf.Tensor, heads: int) -> tf.Tensor:
    shape = (sequence.shape[0], heads, sequence.shape[1], rows.shape[1] // heads)
    sizes = tf.shape(sequence)
    split = _joined(lambda x: (_split(x, sizes, heads), ()), lambda g, _: [_join(g)[0]], rows)
    return _shaped(split, shape)


def join_heads(heads: tf.Tensor, width: int) -> tf.Tensor:
    def gradients(upstream: tf.Tensor, saved: Saved) -> list[tf.Tensor]:
        return [_split(upstream, saved[0], heads.shape[1])]

    return _shaped(_joined(_join, gradients, heads), (None, width))


@traced_once()
def _split(rows: tf.Tensor, sizes: tf.Tensor, heads: int) -> tf.Tensor:
    by_time = tf.reshape(rows, (sizes[0], sizes[1], heads, tf.shape(rows)[1] // heads))
    return tf.transpose(by_time, (0, 2, 1, 3))


@traced_once()
def _join(heads: tf.Tensor) -> tuple[tf.Tensor, Saved]:
    by_time = tf.transpose(heads, (0, 2, 1, 3))
    sizes = tf.shape(by_time)
    return tf.reshape(by_time, (-1, sizes[2] * sizes[3])), (sizes,)


def masked_attention(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, visible: tf.Tensor, scale: float
) -> tf.Tensor:
    """A query that sees no key gets zeros. `visible` may be None."""
    visible = tf.ones((1, 1, 1, 1), tf.bool) if visible is None else visible
    mixed = _joined(
        lambda *heads: _attention(*heads, visible, scale),
        lambda upstream, saved: _attention_gradients(upstream, saved, scale),
        *(queries, keys, values),
    )
    return _shaped(mixed, (None, *queries.shape[1:3], values.shape[3]))


@traced_once()
def _attention(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, visible: tf.Tensor, scale: float
) -> tuple[tf.Tensor, Saved]:
    """The scale and the mask are applied to the weights, which short sentences keep small."""
    seen = tf.cast(visible, tf.float32)
    scores = tf.matmul(queries, keys, transpose_b=True) * scale + (1 - seen) * HIDDEN
    weights = tf.nn.softmax(scores) * seen
    return weights @ values, (queries, keys, values, weights)


@traced_once()
def _attention_gradients(upstream: tf.Tensor, saved: Saved, scale: float) -> Saved:
    queries, keys, values, weights = saved
    aligned = tf.matmul(upstream, values, transpose_b=True) * weights
    by_scores = (aligned - weights * tf.reduce_sum(aligned, -1, keepdims=True)) * scale
    by_keys = tf.matmul(by_scores, queries, transpose_a=True)
    gradients = (by_scores @ keys, by_keys, tf.matmul(weights, upstream, transpose_a=True))
    return tuple(map(_summed_as, gradients, (queries, keys, values)))


def _summed_as(gradient: tf.Tensor, operand: tf.Tensor) -> tf.Tensor:
    """An operand may have had one row for the whole batch."""
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(operand), s1=tf.shape(gradient))[0]
    return tf.reduce_sum(gradient, axes, keepdims=True)
