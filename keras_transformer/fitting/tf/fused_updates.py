"""Adam's and Muon's updates in fewer ops, which shortens the wait for the first step of `fit`.

Keras builds twenty ops for each weight's Adam update, and a hundred for Muon's. Tracing those takes
about as long as tracing the model. Later steps are no faster.
"""

from typing import Any, NamedTuple

import keras
import tensorflow as tf


def fuse(optimizer: Any) -> None:
    """Gives Keras's Adam, AdamW or Muon a leaner update. Its state and config stay Keras's."""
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


# Traced once for each shape, and then a single op in the graph of the step.
@tf.function(autograph=False, experimental_attributes={"_noinline": True})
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
