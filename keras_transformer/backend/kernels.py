"""Small operations that have a second, tuned form on TensorFlow.

Each function here is the portable form. Inside `tuned(...)`, which only our own training step and
search enter, the twin that `_twins` lists takes its place. So hand-written gradients never reach
an export, XLA or a user's second derivative.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, ParamSpec, TypeAlias

import keras
from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor

P = ParamSpec("P")
Purpose: TypeAlias = Literal["training", "search", "xla"]
Twins: TypeAlias = dict["Kernel[...]", Callable[..., Tensor]]

_active: contextvars.ContextVar[Twins | None] = contextvars.ContextVar("twins", default=None)


class Kernel(Generic[P]):
    """Calls the active twin, unless there is none or the operand is a float other than float32."""

    def __init__(self, portable: Callable[P, Tensor]) -> None:
        functools.update_wrapper(self, portable)
        self.portable = portable

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        operand: Tensor = args[0]
        twin = (_active.get() or {}).get(self)
        if twin is None or keras.backend.standardize_dtype(operand.dtype).endswith(_UNTUNED):
            return self.portable(*args, **kwargs)
        return twin(*args, **kwargs)

    def becomes(self, twin: Callable[P, Tensor]) -> tuple["Kernel[...]", Callable[..., Tensor]]:
        """An entry of `Twins`. Its use is that mypy compares the two signatures."""
        return self, twin


_UNTUNED = ("float16", "float64")


@contextlib.contextmanager
def tuned(purpose: Purpose | None) -> Iterator[None]:
    """With None, or on another backend than TensorFlow, the portable forms apply."""
    token = _active.set(_twins(purpose) if purpose and NAME == "tensorflow" else None)
    try:
        yield
    finally:
        _active.reset(token)


def is_tuned() -> bool:
    return _active.get() is not None


def _twins(purpose: Purpose) -> Twins:
    from keras_transformer.backend.tf import twins

    training = [layer_norm.becomes(twins.layer_norm), dropout.becomes(twins.dropout)]
    search = [
        affine.becomes(twins.affine),
        small_matmul.becomes(twins.small_matmul),
        softmax.becomes(twins.softmax),
        take.becomes(twins.take),
        pick.becomes(twins.pick),
        tied_projection.becomes(twins.tied_projection),
        log_sum_exp.becomes(twins.log_sum_exp),
    ]
    xla = [tied_projection.becomes(twins.blocked_projection)]
    return dict({"training": training, "search": search, "xla": xla}[purpose])


@Kernel
def layer_norm(inputs: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Over the last axis, in at least float32. `beta` may be None."""
    x = ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    centered = x - ops.mean(x, -1, keepdims=True)
    variance = ops.mean(ops.square(centered), -1, keepdims=True)
    outputs = centered * ops.rsqrt(variance + epsilon) * ops.cast(gamma, x.dtype)
    if beta is not None:
        outputs = ops.add(outputs, ops.cast(beta, x.dtype))
    return ops.cast(outputs, inputs.dtype)


@Kernel
def dropout(inputs: Tensor, rate: float, seeds: Any) -> Tensor:
    return keras.random.dropout(inputs, rate, seed=seeds)


@Kernel
def affine(rows: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """`rows @ kernel + bias`. `bias` may be None."""
    product = ops.matmul(rows, kernel)
    return product if bias is None else product + bias


@Kernel
def small_matmul(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    """A batch of matrix products; with `transposed`, of `left` and each `right`'s transpose."""
    return ops.matmul(left, ops.swapaxes(right, -2, -1) if transposed else right)


@Kernel
def softmax(scores: Tensor) -> Tensor:
    """Over the last axis. Over a single key, Keras's own would warn of a likely mistake."""
    return ops.exp(scores - scores) if scores.shape[-1] == 1 else ops.softmax(scores)


@Kernel
def take(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, for rows that are not negative."""
    return ops.take(tensor, rows, axis=0)


@Kernel
def pick(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows[i, columns[i, j], ...]`. `ops.take_along_axis` would first broadcast both, slowly."""
    batch, each, *rest = ops.shape(rows)
    first = ops.arange(batch, dtype="int32")[:, None] * each
    return ops.take(ops.reshape(rows, (batch * each, *rest)), ops.add(first, columns), axis=0)


@Kernel
def tied_projection(table: Tensor) -> Callable[[Tensor], Tensor]:
    """The function from `[rows, width]` to `[rows, vocab]` for a `[vocab, width]` table."""
    transposed = ops.transpose(table)
    return lambda vectors: ops.matmul(vectors, transposed)


@Kernel
def log_sum_exp(logits: Tensor, highest: Tensor) -> Tensor:
    """Of each row of `[rows, vocab]`, given its highest entry."""
    return highest + ops.log(ops.sum(ops.exp(logits - highest[:, None]), axis=1))
