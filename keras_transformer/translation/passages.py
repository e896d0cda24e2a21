"""Rows of running text: cut into a row for each sentence, and put together again afterwards."""

from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.search.task import IMPOSSIBLE, is_possible
from keras_transformer.requests.limits import MERGED_ROWS
from keras_transformer.requests.reading import Text, TextReader
from keras_transformer.requests.request import SEED_STRIDE, Answer, Request
from keras_transformer.requests.strings import MARK
from keras_transformer.status import Status
from keras_transformer.translation.glossary import rejoined
from keras_transformer.translation.options import TextOptions
from keras_transformer.translation.sentences import margins, marked, tidied, unmarked, unwrapped

_MOST_SENTENCES = 32_768  # In a row. A server takes fewer.
# It opens a text, and holds for each of its sentences. It need not be one that the model lists.
_LANGUAGE_TAG = r">>[\w-]+<< ?"
_SETTINGS = ("max_length", "length_penalty", "n_best", "from_", "to")
_REFUSALS = (Status.BAD_INPUT, Status.OVER_LIMIT, Status.NO_ANSWER)
# Of two, the later one stands.
_NOTES = (Status.SPAN_MISPLACED, Status.UNKNOWN_TEXT, Status.OVER_BUDGET, Status.SOURCE_CUT)


class Passages:
    """Reads a request's texts into the reader's ledger, and finds their sentences if asked to.

    Every row has one sentence at least, which may be blank.
    """

    def __init__(self, text: Text, reader: TextReader, options: TextOptions) -> None:
        self._reader, self._ledger, self._strings = reader, reader.ledger, reader.strings
        ledger, strings, splits = self._ledger, self._strings, options.split_sentences
        most = min(reader.limits.request_rows // MERGED_ROWS, _MOST_SENTENCES)
        clean, too_long = reader.cleaned(text, strips=not splits)
        clean = tidied(clean, strings)
        pieces = clean
        if splits:
            pieces = rejoined(marked(unwrapped(clean, strings), strings), options.glossary, strings)
        self._cut = cut = strings.cut(pieces, most)
        ledger.note(too_long | cut.shortened, Status.SOURCE_CUT)
        ledger.skip(strings.sizes(strings.strip(clean)) == 0)

        blank = strings.slice(cut.pieces, 0 * cut.owners, 0 * cut.owners)
        parts = margins(cut.pieces, strings) if splits else (blank, cut.pieces, blank)
        self._before, sentences, self._after = parts
        tags = cut.for_each(strings.replace(clean, rf"(?s)^\s*({_LANGUAGE_TAG})?.*", "\\1"))
        lacks_it = (strings.sizes(sentences) > 0) & ~strings.finds(sentences, f"^{_LANGUAGE_TAG}")
        self._sentences = strings.only(tags, lacks_it) + sentences

    def request(self, rows: Request) -> Request:
        """A row for each sentence, with its own row's settings."""
        ledger, cut, strings = self._ledger, self._cut, self._strings
        settings = {x: getattr(rows, x) for x in _SETTINGS}
        counts = cut.totals(ledger.xp.ones_like(cut.owners))
        return Request(
            Text(self._sentences),
            None if rows.target is None else self._for_the_first(rows.target),
            cut.for_each(rows.seed) + cut.places * SEED_STRIDE,
            **{name: cut.for_each(x) for name, x in settings.items() if x is not None},
            # A row's sentences share that row's floor of work.
            crowd=cut.for_each(counts) * ledger.xp.maximum(ledger.count, MERGED_ROWS),
            sent=strings.sizes(strings.replace(self._sentences, "\ufffd", "?")),
        )

    def _for_the_first(self, prefix: Text) -> Text:
        """A row's prefix goes to its first sentence, and the others get a blank one."""
        clean, too_long = self._reader.cleaned(prefix, strips=True)
        self._ledger.refuse(too_long, Status.BAD_INPUT)
        cut, worded = self._cut, self._strings.sizes(self._sentences) > 0
        return Text(self._strings.only(cut.for_each(clean), worded & (cut.before(worded) == 0)))

    def joined(self, answer: Answer) -> Answer:
        """From the sentences' answer to that of the rows.

        A row's n-th best holds each sentence's n-th best, and its score is the sum of theirs. It is
        as doubtful as the worst of them.
        """
        ledger, strings, xp, cut = self._ledger, self._strings, self._ledger.xp, self._cut
        texts, scores, truncated, status, doubt = answer
        self._hand_up(status)
        before = strings.take(["", MARK], xp.minimum(cut.places, 1)) + self._before
        texts = cut.joined(before[:, None] + texts + self._after[:, None])
        texts = xp.reshape(unmarked(xp.reshape(texts, [-1]), strings), [-1, scores.shape[1]])
        # A list that the search could not fill for one sentence ends in blanks for its row.
        filled = ~cut.in_any(~is_possible(scores))
        texts = strings.only(texts, filled)
        scores = xp.where(filled, cut.totals(scores), IMPOSSIBLE)
        texts, scores, truncated = ledger.chosen((texts, scores, cut.in_any(truncated)))
        return Answer(
            ledger.spread(texts, b""),
            ledger.spread(scores),
            ledger.spread(truncated, False),
            ledger.final_status(xp.zeros_like(truncated[:, 0])),
            None if doubt is None else ledger.spread(ledger.chosen(cut.highest(doubt))),
        )

    def _hand_up(self, status: Tensor) -> None:
        """What befell any sentence befell its row, which is never answered in part unannounced."""
        unread = (status == int(Status.EMPTY)) & (self._strings.sizes(self._sentences) > 0)
        status = self._ledger.xp.where(unread, int(Status.UNKNOWN_TEXT), status)
        for note in _NOTES:
            self._ledger.note(self._cut.in_any(status == int(note)), note)
        for refusal in _REFUSALS:
            self._ledger.refuse(self._cut.in_any(status == int(refusal)), refusal)
