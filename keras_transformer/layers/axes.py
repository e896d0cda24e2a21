"""Brings inputs with further axes, such as images and video, to `[batch, time, width]`, and back.

The axes that attention spans are flattened into time, and all others join the batch. With
`attention_axes=(2, 3)`, a video `[batch, frames, height, width, channels]` becomes
`[batch * frames, height * width, channels]`, so each frame attends to itself.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers import masks


def as_integers(name: str, given: Any) -> tuple[int, ...] | None:
    """An argument that is None, one number or several."""
    several = given if isinstance(given, list | tuple) else [given]
    if given is not None and not all(isinstance(x, numbers.Integral) for x in several):
        raise InputError(f"`{name}` must be one whole number or several. Received: {given!r}")
    return None if given is None else tuple(map(int, several))


class Axes:
    """Those of one input. For `[batch, time, width]`, folding and unfolding do nothing."""

    def __init__(self, attention_axes: Sequence[int] | None, inputs: Tensor) -> None:
        self._inputs, rank = inputs, len(inputs.shape)
        middle = range(1, rank - 1)
        self.spanned = [axis + rank if axis < 0 else axis for axis in attention_axes or middle]
        if len(set(self.spanned) & set(middle)) < len(self.spanned):
            raise InputError(
                f"`attention_axes` must be different axes between the batch and the features. "
                f"Received: {attention_axes} for inputs of shape {tuple(inputs.shape)}"
            )
        self.outer = [0, *(axis for axis in middle if axis not in self.spanned)]
        self._is_sequence = rank == 3

    def sizes(self, axes: Sequence[int]) -> Shape:
        """As far as they are known before the graph runs."""
        return tuple(self._inputs.shape[axis] for axis in axes)

    def lengths(self, axes: Sequence[int]) -> list[Any]:
        shape = ops.shape(self._inputs)
        return [shape[axis] for axis in axes]

    def fold(self, tensor: Tensor) -> Tensor:
        """Takes the input, or its padding mask, which lacks the last axis."""
        if tensor is None or self._is_sequence:
            return tensor
        order = [*self.outer, *self.spanned]
        features = tuple(tensor.shape[len(order) :])
        whole = ops.broadcast_to(tensor, (*self.lengths(sorted(order)), *features))
        moved = ops.transpose(whole, [*order, len(order)][: len(tensor.shape)])
        lengths = (math.prod(self.lengths(axes)) for axes in (self.outer, self.spanned))
        return ops.reshape(moved, (*lengths, *features))

    def unfold(self, outputs: Tensor) -> Tensor:
        if self._is_sequence:
            return outputs
        order = [*self.outer, *self.spanned]
        split = ops.reshape(outputs, (*self.lengths(order), *outputs.shape[2:]))
        back = [*map(order.index, range(len(order))), *range(len(order), len(split.shape))]
        return ops.transpose(split, back)


def for_every_row(query: Tensor, value: Tensor) -> Tensor:
    """One row of queries, such as learned ones, serves the whole batch."""
    if query.shape[0] != 1 or value.shape[0] == 1:
        return query
    if isinstance(query, keras.KerasTensor) or isinstance(value, keras.KerasTensor):
        return keras.KerasTensor((value.shape[0], *query.shape[1:]), query.dtype)
    return ops.broadcast_to(query, (ops.shape(value)[0], *ops.shape(query)[1:]))


class Layout:
    """Those of one call of attention, whose shapes it also checks.

    Attributes:
        scores_shape: As in Keras, `[batch, *other axes, heads, *query axes, *key axes]`.
    """

    def __init__(self, layer: Any, query: Tensor, value: Tensor, key: Tensor, causal: bool) -> None:
        self.queries, self.keys = (Axes(layer.attention_axes, x) for x in (query, value))
        self._window, self._padding_shape = layer.sliding_window, tuple(value.shape[:-1])
        self._outer = self.queries.sizes(self.queries.outer)
        self._pairs = self.queries.sizes(self.queries.spanned) + self.keys.sizes(self.keys.spanned)
        self.scores_shape: Shape = (*self._outer, layer.num_heads, *self._pairs)
        if len(self._pairs) > 2 and (causal or layer.sliding_window or layer.rotary_base):
            raise InputError(
                "A causal mask, a window and rotary positions each need one axis of time. Name it "
                f"in `attention_axes`, or flatten the input. Received shape: {tuple(query.shape)}"
            )
        shared = dict(zip(self.keys.outer, self._outer, strict=False))
        wanted = [shared.get(axis, size) for axis, size in enumerate(self._padding_shape)]
        for name, tensor in {"value": value, "key": value if key is None else key}.items():
            masks.check_broadcasts(name, tensor, (*wanted, tensor.shape[-1]))

    def check(self, explicit: Tensor = None, bias: Tensor = None, padding: Tensor = None) -> None:
        # A mask may leave out the heads, and then the axes before them, from the last on.
        shorter = (self._outer[:count] + self._pairs for count in range(len(self._outer) + 1))
        masks.check_broadcasts("attention_mask", explicit, *shorter, self.scores_shape)
        masks.check_broadcasts("attention_bias", bias, self.scores_shape)
        masks.check_broadcasts("mask", padding, self._padding_shape)

    def key_and_value(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        folded = self.keys.fold(value)
        return folded if key is None or key is value else self.keys.fold(key), folded

    def mask(self, explicit: Tensor, paddings: Sequence[Tensor], causal: bool) -> masks.Mask:
        self.check(explicit, padding=paddings[0])
        real = self.keys.fold(masks.all_of(*paddings))
        padding = None if real is None else real[:, None, None]
        return masks.Mask(padding, self._fold(masks.all_of(explicit)), None, causal, self._window)

    def bias(self, bias: Tensor) -> Tensor:
        self.check(bias=bias)
        return self._fold(bias)

    def scores(self, weights: Tensor) -> Tensor:
        """Unfolds `[batch, heads, queries, keys]`."""
        if len(self.scores_shape) == 4:
            return weights
        return ops.reshape(weights, [n for group in self._groups(weights.shape[1]) for n in group])

    def _fold(self, term: Tensor) -> Tensor:
        """A mask or a bias as `[batch, heads, queries, keys]`. What it broadcasts on stays 1."""
        if term is None:
            return None
        while len(term.shape) < len(self.scores_shape):
            term = ops.expand_dims(term, -len(self._pairs) - 1)
        if len(self.scores_shape) == 4:
            return term
        wanted: list[Any] = []
        folded = []
        for group in self._groups(ops.shape(term)[len(self._outer)]):
            own = tuple(term.shape[len(wanted) : len(wanted) + len(group)])
            wanted += own if set(own) == {1} else group
            folded.append(math.prod(wanted[-len(group) :]))
        return ops.reshape(ops.broadcast_to(term, wanted), folded)

    def _groups(self, heads: Any) -> list[list[Any]]:
        """The lengths that fold into each of those four axes."""
        queries, keys = self.queries, self.keys
        outer, own = queries.lengths(queries.outer), queries.lengths(queries.spanned)
        return [outer, [heads], own, keys.lengths(keys.spanned)]
