"""A shorter way to the gradients of a plain Transformer with our own loss, on a CPU.

One step's ops are too small to share out among cores, so the batch's two halves run side by side.
The model stops short of its logits, which `tied_loss` never holds whole.
"""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.backend.tf.cross_entropy import Totals, tied_loss
from keras_transformer.fitting.loss import Perplexity, TokenAccuracy
from keras_transformer.fitting.terms import Term
from keras_transformer.layers.embedding import TokenEmbedding

_PARTS = 2  # Fixed, so that a seed gives the same dropout masks on any machine.


@dataclasses.dataclass(frozen=True)
class TiedStep:
    """`trunk` is `model` up to the vectors that `embedding` turns into logits."""

    model: keras.Model
    trunk: keras.Model
    embedding: TokenEmbedding
    metrics: tuple[keras.Metric, ...]

    def __call__(self, x: Any, y: tf.Tensor, sample_weight: Any) -> Term:
        """Updates the logs; gives the mean loss's gradients, and the weight of its tokens."""
        y, sample_weight = map(self.model._logits_part, (y, sample_weight))
        weights = self.model.loss._weights(y, sample_weight)
        items = tf.reduce_sum(weights)
        labels = tf.reshape(tf.cast(y, tf.int32), tf.shape(weights))
        scale = self.model.optimizer.scale_loss(tf.constant(1.0))
        shares = tf.math.divide_no_nan(weights, items) * scale
        totals, gradients = self._over_parts((x, labels, shares))
        self._log(Totals(*(total / scale for total in totals)), items)
        return Term(gradients, items)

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
