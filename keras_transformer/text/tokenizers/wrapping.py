"""Turns whatever a user gives as `tokenizer=` into a `BaseTokenizer`."""

from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.text.tokenizers.base import BaseTokenizer
from keras_transformer.text.tokenizers.keras_nlp import KerasNLPTokenizer


def as_tokenizer(tokenizer: Any) -> BaseTokenizer:
    """One of our tokenizers as it is, or another library's wrapped."""
    return tokenizer if isinstance(tokenizer, BaseTokenizer) else KerasNLPTokenizer(tokenizer)


def as_tokenizers(
    tokenizer: Any,
    source_tokenizer: Any = None,
    *,
    start_token: str | None = None,
    end_token: str | None = None,
) -> tuple[Any, Any]:
    """The target's and the source's `BaseTokenizer`; None for one that is not needed."""
    if start_token is not None or end_token is not None:
        raise InputError("`start_token` and `end_token` go with a `TextVectorization` layer.")
    target, source = (x if x is None else as_tokenizer(x) for x in (tokenizer, source_tokenizer))
    return target, source
