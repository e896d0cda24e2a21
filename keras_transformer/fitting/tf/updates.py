"""From each replica's gradients to one update of the weights, on TensorFlow."""

from typing import Any

import keras
import tensorflow as tf

from keras_transformer.fitting.callbacks import inner_optimizer
from keras_transformer.fitting.tf.fused_updates import fuse


class Updates:
    """Applies gradients at once, or adds several batches up first, each by its count of items."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._strategy = model.distribute_strategy
        self._batches = getattr(inner_optimizer(model.optimizer), "_batches_per_update", 1)
        self._pending = 0
        fuse(inner_optimizer(model.optimizer))
        if self._batches > 1:
            with self._strategy.scope():
                self._sums = [_per_replica(weight.shape) for weight in model.trainable_weights]
                self._items = _per_replica(())
            self._reached = [True] * len(self._sums)
            self._flush = tf.function(lambda: self._strategy.run(self._apply_sums), autograph=False)

    def add(self, gradients: list[Any], items: tf.Tensor) -> None:
        """In a replica: takes the gradients of its term of a batch that has `items` in all."""
        # Dense, because AdamW and clipping treat repeated rows of a sparse gradient wrongly.
        gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
        if self._batches == 1:
            self._apply(gradients)
            return
        is_mean = getattr(self._model.loss, "reduction", None) != "sum"
        self._reached = [gradient is not None for gradient in gradients]
        self._items.assign_add(items if is_mean else 1 / self._batches)
        for total, gradient in zip(self._sums, gradients, strict=True):
            if gradient is not None:
                total.assign_add(tf.cast(gradient, tf.float32) * (items if is_mean else 1.0))

    def apply_when_due(self) -> None:
        """After each batch. Decided in Python, as an all-reduce cannot sit in a `tf.cond`."""
        self._pending = (self._pending + 1) % self._batches
        if self._batches > 1 and self._pending == 0:
            self._flush()

    def _apply_sums(self) -> None:
        pairs = zip(self._sums, self._reached, strict=True)
        self._apply(
            [tf.math.divide_no_nan(total, self._items) if ok else None for total, ok in pairs]
        )
        for variable in (*self._sums, self._items):
            variable.assign(tf.zeros_like(variable))

    def _apply(self, gradients: list[Any]) -> None:
        optimizer = self._model.optimizer
        if self._strategy.num_replicas_in_sync > 1 and _inspects_gradients(optimizer):
            gradients = _whole_on_first_replica(gradients)
        optimizer.apply(gradients, self._model.trainable_weights)


def _per_replica(shape: Any) -> tf.Variable:
    return tf.Variable(
        tf.zeros(shape),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


def _inspects_gradients(optimizer: keras.Optimizer) -> bool:
    inner = inner_optimizer(optimizer)
    return inner is not optimizer or any((inner.clipnorm, inner.clipvalue, inner.global_clipnorm))


def _whole_on_first_replica(gradients: list[Any]) -> list[Any]:
    """Keras clips, and checks for overflow, before it sums the replicas' gradients.

    So the first replica gets the sum, and the others zeros. They get them by multiplication, which
    turns an overflow into NaN, so that every worker skips the same update.
    """
    context = tf.distribute.get_replica_context()
    is_first = tf.equal(context.replica_id_in_sync_group, 0)
    sums = iter(context.all_reduce("SUM", [g for g in gradients if g is not None]))
    return [None if g is None else next(sums) * tf.cast(is_first, g.dtype) for g in gradients]
