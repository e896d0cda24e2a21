"""The forms of `kernels` for training in float32 on TensorFlow's CPU ops.

There each op is one pass over memory, and nothing fuses them, so these make fewer passes.
"""

from typing import Any

import tensorflow as tf

__all__: list[str] = []


def layer_norm(inputs: tf.Tensor, gamma: Any, beta: Any, epsilon: float) -> tf.Tensor:
    width = inputs.shape[-1]

    @tf.custom_gradient
    def normalize(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        shape, rows = tf.shape(inputs), tf.reshape(inputs, (-1, width))
        centered = rows - tf.reduce_mean(rows, 1, keepdims=True)
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centered), 1, keepdims=True) + epsilon)
        normal = centered * inverse

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            upstream = tf.reshape(upstream, (-1, width))
            aligned, column = upstream * normal, tf.reshape(gamma / width, (width, 1))
            inner = upstream * gamma - upstream @ column - normal * (aligned @ column)
            outer = tf.ensure_shape(tf.reshape(inner * inverse, shape), inputs.shape)
            return outer, tf.reduce_sum(aligned, 0), tf.reduce_sum(upstream, 0)

        outputs = tf.reshape(tf.nn.bias_add(normal * gamma, beta), shape)
        return tf.ensure_shape(outputs, inputs.shape), gradient

    beta = tf.zeros(width) if beta is None else tf.convert_to_tensor(beta)
    return normalize(inputs, tf.convert_to_tensor(gamma), beta)


def dropout(inputs: tf.Tensor, rate: float, seeds: Any) -> tf.Tensor:
    """Spends one random byte on an element, not four: the generator is most of dropout's cost."""
    size = tf.size(inputs)
    words = tf.raw_ops.StatelessRandomUniformFullInt(
        shape=[size // 4 + 2], seed=seeds.next(), dtype=tf.int32
    )
    draws = tf.reshape(tf.bitcast(words, tf.uint8), (-1,))
    # The threshold is rounded up or down at random, so that the rate is not bound to 256ths.
    threshold = tf.cast(rate * 256 + tf.cast(draws[-1], tf.float32) / 256, tf.int32)
    kept = draws[:size] >= tf.cast(tf.minimum(threshold, 255), tf.uint8)
    scale = tf.cast(threshold < 256, tf.float32) / (1 - rate)
    mask = tf.reshape(tf.cast(kept, tf.float32) * scale, tf.shape(inputs))

    @tf.custom_gradient
    def masked(inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return inputs * mask, lambda upstream: upstream * mask

    return masked(inputs)
