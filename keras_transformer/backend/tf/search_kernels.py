"""The forms of `kernels` for a decoding step on TensorFlow.

A step is hundreds of small ops, so their number counts, and so does the layout of the few large
ones. `keras.ops` wraps several of these in a handful of ops more.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_WORTH_ONEDNN = 2**18  # Entries of a kernel.
_WORTH_TRANSPOSING = 2**21  # Entries of a table; a larger one is read as it lies.


def take(tensor: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.gather(tensor, rows)


def pick(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.gather(rows, columns, batch_dims=1)


def affine(rows: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
    kernel = tf.convert_to_tensor(kernel)
    large = kernel.shape.num_elements() >= _WORTH_ONEDNN
    product = tf.matmul(rows, kernel) if large else small_matmul(rows, kernel, False)
    return product if bias is None else tf.nn.bias_add(product, bias)


def softmax(scores: tf.Tensor) -> tf.Tensor:
    return tf.exp(tf.nn.log_softmax(scores))  # To keep it from oneDNN; see `small_matmul`.


def small_matmul(left: tf.Tensor, right: tf.Tensor, transposed: bool) -> tf.Tensor:
    # The one product that oneDNN leaves alone: it compiles code for each new shape, and wakes
    # other threads for the smallest work.
    return tf.raw_ops.BatchMatMulV3(x=left, y=right, Tout=left.dtype, adj_y=transposed)


def tied_projection(table: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """A product with a transposed right operand is slow: it is repacked each time."""
    if table.shape.num_elements() <= _WORTH_TRANSPOSING:
        transposed = tf.transpose(table)
        return lambda vectors: small_matmul(vectors, transposed, False)
    return lambda vectors: tf.transpose(tf.raw_ops.BatchMatMulV2(x=table, y=vectors, adj_y=True))


def layer_norm(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    centered = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centered), -1, keepdims=True) + epsilon)
    outputs = centered * inverse * gamma
    return outputs if beta is None else tf.nn.bias_add(outputs, beta)


def log_sum_exp(logits: tf.Tensor, highest: tf.Tensor) -> tf.Tensor:
    # Softmax is one op, and the likeliest token's probability cannot underflow.
    return highest - tf.math.log(tf.reduce_max(tf.nn.softmax(logits), 1))
