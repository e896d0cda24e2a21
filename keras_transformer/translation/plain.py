"""Sentences as people write them are made plain for the model, and its answers made like them."""

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.requests.strings import Strings
from keras_transformer.status import Status
from keras_transformer.translation.case import Case
from keras_transformer.translation.options import TextOptions
from keras_transformer.translation.placeholders import Placeholders


class Plain:
    """Does what `protect_spans`, `glossary` and `match_case` ask for, if they do.

    Attributes:
        sources, prefixes: What the model reads, and what its outputs must begin with, or None.
    """

    def __init__(
        self,
        sentences: Tensor,
        prefixes: Tensor,
        options: TextOptions,
        most_tokens: int,
        strings: Strings,
    ) -> None:
        self._strings, self._matches_case = strings, options.match_case
        self.sources, self.prefixes, words = sentences, prefixes, sentences
        self._held = None
        if options.protect_spans:
            self._held = held = Placeholders(sentences, options, most_tokens, strings)
            self._asked = held.worded
            if prefixes is not None:
                self.prefixes = held.prefixes(prefixes)
                self._asked = held.worded | (strings.sizes(prefixes) > 0)
            self.sources, words = strings.only(held.sources(), self._asked), held.words
        never = strings.sizes(sentences) < 0
        self._case = Case(never, never)
        if options.match_case:
            self._case = self._folded(Case.of(words, strings, options.left_to_model))

    def _folded(self, case: Case) -> Case:
        """Gives the case for the answers. One that must begin in another case keeps the model's."""
        self.sources = case.folded(self.sources, self._strings)
        if self.prefixes is not None:
            fits = case.applied(self.prefixes, self._strings) == self.prefixes
            case = Case(*(flags & fits for flags in case))
            self.prefixes = case.folded(self.prefixes, self._strings)
        return case

    def restored(self, outputs: Tensor, status: Tensor) -> tuple[Tensor, Tensor]:
        """The answer's `[sentences, n]` texts and its statuses."""
        xp, strings, n_best = library_of(outputs), self._strings, outputs.shape[1]
        if self._matches_case:
            case = Case(*(xp.repeat(flags, n_best) for flags in self._case))
            outputs = xp.reshape(case.applied(xp.reshape(outputs, [-1]), strings), [-1, n_best])
        if (held := self._held) is None:
            return outputs, status
        outputs, went_wrong = held.restored(outputs, self._case)
        outputs = strings.where(
            self._asked[:, None], outputs, held.as_they_are(self._case)[:, None]
        )
        unasked = ~self._asked & (status == int(Status.EMPTY))
        for applies, note in (
            (went_wrong & (status == int(Status.OK)), Status.SPAN_MISPLACED),
            (unasked, Status.OK),
            (unasked & held.foreign, Status.UNKNOWN_TEXT),
        ):
            status = xp.where(applies, int(note), status)
        cut = held.shortened & (status != int(Status.OVER_LIMIT))
        return outputs, xp.where(cut, int(Status.SOURCE_CUT), status)
