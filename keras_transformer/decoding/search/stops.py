"""Finds stop strings in an output while it is still ids.

An automaton reads the output's bytes, and its state is the longest start of a stop string that
they end with. What each whole token does to each state is worked out beforehand. So a step costs
two look-ups, whether a string lies inside one token or spans several.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import INDEX, Tensor
from keras_transformer.tokenizers.spelling import Spellings

_BLANK, _FOUND, _NOTHING = range(3)  # No text yet; a whole stop string; no part of one.


class StopFinder:
    """The state of an empty output is 0."""

    def __init__(self, stops: Sequence[str], spellings: Spellings) -> None:
        by_byte = _by_byte([stop.encode() for stop in stops])
        table = _by_token(by_byte, np.arange(len(by_byte)), spellings.later)
        first = _by_token(by_byte, np.array([_NOTHING]), [x or b"" for x in spellings.first])
        table[_BLANK] = np.where([x is None for x in spellings.first], _BLANK, first[0])
        # Most tokens act alike, and share a column.
        table, kinds = np.unique(table, axis=1, return_inverse=True)
        self._count = table.shape[1]
        self._table = ops.convert_to_tensor(table.ravel().astype(INDEX))
        self._kinds = ops.convert_to_tensor(kinds.ravel().astype(INDEX))

    def after(self, states: Tensor, tokens: Tensor) -> Tensor:
        return kernels.take(self._table, states * self._count + kernels.take(self._kinds, tokens))

    def found(self, states: Tensor) -> Tensor:
        return ops.equal(states, _FOUND)


def _by_byte(stops: list[bytes]) -> np.ndarray:
    """`[states, 256]`: the state that follows."""
    starts = sorted({stop[:size] for stop in stops for size in range(len(stop))})
    states = {start: state for state, start in enumerate(starts, _NOTHING)}
    table = np.full((_NOTHING + len(starts), 256), _NOTHING, "int16")
    table[_FOUND] = _FOUND
    for start, state in states.items():
        for byte in set(b"".join(stops)):
            text = start + bytes([byte])
            longest = next(text[at:] for at in range(len(text) + 1) if text[at:] in states)
            table[state, byte] = _FOUND if text.endswith(tuple(stops)) else states[longest]
    return table


def _by_token(by_byte: np.ndarray, states: np.ndarray, tokens: Sequence[bytes]) -> np.ndarray:
    """`[states, tokens]`: the state that follows."""
    table = np.repeat(states.astype("int16")[:, None], len(tokens), axis=1)
    unread, at = list(range(len(tokens))), 0
    while unread := [token for token in unread if len(tokens[token]) > at]:
        table[:, unread] = by_byte[table[:, unread], [tokens[token][at] for token in unread]]
        at += 1
    return table
