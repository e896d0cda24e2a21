"""From each replica's gradients to one update: summed, accumulated and clipped exactly."""

import collections
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.errors import InputError
from keras_transformer.fitting.callbacks import inner_optimizer
from keras_transformer.fitting.terms import Term
from keras_transformer.fitting.tf.fused_updates import fuse


class Updates:
    """Applies gradients at once, or adds several batches up first."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._strategy = model.distribute_strategy
        self._batches = getattr(inner_optimizer(model.optimizer), "_batches_per_update", 1)
        self.accumulates = self._batches > 1
        self._pending = 0
        self._sums: dict[int, _Sums] = collections.defaultdict(lambda: _Sums(model))  # By term.
        self._flush = tf.function(lambda: self._strategy.run(self._apply_sums), autograph=False)
        fuse(inner_optimizer(model.optimizer))

    def add(self, terms: list[Term]) -> None:
        """In a replica: takes terms whose values are gradients. Only one, unless it accumulates."""
        for place, term in enumerate(terms):
            # Dense, because AdamW and clipping treat repeated rows of a sparse gradient wrongly.
            gradients = [None if g is None else tf.convert_to_tensor(g) for g in term.value]
            if not self.accumulates:
                self._apply(gradients)
            elif term.is_mean:
                self._sums[place].add(gradients, term.items, term.items)
            else:
                self._sums[place].add(gradients, 1.0, 1 / self._batches)

    def apply_when_due(self) -> None:
        """After each batch. Decided in Python, as an all-reduce cannot sit in a `tf.cond`."""
        if self.accumulates and not self._sums:
            raise InputError(
                "`gradient_accumulation_steps` needs the `train_step` of `ExactFit`, and "
                f"'{self._model.name}' has its own. Call `super().train_step`, or do without it."
            )
        self._pending = (self._pending + 1) % self._batches
        if self.accumulates and self._pending == 0:
            self._flush()

    def _apply_sums(self) -> None:
        gradients: list[Any] = [None] * len(self._model.trainable_weights)
        for sums in self._sums.values():
            for at, mean in sums.take_means().items():
                gradients[at] = mean if gradients[at] is None else gradients[at] + mean
        self._apply(gradients)

    def _apply(self, gradients: list[Any]) -> None:
        optimizer = self._model.optimizer
        if self._strategy.num_replicas_in_sync > 1 and _inspects_gradients(optimizer):
            gradients = _whole_on_first_replica(gradients)
        optimizer.apply(gradients, self._model.trainable_weights)


class _Sums:
    """One term's gradients, added up over batches.

    Each term has its own, since a batch's share of the tokens is not its share of the rows.
    """

    def __init__(self, model: keras.Model) -> None:
        self._shapes = [weight.shape for weight in model.trainable_weights]
        self._items = _per_replica(())
        self._by_weight: dict[int, tf.Variable] = {}  # Only the weights that the term reaches.

    def add(self, gradients: list[Any], factor: Any, items: Any) -> None:
        self._items.assign_add(items)
        for at, gradient in enumerate(gradients):
            if gradient is not None:
                if at not in self._by_weight:
                    self._by_weight[at] = _per_replica(self._shapes[at])
                self._by_weight[at].assign_add(tf.cast(gradient, tf.float32) * factor)

    def take_means(self) -> dict[int, tf.Tensor]:
        """Starts the sums anew."""
        means = {at: tf.math.divide_no_nan(x, self._items) for at, x in self._by_weight.items()}
        for variable in (*self._by_weight.values(), self._items):
            variable.assign(tf.zeros_like(variable))
        return means


def _per_replica(shape: Any) -> tf.Variable:
    with tf.init_scope():  # It is first needed while a step is being traced.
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
