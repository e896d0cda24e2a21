"""The tuned forms of `backend.kernels`, whose functions say what each one computes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_transformer.backend.tf.tracing import traced_once

_WORTH_ONEDNN = 2**18  # Entries of a kernel.
_WORTH_TRANSPOSING = 2**21  # Entries of a table; a larger one is read as it lies.
_BLOCK = 64  # Tokens of a table that XLA reads at a time.

# For search. A step is hundreds of small ops, so their number counts, and so does the layout of the
# few large ones. `keras.ops` wraps several of these in a handful of ops more.


def affine(rows: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
    kernel = tf.convert_to_tensor(kernel)
    large = kernel.shape.num_elements() >= _WORTH_ONEDNN
    product = tf.matmul(rows, kernel) if large else small_matmul(rows, kernel, False)
    return product if bias is None else tf.nn.bias_add(product, bias)


def small_matmul(left: tf.Tensor, right: tf.Tensor, transposed: bool) -> tf.Tensor:
    # The one product that oneDNN leaves alone: it compiles code for each new shape, and wakes
    # other threads for the smallest work.
    return tf.raw_ops.BatchMatMulV3(x=left, y=right, Tout=left.dtype, adj_y=transposed)


def softmax(scores: tf.Tensor) -> tf.Tensor:
    return tf.exp(tf.nn.log_softmax(scores))  # To keep it from oneDNN; see `small_matmul`.


def take(tensor: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.gather(tensor, rows)


def pick(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.gather(rows, columns, batch_dims=1)


def log_sum_exp(logits: tf.Tensor, highest: tf.Tensor) -> tf.Tensor:
    # Softmax is one op, and the likeliest token's probability cannot underflow.
    return highest - tf.math.log(tf.reduce_max(tf.nn.softmax(logits), 1))


def tied_projection(table: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """A product with a transposed right operand is slow: it is repacked each time."""
    if table.shape.num_elements() <= _WORTH_TRANSPOSING:
        transposed = tf.transpose(table)
        return lambda vectors: small_matmul(vectors, transposed, False)
    return lambda vectors: tf.transpose(tf.raw_ops.BatchMatMulV2(x=table, y=vectors, adj_y=True))


def blocked_projection(table: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Under XLA a few rows wait on memory, so the table is laid out in the order it is read."""
    vocab, width = table.shape
    padded = tf.pad(table, [[0, -vocab % _BLOCK], [0, 0]])
    blocks = tf.transpose(tf.reshape(padded, (-1, _BLOCK, width)), (0, 2, 1))

    def project(vectors: tf.Tensor) -> tf.Tensor:
        by_block = tf.tile(vectors[None], (blocks.shape[0], 1, 1)) @ blocks
        return tf.reshape(tf.transpose(by_block, (1, 0, 2)), (-1, padded.shape[0]))[:, :vocab]

    return project


# For training on a CPU. There each op is one pass over memory, and nothing fuses them, so these
# make fewer passes. Each is also traced once and then called, since the wait for a first step
# follows the size of the graph. A trace that serves several shapes knows none, hence `_shaped`.

Saved = tuple[tf.Tensor, ...]  # What a gradient needs of its forward pass.


def _shaped(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    tensor.set_shape(like.shape)
    return tensor


def layer_norm(inputs: tf.Tensor, gamma: Any, beta: Any, epsilon: float) -> tf.Tensor:
    @tf.custom_gradient
    def normalize(*operands: tf.Tensor) -> tuple[tf.Tensor, Any]:
        outputs, saved = _norm(*operands, epsilon)

        def gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            found = _norm_gradients(tf.convert_to_tensor(upstream), saved)
            return list(map(_shaped, found, operands))

        return outputs, gradients

    beta = tf.zeros(inputs.shape[-1]) if beta is None else beta
    return _shaped(normalize(*map(tf.convert_to_tensor, (inputs, gamma, beta))), inputs)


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
    mask = _shaped(_dropout_mask(tf.shape(inputs), rate, seeds.next()), inputs)

    @tf.custom_gradient  # TensorFlow's own would also work out a gradient for the mask.
    def drop(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return x * mask, lambda upstream: tf.multiply(upstream, mask)

    return drop(inputs)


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
