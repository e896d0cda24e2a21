"""From each replica's gradients to one update of the weights, on TensorFlow.

`Updates` sums, accumulates and clips them exactly. `fuse` makes the optimizer's own step leaner.
"""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_transformer.backend.tf.tracing import traced_once
from keras_transformer.fitting.callbacks import inner_optimizer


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

    def add(self, gradients: list[Any], items: tf.Tensor, is_mean: bool = True) -> None:
        """In a replica: takes the gradients of its share of a batch that has `items` in all."""
        # Dense, because AdamW and clipping treat repeated rows of a sparse gradient wrongly.
        gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
        if self._batches == 1:
            self._apply(gradients)
            return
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


def fuse(optimizer: Any) -> None:
    """Gives Keras's Adam, AdamW or Muon a leaner update. Its state and config stay Keras's.

    Keras builds twenty ops for each weight's Adam update, and a hundred for Muon's, which costs
    more in tracing than the whole model does.
    """
    kind = type(optimizer)  # A subclass may have a rule of its own.
    if kind in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        optimizer._backend_update_step = _Adam(optimizer)
    elif kind is keras.optimizers.Muon and optimizer.nesterov:
        optimizer._backend_update_step = _Muon(optimizer)


class _Adam:
    """Keras's update of all weights, with another step for each."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._terms: dict[str, dict[str, tf.Tensor]] = {}  # Of the update in hand, by device.

    def __call__(self, *arguments: Any) -> None:
        optimizer = self._optimizer
        self._terms.clear()
        vars(optimizer)["update_step"] = self._update_step
        try:
            type(optimizer)._backend_update_step(optimizer, *arguments)
        finally:
            vars(optimizer).pop("update_step", None)  # Another replica may have been first.

    def _update_step(self, gradient: Any, variable: Any, rate: Any) -> None:
        optimizer = self._optimizer
        if variable.dtype != "float32" or not isinstance(gradient, tf.Tensor):
            type(optimizer).update_step(optimizer, gradient, variable, rate)
            return
        device = variable.handle.device
        if device not in self._terms:
            self._terms[device] = self._adam_terms(tf.cast(rate, tf.float32))
        index = optimizer._get_variable_index(variable)
        self._update(index, tf.cast(gradient, tf.float32), variable, rate)

    def _adam_terms(self, rate: tf.Tensor, prefix: str = "") -> dict[str, tf.Tensor]:
        """The scalars that all weights share."""
        optimizer = self._optimizer
        betas = (getattr(optimizer, f"{prefix}beta_{order}") for order in (1, 2))
        beta1, beta2, epsilon = (tf.cast(x, tf.float32) for x in (*betas, optimizer.epsilon))
        step = tf.cast(optimizer.iterations, tf.float32) + 1
        powers = {"beta1_power": beta1**step, "beta2_power": beta2**step}
        return {"lr": rate, "beta1": beta1, "beta2": beta2, "epsilon": epsilon, **powers}

    def _update(self, index: int, gradient: tf.Tensor, variable: Any, rate: Any) -> None:
        optimizer = self._optimizer
        self._adam(gradient, variable, optimizer._momentums[index], optimizer._velocities[index])

    def _adam(self, gradient: tf.Tensor, variable: Any, momentum: Any, velocity: Any) -> None:
        state = {"var": variable.handle, "m": momentum.handle, "v": velocity.handle}
        tf.raw_ops.ResourceApplyAdam(**state, **self._terms[state["var"].device], grad=gradient)


class _Muon(_Adam):
    """Leaves tables and vectors to Adam."""

    def _adam_terms(self, rate: tf.Tensor, prefix: str = "adam_") -> dict[str, tf.Tensor]:
        return super()._adam_terms(rate * self._optimizer.adam_lr_ratio, prefix)

    def _update(self, index: int, gradient: tf.Tensor, variable: Any, rate: Any) -> None:
        muon = self._optimizer
        momentum, velocity = muon.momentums[index], muon.adam_velocities[index]
        if velocity is not None:
            self._adam(gradient, variable, momentum, velocity)
            return
        size = 1.0 if muon.rms_rate is None else max(variable.shape) ** 0.5 * muon.rms_rate
        rule = _Rule(muon.momentum, (muon.muon_a, muon.muon_b, muon.muon_c), muon.ns_steps, size)
        total, update = _muon(gradient, momentum.value.value(), tf.cast(rate, tf.float32), rule)
        muon.assign(momentum, total)
        muon.assign_sub(variable, update)


class _Rule(NamedTuple):
    momentum: float
    polynomial: tuple[float, float, float]
    steps: int
    size: float


@traced_once(by_shape=True)
def _muon(
    gradient: tf.Tensor, momentum: tf.Tensor, rate: tf.Tensor, rule: _Rule
) -> tuple[tf.Tensor, tf.Tensor]:
    """The new momentum, and what to take from the weight."""
    total = gradient + rule.momentum * momentum
    return total, _orthogonal(gradient + rule.momentum * total, rule) * (rate * rule.size)


def _orthogonal(matrix: tf.Tensor, rule: _Rule) -> tf.Tensor:
    """Newton-Schulz iteration, on the smaller of the two Gram matrices."""
    a, b, c = rule.polynomial
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix * (1 / (tf.norm(matrix) + 1e-7))
    for _ in range(rule.steps):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = b * gram + c * (gram @ gram)
        x = a * x + (x @ factor if tall else factor @ x)
    return x
