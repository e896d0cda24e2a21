"""Sentences in capitals or in Title Case: read as any other, and answered in their own case.

A vocabulary cuts "STATION" into letters, so no small model could learn each word three times over.
"""

from typing import NamedTuple

from keras_transformer.backend.tensors import Tensor
from keras_transformer.requests.strings import MARK, Strings

_REST_OF_A_WORD = r"[\p{L}\p{M}'’-]*"
_WORD_STARTS = rf"(\p{{L}})({_REST_OF_A_WORD})"
_FIRST_LETTER = r"(?s)(\p{L})(.*)"
# Every word of "Is Tom Canadian?" has a capital too. A title shows by a word that no name has.
_NO_NAMES = (
    "A An The This That These Those My Your His Her Its Our Their Me You Him It Us Them We He She "
    "They Is Are Was Were Am Be Been Do Does Did Has Have Had Can Could Should Would Must Not No "
    "And Or But If As So At By For From In Into Of Off On Out Over To Up Down With About After "
    "Before All Some Any More Very Too Here There Now Again Away Back Home What Who How When Why "
    "Es Está Un Una Mi Que Con Por Para En Est Une Et Pour Avec Ist Ein Eine Die Das Und Mit Nicht"
)
_IN_A_TITLE = (
    rf"\p{{L}}\P{{L}}* (?:{_NO_NAMES.replace(' ', '|')}|[A-Z][a-z]{{1,20}}(?:n['’]t|[^e]ed|ing))"
    r"(?:$|[^\p{L}.]|\.$)"
)

CASES = ("capitals", "title_case")


class Case(NamedTuple):
    """For each text, whether it is written so."""

    capitals: Tensor
    title: Tensor

    @classmethod
    def of(cls, texts: Tensor, strings: Strings, left_to_model: tuple[str, ...] = ()) -> "Case":
        """A title has three words or more, one of which is surely no name; or else six."""
        capitals = strings.finds(texts, r"\p{Lu}\p{Lu}") & ~strings.finds(texts, r"[\p{Ll}\p{Lo}]")
        initials = strings.replace(texts, rf"(\p{{L}}){_REST_OF_A_WORD}|\P{{L}}", "\\1")
        title = strings.finds(initials, r"^\p{Lu}{3,}$") & ~capitals
        title &= strings.finds(texts, _IN_A_TITLE) | (strings.sizes(initials) >= 6)
        wanted = (name not in left_to_model for name in CASES)
        return cls(capitals & next(wanted), title & next(wanted))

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
