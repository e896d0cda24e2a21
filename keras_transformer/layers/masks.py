"""Which keys each query may see: padding, causality, a window and the caller's own mask."""

import functools
import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend.tensors import HIDDEN, Shape, Tensor
from keras_transformer.errors import InputError

_WILD = 1e9  # No feature is this large, but a filler for missing data may be.


class Mask(NamedTuple):
    """The parts are joined late, for the positions at hand. So only what the caller passes is
    ever as large as all queries times all keys.

    Each tensor broadcasts to `[batch, heads, queries, keys]`.
    """

    padding: Tensor = None  # [batch, 1, 1, keys], True for a real key
    explicit: Tensor = None  # True where a query may see a key
    spoiled: Tensor = None  # [batch, 1, 1, keys], NaN for a key that is not finite, and else 0
    causal: bool = False
    window: int | None = None

    @property
    def hides_nothing(self) -> bool:
        return self.padding is None and self.explicit is None and not (self.causal or self.window)

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """For queries and keys at these positions; None if all is visible."""
        parts = [self.padding, self.explicit]
        if self.causal or self.window:
            offsets = (keys[None, :] - queries[:, None])[None, None]
            parts.append(offsets <= 0 if self.causal else None)
            parts.append(ops.abs(offsets) < self.window if self.window else None)
        return all_of(*parts)

    def cut(self, rows: Tensor, columns: Tensor) -> "Mask":
        """The mask between those queries and keys."""
        padding, explicit, spoiled = (along(along(x, rows, 2), columns, 3) for x in self[:3])
        return self._replace(padding=padding, explicit=explicit, spoiled=spoiled)

    def terms(self, queries: Tensor, keys: Tensor, bias: Tensor = None) -> tuple[Tensor, Tensor]:
        """The float32 term to add to the scores, and whether each query sees any key.

        Softmax spreads a query that sees none over the padding, which must not count.
        """
        given = [ops.cast(x, "float32") for x in (bias, self.spoiled) if x is not None]
        term = sum(given[1:], given[0]) if given else None
        if (visible := self.visible(queries, keys)) is None:
            return term, None
        sighted = ops.any(visible, axis=-1, keepdims=True)
        return ops.where(visible, 0.0 if term is None else term, HIDDEN), sighted


def all_of(*masks: Tensor) -> Tensor:
    """Where all of these that are not None allow it."""
    given = [ops.cast(mask, "bool") for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, given) if given else None


def along(term: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Those entries of a term that may be None, or may broadcast on that axis."""
    if term is None or term.shape[axis] == 1:
        return term
    return ops.take(term, ops.minimum(indices, ops.shape(term)[axis] - 1), axis=axis)


def zero_if_blind(per_query: Tensor, sighted: Tensor) -> Tensor:
    return per_query if sighted is None else per_query * ops.cast(sighted, per_query.dtype)


# A weight of 0 does not hide a NaN, since 0 * NaN is NaN. So such positions are zeroed before any
# product, in the gradient's too.


def shield(key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
    """Zeroes padding and what is not finite. The latter still spoils each query that sees it."""
    if mask.hides_nothing:
        return key, value, mask
    level = _level(value) if key is value else _level(key) + _level(value)
    finite = ops.isfinite(level)
    kept = all_of(finite, None if mask.padding is None else mask.padding[:, 0, 0])
    shielded = _zero_unless(kept, value)
    key = shielded if key is value else _zero_unless(kept, key)
    return key, shielded, mask._replace(spoiled=ops.where(finite, 0.0, math.nan)[:, None, None])


def tame_padding(inputs: Tensor, real: Tensor) -> Tensor:
    """Zeroes padding that holds NaN or a huge filler, so that its own outputs are finite too."""
    if real is None:
        return inputs
    return _zero_unless(ops.logical_or(real, ops.abs(_level(inputs)) < _WILD), inputs)


def _level(inputs: Tensor) -> Tensor:
    """One number for each position, which is finite if all of its features are."""
    return ops.mean(ops.cast(ops.stop_gradient(inputs), "float32"), axis=-1)


def _zero_unless(kept: Tensor, inputs: Tensor) -> Tensor:
    return ops.where(ops.expand_dims(kept, -1), inputs, 0)


def check_broadcasts(name: str, tensor: Any, *allowed: Shape) -> None:
    """The tensor, if given, must broadcast to one of the `allowed` shapes that has its rank."""

    def fits(shape: Shape) -> bool:
        return len(tensor.shape) == len(shape) and all(
            given in (1, None) or wanted in (given, None)
            for given, wanted in zip(tensor.shape, shape, strict=True)
        )

    if tensor is not None and not any(map(fits, allowed)):
        raise InputError(
            f"`{name}` must broadcast to {' or '.join(map(str, dict.fromkeys(allowed)))}, and "
            f"have as many axes. Received shape: {tuple(tensor.shape)}"
        )


class _MaskReader(keras.Layer):
    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return mask

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


def mask_of(tensor: Tensor) -> Tensor:
    """The Keras mask on a tensor. Under `jax.jit` it can only be had as a layer's argument."""
    return _MaskReader(name="mask_reader", autocast=False)(tensor)
