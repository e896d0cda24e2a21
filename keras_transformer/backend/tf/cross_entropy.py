"""Cross-entropy with gradients that are written out: from logits, and from a tied table."""

from typing import Any, NamedTuple

import tensorflow as tf

CHUNK_ROWS = 1024


class Totals(NamedTuple):
    """Sums over tokens, each times its weight."""

    loss: tf.Tensor
    cross_entropy: tf.Tensor  # without smoothing
    correct: tf.Tensor


def tuned(labels: tf.Tensor, logits: tf.Tensor, smoothing: float) -> tf.Tensor:
    """As `portable`, with a gradient that reuses the softmax and builds no one-hot matrix."""
    cells = tf.stack([tf.range(tf.shape(labels)[0]), labels], axis=1)

    @tf.custom_gradient
    def loss(logits: tf.Tensor) -> tuple[tf.Tensor, Any]:
        probs = tf.nn.softmax(logits)
        expected = (1 - smoothing) * tf.gather_nd(logits, cells)
        if smoothing:
            expected += smoothing * tf.reduce_mean(logits, 1)

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            spread = (probs - smoothing / logits.shape[1]) * upstream[:, None]
            return tf.tensor_scatter_nd_sub(spread, cells, (1 - smoothing) * upstream)

        return _log_sum(tf.reduce_max(logits, 1), probs) - expected, gradient

    return loss(logits)


def _log_sum(highest: tf.Tensor, probs: tf.Tensor) -> tf.Tensor:
    """`logsumexp(logits)`, read off the likeliest token, whose probability cannot underflow."""
    return highest - tf.math.log(tf.reduce_max(probs, 1))


def tied_loss(
    vectors: tf.Tensor, table: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, smoothing: float
) -> tuple[Totals, tf.Tensor, tf.Tensor]:
    """The totals for the logits `vectors @ table.T`, and the loss's gradient for those two.

    `vectors` is `[tokens, width]`; `labels` and `weights` are `[tokens]`. Logits are by far the
    largest tensor of a step. Here they exist only for real tokens, a chunk at a time, and neither
    the smoothing nor the gradient makes a pass over them.
    """
    real = tf.cast(tf.where(weights != 0), tf.int32)
    rows, labels, weights = (tf.gather(x, real[:, 0]) for x in (vectors, labels, weights))
    weighted = rows * weights[:, None]
    (log_sum, picked, correct, expected), by_table = _in_chunks(rows, table, labels, weighted)
    # The smoothed label is linear in the table, so its terms come from the small matrices.
    wanted = (1 - smoothing) * tf.gather(table, labels) + smoothing * tf.reduce_mean(table, 0)
    per_token = (log_sum - tf.reduce_sum(rows * wanted, 1), log_sum - picked, correct)
    by_vectors = tf.scatter_nd(real, (expected - wanted) * weights[:, None], tf.shape(vectors))
    by_table -= tf.reduce_sum(weighted, 0) * (smoothing / table.shape[0])
    by_table = tf.tensor_scatter_nd_sub(by_table, labels[:, None], (1 - smoothing) * weighted)
    return Totals(*(tf.reduce_sum(x * weights) for x in per_token)), by_vectors, by_table


def _in_chunks(
    rows: tf.Tensor, table: tf.Tensor, labels: tf.Tensor, weighted: tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    def chunk(start: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        part = slice(start, start + CHUNK_ROWS)
        return _softmax_terms(rows[part], table, labels[part], weighted[part])

    def add_chunk(start: tf.Tensor, per_row: list[tf.Tensor], by_table: tf.Tensor) -> Any:
        new, more = chunk(start)
        joined = [tf.concat(pair, 0) for pair in zip(per_row, new, strict=True)]
        return start + CHUNK_ROWS, joined, by_table + more

    return tf.while_loop(
        lambda start, *_: start < tf.shape(rows)[0],
        add_chunk,
        (CHUNK_ROWS, *chunk(tf.constant(0))),
        parallel_iterations=1,
    )[1:]


def _softmax_terms(
    rows: tf.Tensor, table: tf.Tensor, labels: tf.Tensor, weighted: tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    logits = tf.matmul(rows, table, transpose_b=True)
    highest, picked = tf.reduce_max(logits, 1), tf.gather(logits, labels, batch_dims=1)
    with tf.control_dependencies([highest, picked]):  # So the softmax can overwrite the logits.
        probs = tf.nn.softmax(logits)
    correct = tf.cast(picked >= highest, tf.float32)
    per_row = [_log_sum(highest, probs), picked, correct, probs @ table]
    return per_row, tf.matmul(probs, weighted, transpose_a=True)
