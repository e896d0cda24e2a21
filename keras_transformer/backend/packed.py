"""The seam through which an export gives a layer its matrix in a smaller form, such as int8."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Protocol

import keras

from keras_transformer.backend.tensors import Tensor


class Packed(Protocol):
    """A matrix with a column for each output of a kernel, or for each token of a table."""

    variables: list[keras.Variable]

    def product(self, bias: Tensor = None) -> Callable[[Tensor], Tensor]:
        """The function from `[rows, width]` to their product with the matrix, plus `bias`."""

    def joint_product(
        self, parts: Sequence["Packed"], scales: Sequence[float], bias: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """As `product`, for several matrices of this kind side by side, each times its scale."""

    def take(self, ids: Tensor) -> Tensor:
        """Those columns, as `[*ids.shape, width]` in float32."""


# By the `id` of the layer; see `serving/graph/int8/layers.py`.
PACKED: contextvars.ContextVar[dict[int, Packed]] = contextvars.ContextVar("packed")


def packed(layer: keras.Layer) -> Packed | None:
    """What stands in for the layer's matrix. A trial in the middle of a trace gets none."""
    if (found := PACKED.get({}).get(id(layer))) is None:
        return None
    import tensorflow as tf

    return None if tf.executing_eagerly() else found


def weights_in_use(model: keras.Model) -> list[keras.Variable]:
    """The model's weights, and any that stand in for them."""
    return [*model.weights, *(v for matrix in PACKED.get({}).values() for v in matrix.variables)]
