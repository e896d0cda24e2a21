"""How a tokenizer that we train cleans text, in Python and in an export alike.

SentencePiece's own default is NFKC, under which a model could never write "…", "m²" or the
full-width punctuation of Chinese. This rule keeps every visible character.
"""

import functools
import unicodedata
from collections.abc import Iterator

import sentencepiece

__all__: list[str] = []

_ZERO_WIDTH = "\u200b\ufeff"


@functools.cache
def normalizer() -> sentencepiece.SentencePieceNormalizer:
    """Composes accents, as NFC does, and makes one space of any run of blanks and controls."""
    sentencepiece.set_min_log_level(2)
    return sentencepiece.SentencePieceNormalizer(
        norm_map=list(_rules()),
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )


def _rules() -> Iterator[tuple[str, str]]:
    for character in map(chr, range(1, 0x30000)):
        blank = character.isspace() or unicodedata.category(character) == "Cc"
        composed = unicodedata.normalize("NFC", character)
        if character in _ZERO_WIDTH:
            yield character, ""
        elif blank and character != " ":
            yield character, " "
        elif composed != character:
            yield character, composed
        elif (decomposed := unicodedata.normalize("NFD", character)) != character:
            yield decomposed, character
