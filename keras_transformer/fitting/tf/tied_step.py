"""A shorter way to the gradients of a plain Transformer with our own loss, on a CPU.

One step's ops are too small to share out among cores, so the batch's two halves run side by side.
Logits are by far the largest tensor of a step. Here they exist only for real tokens, a chunk at a
time, and neither the smoothing nor the gradient makes a pass over them.
"""

import dataclasses
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_transformer.fitting.loss import Perplexity, TokenAccuracy
from keras_transformer.layers.embedding import TokenEmbedding

CHUNK_ROWS = 1024


class Totals(NamedTuple):
    """Sums over tokens, each times its weight."""

    loss: tf.Tensor
    cross_entropy: tf.Tensor  # without smoothing
    correct: tf.Tensor


def tied_loss(
    vectors: tf.Tensor, table: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, smoothing: float
) -> tuple[Totals, tf.Tensor, tf.Tensor]:
    """The totals for the logits `vectors @ table.T`, and the loss's gradient for those two.

    `vectors` is `[tokens, width]`; `labels` and `weights` are `[tokens]`.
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
    # Read off the likeliest token, whose probability cannot underflow.
    log_sum = highest - tf.math.log(tf.reduce_max(probs, 1))
    per_row = [log_sum, picked, tf.cast(picked >= highest, tf.float32), probs @ table]
    return per_row, tf.matmul(probs, weighted, transpose_a=True)


_PARTS = 2  # Fixed, so that a seed gives the same dropout masks on any machine.


@dataclasses.dataclass(frozen=True)
class TiedStep:
    """`trunk` is `model` up to the vectors that `embedding` turns into logits."""

    model: keras.Model
    trunk: keras.Model
    embedding: TokenEmbedding
    metrics: tuple[keras.Metric, ...]

    def __call__(self, x: Any, y: tf.Tensor, sample_weight: Any) -> tuple[list[Any], tf.Tensor]:
        """Updates the logs; gives the mean loss's gradients, and the weight of its tokens."""
        weights = self.model.loss._weights(y, sample_weight)
        items = tf.reduce_sum(weights)
        labels = tf.reshape(tf.cast(y, tf.int32), tf.shape(weights))
        scale = self.model.optimizer.scale_loss(tf.constant(1.0))
        shares = tf.math.divide_no_nan(weights, items) * scale
        totals, gradients = self._over_parts((x, labels, shares))
        self._log(Totals(*(total / scale for total in totals)), items)
        return gradients, items

    def _over_parts(self, batch: Any) -> tuple[Totals, list[Any]]:
        """A loop, so that the model is traced once. Its passes overlap."""
        variables = [weight.value for weight in self.model.trainable_weights]
        count = tf.minimum(_PARTS, tf.shape(batch[1])[0])
        reached = [True] * len(variables)

        def add_part(index: tf.Tensor, totals: Totals, sums: list[tf.Tensor]) -> Any:
            part = tf.nest.map_structure(lambda tensor: tensor[index::_PARTS], batch)
            more, gradients = self._part(part, variables)
            reached[:] = [gradient is not None for gradient in gradients]
            added = [s if g is None else s + g for s, g in zip(sums, gradients, strict=True)]
            return index + 1, tf.nest.map_structure(tf.add, totals, more), added

        start = (0, Totals(0.0, 0.0, 0.0), [tf.zeros(v.shape) for v in variables])
        _, totals, sums = tf.while_loop(
            lambda index, *_: index < count, add_part, start, parallel_iterations=_PARTS
        )
        return totals, [total if ok else None for total, ok in zip(sums, reached, strict=True)]

    def _part(self, batch: Any, variables: list[Any]) -> tuple[Totals, list[Any]]:
        x, labels, shares = batch
        with tf.GradientTape() as tape:
            vectors = tf.reshape(self.trunk(x, training=True), (-1, self.embedding.d_model))
            table = tf.convert_to_tensor(self.embedding.embeddings)
        # To the vectors' count, so that labels of another length are an error.
        labels, shares = (tf.reshape(part, tf.shape(vectors)[:1]) for part in (labels, shares))
        smoothing = self.model.loss.label_smoothing
        totals, *upstream = tied_loss(vectors, table, labels, shares, smoothing)
        gradients = tape.gradient([vectors, table], variables, upstream)
        return totals, [None if g is None else tf.convert_to_tensor(g) for g in gradients]

    def _log(self, means: Totals, items: tf.Tensor) -> None:
        self.model._loss_tracker.update_state(means.loss, items)
        values = {TokenAccuracy: means.correct, Perplexity: means.cross_entropy}
        for metric in self.metrics:
            keras.metrics.Mean.update_state(metric, values[type(metric)], items)
