"""What calling a user's tokenizer gives: a text's own ids, and the ids and padding around them.

A classifier was trained on just that, where a `Seq2Seq` puts its own special ids around a text.
"""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_transformer.errors import InputError
from keras_transformer.tokenizers.base import BaseTokenizer
from keras_transformer.tokenizers.keras_nlp import KerasNLPTokenizer
from keras_transformer.tokenizers.vectorizer import VectorizerTokenizer


@dataclasses.dataclass(frozen=True)
class Framing:
    tokenizer: BaseTokenizer  # It gives a text's own ids.
    pad_id: int
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    width: int | None = None  # To which every row is cut and padded.
    keeps_closing: bool = False  # Whether a row that is cut still ends with `closing`.
    dtype: str = "int32"

    @classmethod
    def of(cls, given: Any) -> "Framing":
        """For one of our tokenizers, a `TextVectorization`, or keras-nlp's or its preprocessor."""
        if isinstance(given, BaseTokenizer):
            return cls(given, given.pad_id)
        is_keras = isinstance(given, keras.layers.TextVectorization)
        framing = _of_vectorizer(given) if is_keras else _of_keras_nlp(given)
        for text in ("A dog runs.", " ".join(["the dog"] * (framing.width or 1))):
            if (own := framing._row(text)) != (theirs := _called(given, text)):
                raise InputError(
                    f"An export cannot read text as this {type(given).__name__} does: for "
                    f"{text!r:.30} it would give {own!r:.60}, not {theirs!r:.60}."
                )
        return framing

    def room(self, limit: int) -> int:
        """How many of a text's own ids stand in a row of `limit`."""
        return limit - len(self.opening) - len(self.closing) * self.keeps_closing

    def _row(self, text: str) -> list[int]:
        (ids,) = self.tokenizer.encode([text])
        if self.width is None:
            return [*self.opening, *ids, *self.closing]
        row = [*self.opening, *ids[: self.room(self.width)], *self.closing]
        return [*row, *[self.pad_id] * self.width][: self.width]


def _of_vectorizer(layer: keras.layers.TextVectorization) -> Framing:
    own = VectorizerTokenizer.from_layer(layer, writes=False)
    ends = own.source_start, own.source_end
    return Framing(own, own.pad_id, *ends, own.sequence_length, dtype="int64")


def _of_keras_nlp(given: Any) -> Framing:
    """A preprocessor holds a tokenizer, and puts a start and an end token around each text."""
    inner = getattr(given, "tokenizer", given)
    packs = inner is not given
    try:
        own = KerasNLPTokenizer(inner, start_id=0, end_id=0)  # Nothing here uses these two.
    except InputError:  # It may have no pad token either.
        own = KerasNLPTokenizer(inner, pad_id=0, start_id=0, end_id=0)
    opens, closes = (packs or getattr(given, name, False) for name in ("add_bos", "add_eos"))
    width = getattr(given, "sequence_length", None)
    blank = _called(given, "") if width or opens or closes else []
    opening, closing = tuple(blank[:opens]), tuple(blank[opens : opens + closes])
    return Framing(own, blank[-1] if width else own.pad_id, opening, closing, width, packs)


def _called(given: Any, text: str) -> list[int]:
    rows = given([text])
    rows = rows.get("token_ids") if isinstance(rows, dict) else rows
    if rows is None or isinstance(rows, tuple):
        raise InputError(f"A {type(given).__name__} does not give one row of ids for a text.")
    row = rows[0] if isinstance(rows[0], list) else ops.convert_to_numpy(rows[0])
    return [int(token) for token in row]
