"""Several projections of the same rows as one product, in float32 or in int8.

With few rows, a product waits for its kernel to arrive from memory, and one op's threads hardly
speed that up. Two ops, each with half of a large kernel, do run side by side.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.backend import kernels
from keras_transformer.backend.packed import packed
from keras_transformer.layers.projection import Projection
from keras_transformer.serving.graph.int8.matrix import Int8Matrix, Int8Product

_WORTH_HALVING = 2**17  # Entries of a kernel.


class Norm(NamedTuple):
    """What follows a normalization itself. Either may be None."""

    scale: tf.Tensor = None
    shift: tf.Tensor = None

    def __call__(self, normalized: tf.Tensor) -> tf.Tensor:
        scaled = normalized if self.scale is None else normalized * self.scale
        return scaled if self.shift is None else tf.nn.bias_add(scaled, self.shift)


class FloatProduct(NamedTuple):
    """`rows @ kernel + bias`, with the kernel whole, or as its upper and its lower half."""

    kernels: Sequence[tf.Tensor]
    bias: tf.Tensor

    @classmethod
    def of(cls, kernel: tf.Tensor, bias: tf.Tensor, side_by_side: bool) -> "FloatProduct":
        """Those halves share the kernel's memory."""
        halves = side_by_side and _is_large(kernel) and kernel.shape[0] % 2 == 0
        return cls(tf.split(kernel, 2) if halves else [kernel], bias)

    def __call__(self, *parts: tf.Tensor) -> tf.Tensor:
        """Of the rows, or of their left and their right half."""
        if len(self.kernels) == 1:
            return kernels.affine(joined(parts), self.kernels[0], self.bias)
        upper, lower = map(tf.matmul, parts if parts[1:] else tf.split(*parts, 2, 1), self.kernels)
        return Norm(shift=self.bias)(upper + lower)


class _Half(NamedTuple):
    kernel: tf.Tensor
    bias: tf.Tensor

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        return Norm(shift=self.bias)(tf.matmul(rows, self.kernel))


def joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat(parts, -1) if parts[1:] else parts[0]


def kernel_of(projection: Projection) -> Any:
    """The variable that `packed` knows it by."""
    return projection.weights[0]


def joint_products(
    projections: Sequence[Projection], before: Norm, side_by_side: bool, by_columns: bool
) -> list[Any]:
    """One product with the columns of all of them; or two, with each one's left and right half.

    In float32, they also do what comes `before`.
    """
    biases = [tf.convert_to_tensor(x.bias) for x in projections if x.use_bias]
    matrices = [packed(kernel_of(x)) for x in projections]
    if isinstance(matrices[0], Int8Matrix):
        return [Int8Product.of(matrices, joined(biases) if biases else None)]
    own = [tf.convert_to_tensor(x.kernel) for x in projections]
    if not (side_by_side and by_columns and _is_large(joined(own))):
        return [FloatProduct.of(*_folded(own, biases, before), side_by_side)]

    def half(at: int) -> _Half:
        columns, its_biases = ([tf.split(x, 2, -1)[at] for x in each] for each in (own, biases))
        return _Half(*_folded(columns, its_biases, before))

    return [half(0), half(1)]


def _folded(own: Sequence[tf.Tensor], biases: Sequence[tf.Tensor], before: Norm) -> tuple[Any, Any]:
    kernel, bias = joined(own), joined(biases) if biases else None
    if before.shift is not None:
        bias = kernels.affine(before.shift[None], kernel, bias)[0]
    return kernel if before.scale is None else kernel * before.scale[:, None], bias


def _is_large(kernel: tf.Tensor) -> bool:
    return kernel.shape.num_elements() >= _WORTH_HALVING
