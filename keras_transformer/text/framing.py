"""The special ids around a sentence, which training, translation and exports must agree on."""

from collections.abc import Sequence

from keras_transformer.text.tokenizer import BaseTokenizer, text_list

__all__: list[str] = []

_SPACE = " \t\n\v\f\r"  # What `tf.strings.strip` removes in an export.


def stripped(texts: Sequence[str]) -> list[str]:
    return [text.strip(_SPACE) for text in text_list(texts)]


def frame_sources(tokenizer: BaseTokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Each source as the encoder takes it; empty for a text with no tokens."""
    rows = tokenizer.encode(stripped(texts))
    return [[*tokenizer.source_start, *row, tokenizer.end_id] if row else [] for row in rows]


def frame_targets(tokenizer: BaseTokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Each target's labels; empty for a text with no tokens."""
    rows = tokenizer.encode(stripped(texts))
    return [[*tokenizer.target_start, *row, tokenizer.end_id] if row else [] for row in rows]


def frame_prefixes(tokenizer: BaseTokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Each text as the opening of a target."""
    return [[*tokenizer.target_start, *row] for row in tokenizer.encode(stripped(texts))]
