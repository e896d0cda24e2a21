"""The seam for fast paths: small operations that have a second, tuned form on TensorFlow.

Layers call these and know nothing of the choice. The tuned forms, in `tuned_kernels`, apply only
inside `training_on_cpu()`, which our own training step enters. So their hand-written gradients
never reach an export, XLA, or a user's second derivative.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Tensor

__all__: list[str] = []

_tuned: contextvars.ContextVar[Any] = contextvars.ContextVar("tuned", default=None)


@contextlib.contextmanager
def training_on_cpu() -> Iterator[None]:
    from keras_transformer.backend import tuned_kernels

    token = _tuned.set(tuned_kernels)
    try:
        yield
    finally:
        _tuned.reset(token)


def _tuned_for(inputs: Tensor) -> Any:
    return _tuned.get() if inputs.dtype == "float32" else None


def layer_norm(inputs: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Over the last axis. `beta` may be None."""
    if tuned := _tuned_for(inputs):
        return tuned.layer_norm(inputs, gamma, beta, epsilon)
    x = ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    centered = x - ops.mean(x, -1, keepdims=True)
    variance = ops.mean(centered * centered, -1, keepdims=True)
    outputs = centered * ops.rsqrt(variance + epsilon) * ops.cast(gamma, x.dtype)
    return ops.cast(outputs if beta is None else outputs + ops.cast(beta, x.dtype), inputs.dtype)


def dropout(inputs: Tensor, rate: float, seeds: keras.random.SeedGenerator) -> Tensor:
    if tuned := _tuned_for(inputs):
        return tuned.dropout(inputs, rate, seeds.next())
    return keras.random.dropout(inputs, rate, seed=seeds)
