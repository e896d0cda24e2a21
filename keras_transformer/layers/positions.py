"""Positions that are added to a sequence, or that rotate queries and keys."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.base import check_choice, check_positive, register, sequence_width
from keras_transformer.layers.protocol import Decoding, LayerStep

__all__ = ["PositionEncoding"]

KINDS = ("sinusoidal", "sinusoidal_halves", "learned")


def positions_of(sequence: Tensor, axis: int = 1) -> Tensor:
    return ops.arange(ops.shape(sequence)[axis], dtype="int32")


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """pos / base^(2i / width), as `[time, width / 2]`."""
    # Always float32: in bfloat16, neighbouring positions above 256 are the same number.
    frequencies = (base ** (-np.arange(0, width, 2) / width)).astype("float32")
    return ops.cast(positions, "float32")[:, None] * ops.convert_to_tensor(frequencies)


def _sinusoids(positions: Tensor, width: int, interleaved: bool) -> Tensor:
    angles = _angles(positions, width, base=10_000.0)
    waves = ops.stack([ops.sin(angles), ops.cos(angles)], axis=2 if interleaved else 1)
    return ops.reshape(waves, (-1, width + width % 2))[:, :width]


def rotate(heads: Tensor, positions: Tensor, base: float) -> Tensor:
    """Rotary positions on `[batch, heads, time, dim]`; feature i pairs with i + dim / 2."""
    angles = _angles(positions, heads.shape[-1], base)
    cos, sin = ops.cast(ops.cos(angles), heads.dtype), ops.cast(ops.sin(angles), heads.dtype)
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@register
class PositionEncoding(keras.Layer):
    """Adds a vector for each position to a sequence of vectors.

    Args:
        kind: `"sinusoidal"` is the paper's fixed table, with sines on even features and cosines
            on odd ones, good for any length. `"sinusoidal_halves"` has all sines first.
            `"learned"` is a trained table.
        max_length: The rows of a learned table.

    Takes and returns `[batch, time, width]`, and passes the mask on.
    """

    def __init__(
        self, kind: str = "sinusoidal", max_length: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_choice("kind", kind, KINDS)
        check_positive(max_length=max_length)
        if (kind == "learned") != (max_length is not None):
            raise InputError(
                "Learned positions need a `max_length`, and fixed ones take none. "
                f"Received: {kind!r} with max_length={max_length}"
            )
        self.kind = kind
        self.max_length = max_length
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        self._width = sequence_width("inputs", inputs_shape)
        if self.kind == "learned":
            self.table = self.add_weight(
                name="table",
                shape=(self.max_length, self._width),
                initializer=keras.initializers.RandomNormal(stddev=self._width**-0.5),
            )

    def call(self, inputs: Tensor) -> Tensor:
        self.compute_output_shape(inputs.shape)
        return self._add(inputs, positions_of(inputs))

    def start_decoding(self, decoding: Decoding, inputs: Tensor) -> tuple[LayerStep, Any]:
        def step(index: Tensor, cache: Any, inputs: Tensor) -> tuple[Tensor, Any]:
            return self._add(inputs, ops.reshape(index, (1,))), cache

        return step, ()

    def _add(self, inputs: Tensor, positions: Tensor) -> Tensor:
        if self.kind == "learned":
            vectors = ops.take(self.table, positions, axis=0)
        else:
            vectors = _sinusoids(positions, self._width, interleaved=self.kind == "sinusoidal")
        return inputs + ops.cast(vectors, inputs.dtype)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        sequence_width("inputs", inputs_shape, self._width if self.built else None)
        length = inputs_shape[1]
        if self.max_length is not None and length is not None and length > self.max_length:
            raise InputError(
                f"A sequence of length {length} is longer than the learned position table "
                f"of '{self.name}' (max_length={self.max_length})."
            )
        return inputs_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kind": self.kind, "max_length": self.max_length}
