"""What all of our layers share: registration, their config, and how their children are made."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_transformer.backend.dropout import dropout, next_seed
from keras_transformer.backend.tensors import Shape, Tensor, is_ragged
from keras_transformer.errors import InputError, cause
from keras_transformer.layers.remat import call_with_remat

register = keras.saving.register_keras_serializable("keras_transformer")

# An initializer, a regularizer or a constraint: an object, its name or its config, as in Keras.
Option: TypeAlias = Any

_OPTION_KINDS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_WEIGHT_OPTION = re.compile(f"(kernel|bias|embeddings)_({'|'.join(_OPTION_KINDS)})")


class BaseLayer(keras.Layer):
    """Passes masks on, and saves each constructor argument that it keeps under the same name."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def _keep_options(self, arguments: dict[str, Any]) -> None:
        """Of a constructor's arguments, keeps those such as `kernel_initializer`, as objects."""
        self._option_names = tuple(filter(_WEIGHT_OPTION.fullmatch, arguments))
        for name in self._option_names:
            try:
                setattr(self, name, _OPTION_KINDS[name.partition("_")[2]].get(arguments[name]))
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"`{name}` cannot be {arguments[name]!r}: {cause(error)}"
                ) from None

    def _options(self) -> dict[str, Option]:
        """Those, for a child. One initializer would give all children the same numbers."""
        options = {name: getattr(self, name) for name in self._option_names}
        return {
            name: x.clone() if isinstance(x, keras.Initializer) else x
            for name, x in options.items()
        }

    def _add_table(self, name: str, rows: int, width: int) -> keras.Variable:
        """By the `embeddings_` options. Times sqrt(width), its rows start with unit variance."""
        options = {key.removeprefix("embeddings_"): x for key, x in self._options().items()}
        usual = keras.initializers.RandomNormal(stddev=width**-0.5)
        options["initializer"] = options["initializer"] or usual
        return self.add_weight(name=name, shape=(rows, width), **options)

    def _child(self, name: str) -> dict[str, Any]:
        """Arguments for a child layer, which would otherwise take the global policy and train."""
        return {"name": name, "dtype": self.dtype_policy, "trainable": self.trainable}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_ragged, (*args, *kwargs.values()))):
            raise InputError(
                f"'{self.name}' takes padded tensors, and received a ragged one. Pad it with "
                "`.to_tensor()`. Our embeddings mask id 0, and `keras.layers.Masking` masks zeros."
            )
        return super().__call__(*args, **kwargs)

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras asks this of a layer that was made in a `keras.RematScope`."""
        if super().rematerialized_call(layer_call, *args, **kwargs) is layer_call:
            return layer_call
        return functools.wraps(layer_call)(functools.partial(call_with_remat, self, layer_call))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, BaseLayer)]
        for kind in kinds:
            for name in inspect.signature(kind.__init__).parameters:
                if name not in (*config, "args", "kwargs") and hasattr(self, name):
                    config[name] = _as_config(name, getattr(self, name))
        return config


def _as_config(name: str, value: Any) -> Any:
    if _WEIGHT_OPTION.fullmatch(name):
        return keras.saving.serialize_keras_object(value)
    return value.rate if isinstance(value, Dropout) else value


class Part:
    """A Keras layer inside one of ours. Remat is its parent's business: see `remat.py`."""

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        return layer_call


class Dropout(Part, keras.layers.Dropout):
    """It is only ever a child, so it is never saved."""

    def draw(self, training: bool | None) -> tuple[float, Tensor]:
        """The rate and the seed of this call's mask."""
        return (self.rate, next_seed(self)) if training and self.rate > 0 else (0.0, None)

    def call(self, inputs: Tensor, training: bool | None = False) -> Tensor:
        rate, seed = self.draw(training)
        return dropout(inputs, rate, seed) if rate else inputs


def as_rows(inputs: Tensor) -> Tensor:
    """`[..., width]` as `[positions, width]`, on which a matrix product is a plain 2-D one."""
    return inputs if len(inputs.shape) == 2 else ops.reshape(inputs, (-1, inputs.shape[-1]))


def as_positions(rows: Tensor, like: Tensor, *features: int) -> Tensor:
    """Undoes `as_rows(like)`. A row may be split into several axes of `features`."""
    known = like.shape[1:-1]  # With these, no shape needs to be worked out as the graph runs.
    leading = (-1, *known) if all(known) and len(like.shape) > 1 else ops.shape(like)[:-1]
    return ops.reshape(rows, (*leading, *(features or rows.shape[-1:])))


def per_position(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies a function of rows to `[..., width]`."""
    return as_positions(function(as_rows(inputs)), inputs)


def sequence_width(
    name: str, shape: Shape, expected: int | None = None, further_axes: bool = False
) -> int:
    """The width in a `[batch, time, width]` shape; any other shape is an error."""
    width = shape[-1] if len(shape) == 3 or (further_axes and len(shape) > 3) else None
    if width is None or expected not in (None, width):
        wanted = f"[batch, time, {expected or 'width'}]"
        raise InputError(f"`{name}` must have shape {wanted}. Received shape: {tuple(shape)}")
    return width
