"""Finds out by trial whether a model reads its padding. `fit`, search and exports all ask here.

Its layers do not tell: a raw op drops a mask in silence, and a layer may take one and ignore it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend.tensors import nested_layers

_LEAST_EFFECT = 1e-4
_HUGE = 1e6  # Logits may hold such values to ban tokens. They must not set the scale.


def random_ids(rng: np.random.Generator, shape: Any, vocab_size: int, pad_id: int) -> np.ndarray:
    """With no padding among them."""
    return rng.choice(np.delete(np.arange(vocab_size, dtype="int32"), pad_id), shape)


def is_half(model: keras.Model) -> bool:
    return any("16" in layer.compute_dtype for layer in nested_layers(model))


def rounding_of(model: keras.Model) -> float:
    """The share of their size by which a model's outputs may differ on another device or shape."""
    return 0.1 if is_half(model) else 1e-3  # A GPU's float32 products have ten bits.


def padding_effect(
    run: Callable[[int], Any], amounts: Iterable[int], rounding: float = 1e-6
) -> float:
    """How far padding moves a model's outputs, as a share of how far they differ between rows.

    It is 0 for a model that ignores its padding. What a model gives at the padded positions
    themselves does not count.

    Args:
        run: Gives the outputs for the same few random rows, with that much padding after each.
        amounts: Of padding, to hold against none.
        rounding: The share of an output's size by which another shape may change it anyway.
    """

    def outputs(amount: int) -> list[np.ndarray]:
        parts = (part for part in tree.flatten(run(amount)) if part is not None)
        return [ops.convert_to_numpy(ops.cast(part, "float32")) for part in parts]

    plain, effect = outputs(0), 0.0
    for amount in amounts:
        for alone, padded in zip(plain, outputs(amount), strict=True):
            real = padded[tuple(map(slice, alone.shape))]
            effect = max(effect, _change(alone, real, rounding))
    return effect if effect > _LEAST_EFFECT else 0.0


def _change(alone: np.ndarray, padded: np.ndarray, rounding: float) -> float:
    alone, padded = (np.where(np.abs(x) < _HUGE, x, 0) for x in np.atleast_1d(alone, padded))
    beyond_rounding = np.abs(alone - padded).max(initial=0) - 1e-6
    beyond_rounding -= rounding * np.abs(alone).max(initial=0)
    change = float(beyond_rounding / np.ptp(alone, axis=0).max(initial=1e-12))
    if alone.size and min(alone.min(), padded.min()) > 0 and alone.max() <= 1:
        # A sure model's probabilities hardly move, but their logarithms do.
        return max(change, _change(np.log(alone), np.log(padded), rounding))
    return change
