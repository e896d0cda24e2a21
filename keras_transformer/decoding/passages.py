"""Rows of running text: cut into a row for each sentence, and put together again afterwards."""

from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.limits import MERGED_ROWS
from keras_transformer.decoding.reading import Text, TextReader
from keras_transformer.decoding.search.task import IMPOSSIBLE, is_possible
from keras_transformer.status import Status
from keras_transformer.text.sentences import MARK, margins, marked, unmarked

_MOST_SENTENCES = 32_768  # In a row. A server takes fewer.
_SEED_STRIDE = 0x632BE5AB  # Odd and large, so that no sentence has the seed of a row nearby.
_REFUSALS = (Status.BAD_INPUT, Status.OVER_LIMIT, Status.NO_ANSWER)
_NOTES = (Status.UNKNOWN_TEXT, Status.OVER_BUDGET, Status.SOURCE_CUT)  # The later one stands.


class Passages:
    """Reads a request's texts into the reader's ledger, and finds their sentences.

    Attributes:
        sentences: Those of all rows, in order. Every row has one at least, which may be blank.
        crowd: For each sentence, its `Ledger.crowd`. A row's sentences share that row's floor.
    """

    def __init__(self, text: Text, reader: TextReader) -> None:
        self._ledger, self._strings = ledger, strings = reader.ledger, reader.strings
        xp, most = ledger.xp, min(reader.limits.request_rows // MERGED_ROWS, _MOST_SENTENCES)
        clean, cut = reader.cleaned(text, strips=False)
        pieces, self._rows = strings.split(marked(clean, strings), MARK, most)
        kept = strings.replace(pieces, r"(?s)\x00.*", "")  # The last piece holds any surplus.
        ledger.note(cut | self._in_any(kept != pieces), Status.SOURCE_CUT)
        ledger.skip(strings.sizes(strings.strip(clean)) == 0)

        self._before, sentences, self._after = margins(kept, strings)
        self.sentences = Text(sentences)
        counts = self._totals(xp.ones_like(self._rows))
        firsts = xp.array(xp.cumsum(counts, axis=0) - counts, "int32")
        self._place = xp.arange(xp.shape(self._rows)[0], dtype="int32") - self.for_each(firsts)
        self.crowd = self.for_each(counts) * xp.maximum(ledger.count, MERGED_ROWS)

    def for_each(self, of_rows: Tensor) -> Tensor:
        """A row's setting holds for each of its sentences."""
        return None if of_rows is None else self._ledger.xp.take(of_rows, self._rows, axis=0)

    def seeds(self, of_rows: Tensor) -> Tensor:
        return self.for_each(of_rows) + self._place * _SEED_STRIDE

    def for_the_first(self, prefix: Text) -> Text:
        """A row's prefix goes to its first sentence, and the others get a blank one."""
        xp, zeros = self._ledger.xp, 0 * self._ledger.size
        both = xp.concatenate([prefix.strings, self._strings.slice(prefix.strings, zeros, zeros)])
        worded = xp.array(self._strings.sizes(self.sentences.strings) > 0, "int32")
        so_far, totals = xp.cumsum(worded, axis=0), self._totals(worded)
        is_first = so_far - self.for_each(xp.cumsum(totals, axis=0) - totals) == 1
        rows = xp.where(is_first & (worded > 0), self._rows, self._rows + self._ledger.count)
        return Text(xp.take(both, rows, axis=0))

    def joined(self, texts: Tensor, scores: Tensor, truncated: Tensor, status: Tensor) -> Any:
        """From the parts of an `Answer` for the sentences to those of one for the rows.

        A row's n-th best holds each sentence's n-th best, and its score is the sum of theirs.
        """
        ledger, strings, xp = self._ledger, self._strings, self._ledger.xp
        self._hand_up(status)
        texts = self._before[:, None] + texts + self._after[:, None]
        texts = unmarked(
            xp.reshape(strings.join(texts, self._rows, ledger.count, MARK), [-1]), strings
        )
        # A list that the search could not fill for one sentence ends in blanks for its row.
        filled = ~self._in_any(~is_possible(scores))
        sizes = xp.array(xp.reshape(filled, [-1]), "int32") * strings.sizes(texts)
        texts = xp.reshape(strings.slice(texts, 0 * sizes, sizes), [-1, scores.shape[1]])
        scores = xp.where(filled, self._totals(scores), IMPOSSIBLE)
        texts, scores, truncated = ledger.chosen((texts, scores, self._in_any(truncated)))
        return (
            ledger.spread(texts, b""),
            ledger.spread(scores),
            ledger.spread(truncated, False),
            ledger.final_status(ledger.xp.zeros_like(truncated[:, 0])),
        )

    def _hand_up(self, status: Tensor) -> None:
        """What befell any sentence befell its row, which is never answered in part unannounced."""
        unread = (status == int(Status.EMPTY)) & (self._strings.sizes(self.sentences.strings) > 0)
        status = self._ledger.xp.where(unread, int(Status.UNKNOWN_TEXT), status)
        for note in _NOTES:
            self._ledger.note(self._in_any(status == int(note)), note)
        for refusal in _REFUSALS:
            self._ledger.refuse(self._in_any(status == int(refusal)), refusal)

    def _in_any(self, flags: Tensor) -> Tensor:
        return self._totals(self._ledger.xp.array(flags, "int32")) > 0

    def _totals(self, values: Tensor) -> Tensor:
        """The sum over each row's sentences."""
        if self._ledger.xp is ops:
            return ops.segment_sum(values, self._rows, self._ledger.count)
        totals = np.zeros((self._ledger.count, *values.shape[1:]), values.dtype)
        np.add.at(totals, self._rows, values)
        return totals
