"""Takes a sentence's spans and terms out before the model reads it, and puts them into its answer.

`spans.py` shows what the model sees. Nothing that was taken out is ever lost: if the model
does not place it, it goes to the end of the sentence, and the row's status says so.
"""

import numpy as np

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.requests.strings import MARK, Cut, Strings, running_total, sums_by
from keras_transformer.translation import glossary, spans
from keras_transformer.translation.case import Case, capitalized
from keras_transformer.translation.options import TextOptions

_DIGITS = tuple(str(number + 1) for number in range(spans.NUMBERS))
_PIECES_PER_TOKEN = 8  # A sentence with more is far over the limit on its tokens.
_LETTER = r"\p{L}"
_LETTERS = "(?:[.'-]?[\\p{L}\\p{M}\ufffd])*"
_PLACEHOLDER = (  # As a model may write one. Without its "|", a term ends with its capitals.
    rf"[1-9](?:[_\]]|\[ ?|= ?[^|=]*\||= ?{_LETTERS}(?: \p{{Lu}}{_LETTERS})*)"
)
# The model has learned to repeat a few plain words. After "S.A." it would forget the "|".
_AS_A_HINT = [("[0-9]", "0"), (r"[^\p{L}\p{M}0 -]", ""), (r"^ *([^ ]+(?: +[^ ]+){0,3})?.*", "\\1")]
_RUN_ON = r"[1-9]_[0-9]+(?:[^0-9_\[\]=]|$)"  # Digits that would become part of a number.


