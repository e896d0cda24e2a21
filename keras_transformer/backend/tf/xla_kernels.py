"""The forms of `kernels` for a decoding step of a few rows under XLA."""

from collections.abc import Callable

import tensorflow as tf

_BLOCK = 64


def tied_projection(table: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Such a step waits on memory, so the table is laid out in the order in which it is read."""
    vocab, width = table.shape
    padded = tf.pad(table, [[0, -vocab % _BLOCK], [0, 0]])
    blocks = tf.transpose(tf.reshape(padded, (-1, _BLOCK, width)), (0, 2, 1))

    def project(vectors: tf.Tensor) -> tf.Tensor:
        by_block = tf.tile(vectors[None], (blocks.shape[0], 1, 1)) @ blocks
        return tf.reshape(tf.transpose(by_block, (1, 0, 2)), (-1, padded.shape[0]))[:, :vocab]

    return project
