"""The seam through which an export gives a layer its matrix in another form, such as int8.

It puts a stand-in in the weight's place, in Keras's own stateless scope.
"""

from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from keras_transformer.backend.scopes import nested_scope, open_scope
from keras_transformer.backend.tensors import Tensor

StandIns = dict[int, Any]  # By the `id` of a weight or a layer.

# A scope holds a value for any object, by its `id`.
_OFFER, _TAKEN, _PADDING = object(), object(), object()


class Packed(Protocol):
    """A matrix with a column for each output of a kernel, or for each token of a table."""

    def product(self, bias: Tensor = None) -> Callable[[Tensor], Tensor]:
        """The function from `[rows, width]` to their product with the matrix, plus `bias`."""

    def take(self, ids: Tensor) -> Tensor:
        """Those columns, as `[*ids.shape, width]` in float32."""


def packed(weight: keras.Variable) -> Packed | None:
    """What a layer is to use in place of this kernel or table, if anything."""
    return stand_in(weight) or getattr(_in_scope(weight), "packed", None)


def offering(stand_ins: Callable[[], StandIns]) -> Any:
    """A scope in which `weights_read_once` takes those, and reads only the other weights."""
    return nested_scope([(_OFFER, stand_ins)])


def stand_in(part: keras.Variable | keras.Layer) -> Any:
    """Of those that were offered and taken, if there is one."""
    return (_in_scope(_TAKEN) or {}).get(id(part))


def also_taking(stand_ins: StandIns) -> Any:
    """A scope with these stand-ins too."""
    return nested_scope([(_TAKEN, (_in_scope(_TAKEN) or {}) | stand_ins)])


def padded_positions() -> Tensor:
    """How many positions of the batch are padding, if the maker of the scope has said."""
    return _in_scope(_PADDING)


def weights_read_once(model: keras.Model) -> Callable[..., Any]:
    """Reads the weights now, and gives a maker of scopes in which the model uses those values.

    Parts of a graph that each touched the variables would have to wait for each other. The maker
    may be given `padded_positions`.
    """
    taken: StandIns = (_in_scope(_OFFER) or dict)()
    others = (weight for weight in model.weights if id(weight) not in taken)
    in_use = [x for weight in others for x in getattr(packed(weight), "variables", [weight])]
    values = [(weight, ops.copy(weight)) for weight in in_use]
    return lambda padding=None: nested_scope([*values, (_TAKEN, taken), (_PADDING, padding)])


def _in_scope(key: Any) -> Any:
    scope = open_scope()
    return scope and scope.get_current_value(key)
