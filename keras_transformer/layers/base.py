"""What all of our layers share: registration, their config, and how their children are made."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError

register = keras.saving.register_keras_serializable("keras_transformer")


class BaseLayer(keras.Layer):
    """Passes masks on, and saves each constructor argument that it keeps under the same name."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def _child(self, name: str) -> dict[str, Any]:
        """Arguments for a child layer, which would otherwise take the global policy and train."""
        return {"name": name, "dtype": self.dtype_policy, "trainable": self.trainable}

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, BaseLayer)]
        for kind in kinds:
            for name in inspect.signature(kind.__init__).parameters:
                if name not in (*config, "args", "kwargs") and hasattr(self, name):
                    value = getattr(self, name)
                    config[name] = value.rate if isinstance(value, Dropout) else value
        return config


class Dropout(keras.layers.Dropout):
    """Keras's, through the seam for fast paths. It is only ever a child, so it is never saved."""

    def call(self, inputs: Tensor, training: bool | None = False) -> Tensor:
        drops = training and self.rate > 0
        return kernels.dropout(inputs, self.rate, self.seed_generator) if drops else inputs


def as_rows(inputs: Tensor) -> Tensor:
    """`[..., width]` as `[positions, width]`, on which a matrix product is a plain 2-D one."""
    return inputs if len(inputs.shape) == 2 else ops.reshape(inputs, (-1, inputs.shape[-1]))


def per_position(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies a function of rows to `[..., width]`."""
    outputs = function(as_rows(inputs))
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
