"""The seam for fast paths: small operations that have a second, tuned form on TensorFlow.

Each function here is the portable form. Inside `tuned(...)`, which only our own training step and
search enter, a function of the same name in that module takes its place for float32 and integer
tensors. So hand-written gradients never reach an export, XLA or a user's second derivative.
A layer whose own code is the portable form asks `tuned_form` for the other.
"""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import keras
from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor

_module: contextvars.ContextVar[Any] = contextvars.ContextVar("kernels", default=None)


@contextlib.contextmanager
def tuned(purpose: Literal["training", "search", "xla"] | None) -> Iterator[None]:
    """With None, or on another backend than TensorFlow, the portable forms apply."""
    applies = purpose and NAME == "tensorflow"
    token = _module.set(applies and importlib.import_module(f"{__package__}.tf.{purpose}_kernels"))
    try:
        yield
    finally:
        _module.reset(token)


def is_tuned() -> bool:
    return bool(_module.get())


def tuned_form(name: str, operand: Tensor) -> Any:
    """The function of that name that applies here to such a tensor, or None."""
    dtype = keras.backend.standardize_dtype(operand.dtype)
    return None if dtype.endswith(("float16", "float64")) else getattr(_module.get(), name, None)


def _kernel(portable: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(portable)
    def chosen(first: Tensor, *rest: Any) -> Tensor:
        return (tuned_form(portable.__name__, first) or portable)(first, *rest)

    return chosen


@_kernel
def layer_norm(inputs: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Over the last axis, in at least float32. `beta` may be None."""
    x = ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    centered = x - ops.mean(x, -1, keepdims=True)
    variance = ops.mean(centered * centered, -1, keepdims=True)
    outputs = centered * ops.rsqrt(variance + epsilon) * ops.cast(gamma, x.dtype)
    return ops.cast(outputs if beta is None else outputs + ops.cast(beta, x.dtype), inputs.dtype)


@_kernel
def affine(rows: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """`rows @ kernel + bias`. `bias` may be None."""
    product = ops.matmul(rows, kernel)
    return product if bias is None else product + bias


@_kernel
def split_heads(rows: Tensor, sequence: Tensor, heads: int) -> Tensor:
    """A row for each position of `sequence`, as `[batch, heads, time, dim]`."""
    batch, time, _ = ops.shape(sequence)
    return ops.swapaxes(ops.reshape(rows, (batch, time, heads, rows.shape[1] // heads)), 1, 2)


@_kernel
def join_heads(heads: Tensor, width: int) -> Tensor:
    """`[batch, heads, time, dim]` as `[batch * time, width]`."""
    return ops.reshape(ops.swapaxes(heads, 1, 2), (-1, width))


@_kernel
def softmax(scores: Tensor) -> Tensor:
    """Over the last axis."""
    return ops.softmax(scores)


@_kernel
def dropout(inputs: Tensor, rate: float, seeds: keras.random.SeedGenerator) -> Tensor:
    return keras.random.dropout(inputs, rate, seed=seeds)


@_kernel
def take(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, for rows that are not negative."""
    return ops.take(tensor, rows, axis=0)


@_kernel
def pick(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows[i, columns[i, j], ...]`. `ops.take_along_axis` would first broadcast both, slowly."""
    batch, each, *rest = ops.shape(rows)
    first = ops.arange(batch, dtype="int32")[:, None] * each
    return ops.take(ops.reshape(rows, (batch * each, *rest)), first + columns, axis=0)


@_kernel
def small_matmul(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    """A batch of matrix products; with `transposed`, of `left` and each `right`'s transpose."""
    return ops.matmul(left, ops.swapaxes(right, -2, -1) if transposed else right)


@_kernel
def tied_projection(table: Tensor) -> Callable[[Tensor], Tensor]:
    """The function from `[rows, width]` to `[rows, vocab]` for a `[vocab, width]` table."""
    transposed = ops.transpose(table)
    return lambda vectors: ops.matmul(vectors, transposed)


@_kernel
def log_sum_exp(logits: Tensor, highest: Tensor) -> Tensor:
    """Of each row of `[rows, vocab]`, given its highest entry."""
    return highest + ops.log(ops.sum(ops.exp(logits - highest[:, None]), axis=1))
