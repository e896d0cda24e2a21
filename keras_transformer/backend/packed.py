"""The seam through which an export gives a layer its matrix in a smaller form, such as int8.

It puts a stand-in in the weight's place, in Keras's own stateless scope.
"""

from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from keras_transformer.backend.scopes import nested_scope, open_scope
from keras_transformer.backend.tensors import Tensor


class Packed(Protocol):
    """A matrix with a column for each output of a kernel, or for each token of a table."""

    variables: list[keras.Variable]

    def product(self, bias: Tensor = None) -> Callable[[Tensor], Tensor]:
        """The function from `[rows, width]` to their product with the matrix, plus `bias`."""

    def take(self, ids: Tensor) -> Tensor:
        """Those columns, as `[*ids.shape, width]` in float32."""


def packed(weight: keras.Variable) -> Packed | None:
    """What a layer is to use in place of this kernel or table, if anything."""
    scope = open_scope()
    return scope and getattr(scope.get_current_value(weight), "packed", None)


def weights_read_once(model: keras.Model) -> Callable[[], Any]:
    """Reads the weights now, and gives a maker of scopes in which the model uses those values.

    Parts of a graph that each touched the variables would have to wait for each other.
    """
    matrices = ((weight, packed(weight)) for weight in model.weights)
    in_use = [x for weight, matrix in matrices for x in (matrix.variables if matrix else [weight])]
    values = [(weight, ops.copy(weight)) for weight in in_use]
    return lambda: nested_scope(values)
