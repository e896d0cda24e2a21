"""Keras's Adam and Muon in fewer ops, which shortens the wait for the first step of `fit`.

Keras builds twenty ops for each weight's Adam update, and a hundred for Muon's. Tracing those takes
about as long as tracing the model. Later steps are no faster.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

_NOT_INLINED = {"_noinline": True}


def fuse(optimizer: Any) -> None:
    """The optimizer's state and config stay Keras's. A subclass may have a rule of its own."""
    kind = type(optimizer)
    if kind is keras.optimizers.Muon:  # Its iteration is traced once for each shape of matrix.
        iteration = functools.partial(kind.zeropower_via_newtonschulz5, optimizer)
        traced = tf.function(iteration, autograph=False, experimental_attributes=_NOT_INLINED)
        vars(optimizer)["zeropower_via_newtonschulz5"] = traced
        optimizer._backend_update_step = _FusedAdam(optimizer, within_muon=True)
    elif kind in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        optimizer._backend_update_step = _FusedAdam(optimizer, within_muon=False)


class _FusedAdam:
    """Keras's update of all weights, in which each that Adam trains takes TensorFlow's one op."""

    def __init__(self, optimizer: Any, within_muon: bool) -> None:
        self._optimizer, self._within_muon = optimizer, within_muon
        self._scalars: dict[str, dict[str, tf.Tensor]] = {}  # Of the update in hand, by device.

    def __call__(self, *arguments: Any) -> None:
        optimizer = self._optimizer
        self._scalars.clear()
        vars(optimizer)["update_step"] = self._update_step
        try:
            type(optimizer)._backend_update_step(optimizer, *arguments)
        finally:
            vars(optimizer).pop("update_step", None)  # Another replica may have been first.

    def _update_step(self, gradient: Any, variable: Any, rate: Any) -> None:
        optimizer = self._optimizer
        names = (
            ("momentums", "adam_velocities") if self._within_muon else ("_momentums", "_velocities")
        )
        m, v = (getattr(optimizer, x)[optimizer._get_variable_index(variable)] for x in names)
        if v is None or variable.dtype != "float32" or not isinstance(gradient, tf.Tensor):
            type(optimizer).update_step(optimizer, gradient, variable, rate)
            return
        if (device := variable.handle.device) not in self._scalars:
            self._scalars[device] = self._shared_scalars(tf.cast(rate, tf.float32))
        state = {"var": variable.handle, "m": m.handle, "v": v.handle, **self._scalars[device]}
        tf.raw_ops.ResourceApplyAdam(**state, grad=tf.cast(gradient, tf.float32))

    def _shared_scalars(self, rate: tf.Tensor) -> dict[str, tf.Tensor]:
        optimizer, prefix = self._optimizer, "adam_" * self._within_muon
        betas = (getattr(optimizer, f"{prefix}beta_{order}") for order in (1, 2))
        beta1, beta2, epsilon = (tf.cast(x, tf.float32) for x in (*betas, optimizer.epsilon))
        step = tf.cast(optimizer.iterations, tf.float32) + 1
        powers = {"beta1_power": beta1**step, "beta2_power": beta2**step}
        rate = rate * optimizer.adam_lr_ratio if self._within_muon else rate
        return {"lr": rate, "beta1": beta1, "beta2": beta2, "epsilon": epsilon, **powers}