class Placeholders:
    """A batch of sentences, as pieces: words that the model reads, and values that it does not.

    Attributes:
        words: Each sentence without its spans.
        worded: Whether anything is left for the model to translate.
        foreign: Whether it has letters, all of them in a script that the model does not know.
        shortened: Whether it had too many pieces, and lost its end.
    """

    def __init__(
        self, sentences: Tensor, options: TextOptions, most_tokens: int, strings: Strings
    ) -> None:
        self._strings, self._options, self._xp = strings, options, library_of(sentences)
        self._spans = options.spans
        cut, is_span = self._pieces(sentences, min(_PIECES_PER_TOKEN * most_tokens + 8, 2**30))
        self._cut, self.shortened = cut, cut.shortened

        # From here on there is one entry for each piece.
        written, found = spans.untied(cut.pieces, strings), strings.only(cut.pieces, is_span)
        self._held, self._is_term = is_span & self._spans.protects(found, strings), None
        self.words = cut.joined(strings.only(written, ~self._held))
        self._values = strings.where(self._held, self._spans.values(found, strings), written)
        self._hints = self._spans.hints(found, strings)
        if options.glossary:
            self._hold_terms(written)
        self._opens, self._closes = self._edges()
        self._counts = cut.totals(self._held)
        self.worded = cut.in_any(~self._held & strings.finds(self._values, _LETTER))
        self.foreign = ~self.worded & strings.finds(sentences, self._spans.foreign_letter)

    def _pieces(self, sentences: Tensor, most: int) -> tuple[Cut, Tensor]:
        """Spans and what lies between them. For a glossary, that is cut into words."""
        strings = self._strings
        sentences = self._spans.tied(sentences, strings)
        if not (terms := self._options.glossary):
            cut = strings.around(sentences, self._spans.pattern, most)
            return cut, cut.places % 2 == 1
        sentences = glossary.with_units_untied(sentences, terms, self._spans, strings)
        atoms = glossary.atom_pattern(self._spans)
        cut = strings.cut(strings.replace(sentences, atoms, f"{MARK}\\1{MARK}\\2"), most)
        kept = self._xp.nonzero((strings.sizes(cut.pieces) > 0) | (cut.places == 0))[0]
        pieces, owners, places = (
            self._xp.take(x, kept, axis=0) for x in (cut.pieces, cut.owners, cut.places)
        )
        return cut._replace(pieces=pieces, owners=owners), places % 2 == 1

    def _hold_terms(self, written: Tensor) -> None:
        strings, options = self._strings, self._options
        atoms = strings.where(self._cut.places == 0, MARK.encode(), written)
        term, within = glossary.find(options.glossary, self._spans, atoms, strings)
        targets = strings.take(["", *(target for _, target in options.glossary)], term + 1)
        self._is_term = term >= 0
        self._values = strings.only(strings.where(self._is_term, targets, self._values), ~within)
        self._held = (self._held | self._is_term) & ~within
        hints = strings.replace_each(targets, _AS_A_HINT)
        self._hints = strings.where(self._is_term, hints, self._hints)

    def _edges(self) -> tuple[Tensor, Tensor]:
        """Which values open a phrase, and which close one: tags, and signs as in `*this*`."""
        strings, values, held = self._strings, self._values, self._held
        is_sign = held & ~strings.finds(values, r"[\p{L}\p{N}]")
        before_a_word = strings.finds(
            strings.shifted(strings.only(values, self._cut.places > 0)), f"^{spans.LETTER}"
        )
        ends_a_word = strings.finds(values, f"{spans.LETTER}[.,!?]?$")
        after_a_word = self._xp.pad(ends_a_word, [[1, 0]])[:-1] & ~before_a_word
        opens, closes = (strings.finds(values, f"^(?:{tag})$") for tag in spans.TAGS.values())
        return (held & opens) | (is_sign & before_a_word), (held & closes) | (
            is_sign & after_a_word
        )

    def sources(self) -> Tensor:
        """What the model reads."""
        strings = self._strings
        hinted = spans.HINTED.encode() + self._hints + spans.HINT_END.encode()
        kinds = strings.where(strings.sizes(self._hints) > 0, hinted, self._kinds())
        numbers = strings.take(_DIGITS, self._cut.before(self._held) % spans.NUMBERS)
        return self._cut.joined(strings.where(self._held, numbers + kinds, self._values))

    def _kinds(self) -> Tensor:
        """For each piece, what follows its number in an output."""
        opens, closes = (self._xp.array(x, "int32") for x in (self._opens, self._closes))
        return self._strings.take([spans.PLAIN, spans.OPENING, spans.CLOSING], opens + 2 * closes)

    def prefixes(self, prefixes: Tensor) -> Tensor:
        """With placeholders for those spans that are among their sentence's first."""
        xp, strings = self._xp, self._strings
        cut = strings.around(self._spans.tied(prefixes, strings), self._spans.pattern)
        cut = cut._replace(pieces=spans.untied(cut.pieces, strings))
        places = xp.zeros_like(cut.owners)[:, None] + np.arange(spans.NUMBERS, dtype="int32")
        at, exists = self._held_piece(cut.owners[:, None], places)
        same = exists & (xp.take(self._values, at, axis=0) == cut.pieces[:, None])
        same = xp.array(same & (cut.places % 2 == 1)[:, None], "int32")
        first = same * xp.array(xp.cumsum(same, axis=1) == 1, "int32")
        number, piece = (xp.array(xp.sum(first * x, axis=1), "int32") for x in (places, at))
        hidden = strings.take(_DIGITS, number) + xp.take(self._kinds(), piece, axis=0)
        return cut.joined(strings.where(xp.any(same > 0, axis=1), hidden, cut.pieces))

    def _held_piece(self, sentence: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        """Which piece is the sentence's n-th value, and whether it has that many."""
        xp = self._xp
        exists = (place >= 0) & (place < xp.take(self._counts, sentence, axis=0))
        number = xp.take(running_total(self._counts), sentence, axis=0) + place
        pieces = xp.pad(xp.array(xp.nonzero(self._held)[0], "int32"), [[1, 0]])
        return xp.take(pieces, xp.where(exists, number + 1, 0), axis=0), exists

    def restored(self, outputs: Tensor, case: Case) -> tuple[Tensor, Tensor]:
        """From `[sentences, n]`, the same with the values in it; and whose best one went wrong."""
        xp, strings, n_best = self._xp, self._strings, outputs.shape[1]
        values = self._cased_values(case)
        flat = strings.replace(xp.reshape(outputs, [-1]), r"\x00", "")
        # A model that reads no digits has no reason to write any before a placeholder's.
        stray_digits = "" if self._spans.unprotected else "[0-9]{0,8}"
        cut = strings.around(flat, stray_digits + _PLACEHOLDER)
        is_placeholder, sentence = cut.places % 2 == 1, cut.owners // n_best

        # A number's second occurrence is the tenth value, or else one too many.
        digit = strings.replace(cut.pieces, "(?s)^[0-9]*([1-9]).*", "\\1")
        digit = xp.where(is_placeholder, strings.look_up(digit, _DIGITS), -1)
        each = xp.array(digit[:, None] == np.arange(spans.NUMBERS, dtype="int32"), "int32")
        earlier = xp.array(xp.sum(cut.before(each) * each, axis=1), "int32")
        at, placed = self._held_piece(sentence, digit + spans.NUMBERS * earlier)
        pieces = strings.where(
            placed, xp.take(values, at, axis=0), strings.only(cut.pieces, digit < 0)
        )
        opens, closes = (placed & xp.take(x, at, axis=0) for x in (self._opens, self._closes))
        if self._is_term is not None:
            is_term = placed & xp.take(self._is_term, at, axis=0)
            pieces = self._with_a_capital(cut, pieces, is_term, opens | closes, sentence)
            has_terms = xp.take(self._cut.in_any(self._is_term), sentence, axis=0)
            pieces = strings.where(has_terms & ~placed, strings.replace(pieces, r"\|", ""), pieces)
        # The stop of "S.A." or "5 p.m." also ends its sentence.
        stops_twice = placed & strings.finds(pieces, r"\p{L}\.$")
        stops_twice &= strings.finds(strings.shifted(pieces), r"^\.$")
        pieces = strings.where(stops_twice, strings.replace(pieces, r"\.$", ""), pieces)

        uses = sums_by(placed, at * n_best + cut.owners % n_best, xp.shape(values)[0] * n_best)
        lost = self._held[:, None] & (xp.reshape(uses, [-1, n_best]) == 0)
        ends = self._cut.joined(strings.only(b" " + values[:, None], lost))
        texts = xp.reshape(cut.joined(pieces), [-1, n_best])

        unclosed = strings.finds(cut.pieces, r"=[^|]*$")
        odd = cut.in_any(is_placeholder & (~placed | unclosed)) | strings.finds(flat, _RUN_ON)
        odd, crossed = (
            xp.reshape(x, [-1, n_best])[:, 0] for x in (odd, _crossed(cut, opens, closes))
        )
        crossed &= ~_crossed(self._cut, self._opens, self._closes)
        return texts + ends, self._cut.in_any(lost[:, 0]) | odd | crossed

    def as_they_are(self, case: Case) -> Tensor:
        """The answers to sentences that have no words."""
        cut, values = self._cut, self._cased_values(case)
        if self._is_term is not None:
            tags = self._opens | self._closes
            values = self._with_a_capital(cut, values, self._is_term, tags, cut.owners)
        return cut.joined(values)

    def _cased_values(self, case: Case) -> Tensor:
        """A term follows its sentence's case, and a span does not."""
        if self._is_term is None:
            return self._values
        case = Case(*(self._cut.for_each(flags) & self._is_term for flags in case))
        return case.applied(self._values, self._strings)

    def _with_a_capital(
        self, cut: Cut, pieces: Tensor, is_term: Tensor, is_tag: Tensor, sentence: Tensor
    ) -> Tensor:
        """A term in lower case that opens the answer to a sentence that opens with a capital."""
        xp, strings = self._xp, self._strings
        wanted = xp.take(strings.finds(self.words, r"^\P{L}*\p{Lu}"), sentence, axis=0)
        is_first = cut.before(~is_tag & strings.finds(pieces, r"[\p{L}\p{N}]")) == 0
        raised = wanted & is_first & is_term & ~strings.finds(pieces, r"^[^ ]*\p{Lu}")
        return strings.where(raised, capitalized(pieces, strings), pieces)


def _crossed(cut: Cut, opens: Tensor, closes: Tensor) -> Tensor:
    """Whether a tag closes before as many have opened."""
    return cut.in_any(closes & (cut.before(closes) >= cut.before(opens)))
