"""What all of our layers share: registration, argument checks and how children are made."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError

register = keras.saving.register_keras_serializable("keras_transformer")


def inherited(parent: keras.Layer, name: str) -> dict[str, Any]:
    """Arguments for a child layer, which would otherwise take the global policy and train."""
    return {"name": name, "dtype": parent.dtype_policy, "trainable": parent.trainable}


class Dropout(keras.layers.Dropout):
    """Keras's, through the seam for fast paths. It is only ever a child, so it is never saved."""

    def call(self, inputs: Tensor, training: bool | None = False) -> Tensor:
        drops = training and self.rate > 0
        return kernels.dropout(inputs, self.rate, self.seed_generator) if drops else inputs


def built_dense(parent: keras.Layer, name: str, inputs: int, units: int, **options: Any) -> Any:
    dense = keras.layers.Dense(units, **options, **inherited(parent, name))
    dense.build((None, inputs))
    return dense


def apply_dense(dense: keras.layers.Dense, rows: Tensor) -> Tensor:
    """`dense(rows)`, through the seam for fast paths where the layer is only its weights."""
    plain = dense.dtype_policy.name == "float32" and dense.activity_regularizer is None
    if plain and kernels.is_tuned():
        return kernels.affine(rows, dense.kernel, dense.bias)
    return dense(rows)


def per_position(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies `function` to `[positions, width]`, so that its matrix products are plain 2-D."""
    outputs = function(ops.reshape(inputs, (-1, inputs.shape[-1])))
    known = inputs.shape[1:-1]  # With these, no shape needs to be worked out as the graph runs.
    leading = (-1, *known) if all(known) and len(inputs.shape) > 1 else ops.shape(inputs)[:-1]
    return ops.reshape(outputs, (*leading, outputs.shape[-1]))


def sequence_width(name: str, shape: Shape, expected: int | None = None) -> int:
    """The width in a `[batch, time, width]` shape; any other shape is an error."""
    width = shape[-1] if len(shape) == 3 else None
    if width is None or expected not in (None, width):
        wanted = f"[batch, time, {expected or 'width'}]"
        raise InputError(f"`{name}` must have shape {wanted}. Received shape: {tuple(shape)}")
    return width
