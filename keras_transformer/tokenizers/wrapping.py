"""Turns whatever a user gives as `tokenizer=` into a `BaseTokenizer`."""

from typing import Any

import keras

from keras_transformer.errors import InputError
from keras_transformer.tokenizers.base import BaseTokenizer
from keras_transformer.tokenizers.keras_nlp import KerasNLPTokenizer
from keras_transformer.tokenizers.vectorizer import VectorizerTokenizer


def as_tokenizer(tokenizer: Any) -> BaseTokenizer:
    """One of our tokenizers as it is, or another library's wrapped for reading text."""
    if isinstance(tokenizer, keras.layers.TextVectorization):
        return VectorizerTokenizer.from_layer(tokenizer, writes=False)
    return tokenizer if isinstance(tokenizer, BaseTokenizer) else KerasNLPTokenizer(tokenizer)


def as_tokenizers(
    tokenizer: Any,
    source_tokenizer: Any = None,
    *,
    start_token: str | None = None,
    end_token: str | None = None,
) -> tuple[Any, Any]:
    """The target's and the source's `BaseTokenizer`; None for one that is not needed.

    One `TextVectorization` for both sides gives two, since start and end words that stand in a
    source are read as they are, while those in a target are not written twice.
    """
    if isinstance(tokenizer, keras.layers.TextVectorization):
        source_tokenizer = tokenizer if source_tokenizer is None else source_tokenizer
        tokenizer = VectorizerTokenizer.from_layer(tokenizer, start_token, end_token)
    elif start_token is not None or end_token is not None:
        raise InputError(
            "`start_token` and `end_token` go with a `TextVectorization` layer as `tokenizer`. "
            "Any other tokenizer has its own `start_id` and `end_id`."
        )
    target, source = (x if x is None else as_tokenizer(x) for x in (tokenizer, source_tokenizer))
    return target, source
