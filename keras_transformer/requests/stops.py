"""Stop strings: found in an output while it is still ids, and cut off once it is text.

An automaton reads the output's bytes, and its state is the longest start of a stop string that
they end with. What each whole token does to each state is worked out beforehand. So a step costs
two look-ups, whether a string lies inside one token or spans several.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.decoding.search.task import StopFinder
from keras_transformer.requests.strings import Strings, literal
from keras_transformer.tokenizers.spelling import Spellings, plain_token

_BLANK, _FOUND, _NOTHING = 0, StopFinder.FOUND, 2  # No text yet; a whole stop; no part of one.


def stop_finder(stops: Sequence[str], spellings: Spellings) -> StopFinder:
    by_byte = _by_byte([stop.encode() for stop in stops])
    table = _by_token(by_byte, np.arange(len(by_byte)), spellings.later)
    first = _by_token(by_byte, np.array([_NOTHING]), [x or b"" for x in spellings.first])
    table[_BLANK] = np.where([x is None for x in spellings.first], _BLANK, first[0])
    table, kinds = np.unique(table, axis=1, return_inverse=True)
    return StopFinder(table.astype("int32"), kinds.ravel().astype("int32"))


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


def written(tokens: Tensor, tokenizer: Any, strings: Strings, stops: Sequence[str]) -> Tensor:
    """From padded `[batch, n, time]` to `[batch, n]` texts, each up to its first stop."""
    texts = strings.decode(tokenizer, tokens)
    if not stops:
        return texts
    xp, any_stop = library_of(texts), "|".join(map(literal, stops))
    cut = strings.replace(xp.reshape(texts, [-1]), f"(?s)(?:{any_stop}).*", "")
    return xp.reshape(cut, [-1, tokens.shape[1]])


def with_stops_kept(tokens: Tensor, truncated: Tensor, tokenizer: Any) -> Tensor:
    """Adds a token to each output that ended at a stop string, to be cut off with that string.

    Some tokenizers strip a text, which would take the line break from a final ".\\n".
    """
    xp = library_of(tokens)
    ended = xp.any(tokens == tokenizer.end_id, axis=2) | xp.all(tokens == tokenizer.pad_id, axis=2)
    with loops.eager_scope():
        plain = plain_token(tokenizer)
    added = xp.array(xp.where(ended | truncated, tokenizer.pad_id, plain), "int32")
    return xp.concatenate([tokens, added[:, :, None]], axis=2)
