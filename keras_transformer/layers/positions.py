"""Positions: added to a sequence, rotated into queries and keys, or as a bias on their scores.

A bias is a node of the graph, handed to each block as `attention_bias`. One table can thus serve a
whole stack without being shared between nested layers, which Keras cannot reload reliably.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_choice, check_positive
from keras_transformer.layers.base import BaseLayer, Option, register, sequence_width
from keras_transformer.layers.protocol import Decoding, LayerStep, Span

KINDS = ("sinusoidal", "sinusoidal_halves", "learned")


def positions_of(sequence: Tensor, axis: int = 1) -> Tensor:
    return ops.arange(ops.shape(sequence)[axis], dtype="int32")


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """pos / base^(2i / width), as `[*positions.shape, width / 2]`."""
    # Always float32: in bfloat16, neighbouring positions above 256 are the same number.
    frequencies = (base ** (-np.arange(0, width, 2) / width)).astype("float32")
    return ops.expand_dims(ops.cast(positions, "float32"), -1) * ops.convert_to_tensor(frequencies)


def _sinusoids(positions: Tensor, width: int, interleaved: bool) -> Tensor:
    angles = _angles(positions, width, base=10_000.0)
    waves = ops.stack([ops.sin(angles), ops.cos(angles)], axis=-1 if interleaved else -2)
    return ops.reshape(waves, (*ops.shape(positions), width + width % 2))[..., :width]


def rotate(heads: Tensor, positions: Tensor, base: float) -> Tensor:
    """Rotary positions on `[batch, heads, time, dim]`; feature i pairs with i + dim / 2.

    `positions` is `[time]`, or `[batch, time]`.
    """
    positions = positions if len(positions.shape) == 1 else ops.expand_dims(positions, 1)
    angles = _angles(positions, heads.shape[-1], base)
    cos, sin = ops.cast(ops.cos(angles), heads.dtype), ops.cast(ops.sin(angles), heads.dtype)
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@register
class PositionEncoding(BaseLayer):
    """Adds a vector for each position to a sequence of vectors.

    Args:
        kind: `"sinusoidal"` is the paper's fixed table, with sines on even features and cosines
            on odd ones, good for any length. `"sinusoidal_halves"` has all sines first.
            `"learned"` is a trained table.
        max_length: The rows of a learned table.
        embeddings_initializer, embeddings_regularizer, embeddings_constraint: For that table.

    Takes and returns `[batch, time, width]`, and passes the mask on.
    """

    def __init__(
        self,
        kind: str = "sinusoidal",
        max_length: int | None = None,
        *,
        embeddings_initializer: Option = None,
        embeddings_regularizer: Option = None,
        embeddings_constraint: Option = None,
        **kwargs: Any,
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
        self._keep_options(locals())

    def build(self, inputs_shape: Shape) -> None:
        self._width = sequence_width("inputs", inputs_shape)
        if self.max_length:
            self.table = self._add_table("table", self.max_length, self._width)

    def call(self, inputs: Tensor) -> Tensor:
        self.compute_output_shape(inputs.shape)
        if not self.max_length:
            return inputs + self._vectors(positions_of(inputs), inputs.dtype)
        # Unlike a look-up, a slice past the end fails under XLA and on a GPU too. Its name is all
        # that such an error can say.
        with keras.name_scope(f"input_must_not_be_longer_than_max_length_{self.max_length}"):
            rows = ops.slice(self.table.value, (0, 0), (ops.shape(inputs)[1], self._width))
        return inputs + ops.cast(rows, inputs.dtype)

    def start_decoding(self, decoding: Decoding, inputs: Tensor) -> tuple[LayerStep, Any]:
        def step(span: Span, cache: Any, inputs: Tensor) -> tuple[Tensor, Any]:
            positions = span.positions
            if span.padding is not None and self.max_length:  # A finished row may run past it.
                positions = ops.clip(positions, 0, self.max_length - 1)
            return inputs + self._vectors(positions, inputs.dtype), cache

        return decoding.takes_spans(step), ()

    def _vectors(self, positions: Tensor, dtype: str) -> Tensor:
        if self.max_length:
            return ops.cast(ops.take(self.table, positions, axis=0), dtype)
        return ops.cast(_sinusoids(positions, self._width, self.kind == "sinusoidal"), dtype)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        sequence_width("inputs", inputs_shape, self._width if self.built else None)
        length = inputs_shape[1]
        if self.max_length is not None and length is not None and length > self.max_length:
            raise InputError(
                f"A sequence of length {length} is longer than the learned position table "
                f"of '{self.name}' (max_length={self.max_length})."
            )
        return inputs_shape


class PositionBias(BaseLayer):
    """The base of biases on attention scores that depend only on how far a key is from its query.

    A subclass defines `of_offsets`, and with that also works in cached search and in an export.
    Each argument that its constructor keeps under the same name is saved with the model.

    Args:
        num_heads: The heads of the attention that takes this bias.

    Takes `[batch, time, width]`, of which only the length counts, and returns
    `[1, heads, time, time]`.
    """

    def __init__(self, num_heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads)
        self.num_heads = num_heads

    def build(self, inputs_shape: Shape) -> None:
        sequence_width("inputs", inputs_shape)

    def of_offsets(self, offsets: Tensor) -> Tensor:
        """From key minus query position, int32 `[queries, keys]`, to `[heads, queries, keys]`."""
        raise NotImplementedError

    def _between(self, queries: Tensor, keys: Tensor) -> Tensor:
        bias = self.of_offsets(keys[None, :] - queries[:, None])
        return ops.cast(bias[None], self.compute_dtype)

    def call(self, inputs: Tensor) -> Tensor:
        positions = positions_of(inputs)
        return self._between(positions, positions)

    def start_decoding(self, decoding: Decoding, inputs: Tensor) -> tuple[LayerStep, Any]:
        def step(span: Span, cache: Any, inputs: Tensor) -> tuple[Tensor, Any]:
            return self._between(span.slots, span.all_slots), cache

        return decoding.takes_spans(step), ()

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (1, self.num_heads, inputs_shape[1], inputs_shape[1])


@register
class AlibiBias(PositionBias):
    """ALiBi (Press et al., 2022): each head lowers a score in proportion to the distance.

    Args:
        num_heads: The heads of the attention that takes this bias.

    Takes `[batch, time, width]`, of which only the length counts, and returns
    `[1, heads, time, time]`.
    """

    def of_offsets(self, offsets: Tensor) -> Tensor:
        slopes = ops.convert_to_tensor(_alibi_slopes(self.num_heads), "float32")
        return -slopes[:, None, None] * ops.cast(ops.abs(offsets), "float32")


def _alibi_slopes(num_heads: int) -> np.ndarray:
    """A geometric series for a power of two; further heads fall between its members."""
    whole = 2 ** int(math.log2(num_heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(num_heads - whole) + 0.5])
    return (2.0 ** (-8 * steps / whole)).astype("float32")


@register
class RelativePositionBias(PositionBias):
    """T5's bias (Raffel et al., 2020): a learned number per head and bucket of distances.

    Args:
        num_heads: The heads of the attention that takes this bias.
        num_buckets: Rows of the table. Near distances have one each; far ones share them.
        max_distance: From here on, all distances share the last bucket.
        bidirectional: Whether later keys have buckets of their own. False for a decoder.

    Takes `[batch, time, width]`, of which only the length counts, and returns
    `[1, heads, time, time]`.
    """

    def __init__(
        self,
        num_heads: int,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, **kwargs)
        check_positive(num_buckets=num_buckets, max_distance=max_distance)
        self.num_buckets = num_buckets
        self.max_distance = max_distance
        self.bidirectional = bidirectional
        self._buckets_per_side = num_buckets // 2 if bidirectional else num_buckets
        if not 0 < self._buckets_per_side // 2 < max_distance:
            raise InputError(
                "Each direction needs at least 2 buckets, and fewer than twice `max_distance`. "
                f"Received: num_buckets={num_buckets}, max_distance={max_distance}"
            )

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self.table = self.add_weight(
            name="table", shape=(self.num_buckets, self.num_heads), initializer="random_normal"
        )

    def of_offsets(self, offsets: Tensor) -> Tensor:
        clipped = ops.clip(offsets, -self.max_distance, self.max_distance)
        buckets = ops.take(self._bucket_by_offset(), clipped + self.max_distance, axis=0)
        return ops.transpose(kernels.take(self.table, buckets), (2, 0, 1))

    def _bucket_by_offset(self) -> np.ndarray:
        """Looked up, not computed in the graph, where a logarithm rounds by backend."""
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        distance = np.abs(offsets) if self.bidirectional else np.maximum(-offsets, 0)
        count = self._buckets_per_side
        exact = count // 2
        growth = np.log2(np.maximum(distance, 1) / exact) / np.log2(self.max_distance / exact)
        shared = np.minimum(exact + np.floor(growth * (count - exact) + 1e-9), count - 1)
        later = count * (offsets > 0) if self.bidirectional else 0
        return (np.where(distance < exact, distance, shared) + later).astype("int32")
