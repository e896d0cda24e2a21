"""Leaner updates for Keras's Adam, AdamW and Muon on TensorFlow. State and config stay Keras's.

Keras builds twenty ops for each weight's Adam update, and a hundred for Muon's, which costs more
in tracing than the whole model does.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

__all__: list[str] = []


def fuse(optimizer: Any) -> None:
    kind = type(optimizer)  # A subclass may have a rule of its own.
    if kind in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        optimizer.update_step = functools.partial(_update_step, _adam, optimizer)
    elif kind is keras.optimizers.Muon and optimizer.nesterov:
        optimizer.update_step = functools.partial(_update_step, _muon, optimizer)


def _update_step(rule: Any, optimizer: Any, gradient: Any, variable: Any, rate: Any) -> None:
    if variable.dtype != "float32" or not isinstance(gradient, tf.Tensor):
        type(optimizer).update_step(optimizer, gradient, variable, rate)
        return
    index = optimizer._get_variable_index(variable)
    rule(optimizer, index, tf.cast(gradient, tf.float32), variable, tf.cast(rate, tf.float32))


def _adam(optimizer: Any, index: int, gradient: tf.Tensor, variable: Any, rate: tf.Tensor) -> None:
    state = (variable, optimizer._momentums[index], optimizer._velocities[index])
    _apply_adam(optimizer, state, gradient, rate, optimizer.beta_1, optimizer.beta_2)


def _apply_adam(
    optimizer: Any, state: tuple[Any, ...], gradient: tf.Tensor, rate: tf.Tensor, *betas: float
) -> None:
    step = tf.cast(optimizer.iterations, tf.float32) + 1
    tf.raw_ops.ResourceApplyAdam(
        **dict(zip(("var", "m", "v"), (part.handle for part in state), strict=True)),
        beta1_power=tf.pow(betas[0], step),
        beta2_power=tf.pow(betas[1], step),
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        epsilon=optimizer.epsilon,
        grad=gradient,
    )


def _muon(optimizer: Any, index: int, gradient: tf.Tensor, variable: Any, rate: tf.Tensor) -> None:
    momentum, velocity = optimizer.momentums[index], optimizer.adam_velocities[index]
    if velocity is not None:  # Muon leaves tables and vectors to Adam.
        state, betas = (
            (variable, momentum, velocity),
            (optimizer.adam_beta_1, optimizer.adam_beta_2),
        )
        _apply_adam(optimizer, state, gradient, rate * optimizer.adam_lr_ratio, *betas)
        return
    total = gradient + optimizer.momentum * momentum.value
    optimizer.assign(momentum, total)
    polynomial = (optimizer.muon_a, optimizer.muon_b, optimizer.muon_c)
    update = _orthogonal(gradient + optimizer.momentum * total, polynomial, optimizer.ns_steps)
    size = 1.0 if optimizer.rms_rate is None else max(variable.shape) ** 0.5 * optimizer.rms_rate
    optimizer.assign_sub(variable, update * (rate * size))


@tf.function(autograph=False)  # Traced once for each shape, not for each weight.
def _orthogonal(matrix: tf.Tensor, polynomial: tuple[float, ...], steps: int) -> tf.Tensor:
    """Newton-Schulz iteration, on the smaller of the two Gram matrices."""
    a, b, c = polynomial
    tall = matrix.shape[0] > matrix.shape[1]

    def improve(x: tf.Tensor) -> list[tf.Tensor]:
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = b * gram + c * (gram @ gram)
        return [a * x + (x @ factor if tall else factor @ x)]

    start = matrix * (1 / (tf.norm(matrix) + 1e-7))
    return tf.while_loop(lambda _: True, improve, [start], maximum_iterations=steps)[0]
