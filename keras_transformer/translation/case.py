"""Sentences in capitals or in Title Case: read as any other, and answered in their own case.

A vocabulary cuts "STATION" into letters, so no small model could learn each word three times over.
"""

from typing import NamedTuple

from keras_transformer.backend.tensors import Tensor
from keras_transformer.requests.strings import MARK, Strings

_REST_OF_A_WORD = r"[\p{L}\p{M}'’-]*"
_WORD_STARTS = rf"(\p{{L}})({_REST_OF_A_WORD})"
_FIRST_LETTER = r"(?s)(\p{L})(.*)"


class Case(NamedTuple):
    """For each text, whether it is written so."""

    capitals: Tensor
    title: Tensor

    @classmethod
    def of(cls, texts: Tensor, strings: Strings) -> "Case":
        """Two words with capitals may be a verb and a name, so a title needs three."""
        capitals = strings.finds(texts, r"\p{Lu}\p{Lu}") & ~strings.finds(texts, r"[\p{Ll}\p{Lo}]")
        initials = strings.replace(texts, rf"(\p{{L}}){_REST_OF_A_WORD}|\P{{L}}", "\\1")
        return cls(capitals, strings.finds(initials, r"^\p{Lu}{3,}$") & ~capitals)

    def folded(self, texts: Tensor, strings: Strings) -> Tensor:
        """Those texts in lower case, but for their first letter."""
        plain = capitalized(strings.lower(texts), strings)
        return strings.where(self.capitals | self.title, plain, texts)

    def applied(self, texts: Tensor, strings: Strings) -> Tensor:
        texts = strings.where(self.title, _raised(texts, _WORD_STARTS, strings), texts)
        return strings.where(self.capitals, strings.upper(texts), texts)


def capitalized(texts: Tensor, strings: Strings) -> Tensor:
    return _raised(texts, _FIRST_LETTER, strings)


def _raised(texts: Tensor, pattern: str, strings: Strings) -> Tensor:
    """With the pattern's first group in capitals. Its second group is the rest of the match."""
    cut = strings.cut(strings.replace(texts, pattern, f"{MARK}\\1{MARK}\\2"))
    pieces = strings.where(cut.places % 2 == 1, strings.upper(cut.pieces), cut.pieces)
    return cut.joined(pieces)
