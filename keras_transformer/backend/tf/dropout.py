"""A dropout mask at one random byte an element, not four: the generator is most of its cost."""

import tensorflow as tf

from keras_transformer.backend.tf.tracing import in_xla, traced_once


def scaled_mask(like: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """0 for an element that is dropped, and `1 / (1 - rate)` for one that is kept."""
    if in_xla():  # It fuses the generator into the product.
        return tf.nn.experimental.stateless_dropout(tf.ones_like(like), rate, _as_int32(seed))
    draw = _from_bytes if tf.executing_eagerly() else _traced_from_bytes
    mask = draw(tf.shape(like), rate, seed)
    mask.set_shape(like.shape)  # One trace serves all shapes, and so knows none.
    return tf.cast(mask, like.dtype)


def _as_int32(seed: tf.Tensor) -> tf.Tensor:
    return tf.cast(seed % tf.int32.max, tf.int32)


def _from_bytes(shape: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    size = tf.reduce_prod(tf.cast(shape, tf.int64))
    words = tf.raw_ops.StatelessRandomUniformFullInt(
        shape=[size // 4 + 2], seed=seed, dtype=tf.int32
    )
    draws = tf.reshape(tf.bitcast(words, tf.uint8), (-1,))
    # The threshold is rounded up or down at random, so that the rate is not bound to 256ths.
    threshold = tf.floor(rate * 256 + tf.cast(draws[-1], tf.float32) / 256)
    kept = draws[:size] >= tf.cast(tf.minimum(threshold, 255), tf.uint8)
    scale = tf.cast(threshold < 256, tf.float32) / (1 - rate)
    return tf.reshape(tf.cast(kept, tf.float32) * scale, shape)


_traced_from_bytes = traced_once()(_from_bytes)
