"""The last step of a request: from ids to text, which ends before its first stop string."""

from collections.abc import Sequence
from typing import Any

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.requests.strings import Strings, literal
from keras_transformer.tokenizers.spelling import plain_token


def written(tokens: Tensor, tokenizer: Any, strings: Strings, stops: Sequence[str]) -> Tensor:
    """From padded `[batch, n, time]` to `[batch, n]`."""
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
