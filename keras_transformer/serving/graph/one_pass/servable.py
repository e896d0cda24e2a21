"""From texts to a classifier's or an encoder's answer. A bad row gets a status."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_transformer.requests.intake import STRINGS
from keras_transformer.requests.limits import MERGED_ROWS, Limits, work
from keras_transformer.requests.reading import Text, TextReader
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.requests.strings import as_strings
from keras_transformer.serving.files import DEFAULT
from keras_transformer.serving.graph.one_pass.calling import Outputs
from keras_transformer.serving.graph.one_pass.forward import Forward
from keras_transformer.serving.graph.one_pass.head import Head
from keras_transformer.serving.graph.one_pass.replies import most_rows, replies, well_formed
from keras_transformer.serving.graph.one_pass.trial import Trial
from keras_transformer.serving.graph.strings import GraphStrings
from keras_transformer.serving.servable import TEXTS, Servable
from keras_transformer.status import Status
from keras_transformer.tokenizers.tf.templates import Framed, framed

PAIRS = "pairs"

Run = Callable[[Framed], Outputs]


class OnePass(Servable):
    """It takes a text, and as `pairs` two, if it is known how the model joins them."""

    def __init__(self, trial: Trial, head: Head | None, with_pairs: bool = False) -> None:
        self.model, self.framing, self.head = trial.model, trial.caller.framing, head
        self.strings, self.limit = GraphStrings(self.framing.tokenizer), trial.limit
        self.forward = Forward(trial, [head.output] if head else list(trial.shapes))
        self._most_rows = most_rows(sum(map(math.prod, self.forward.shapes.values())))
        self.limits = Limits.for_one_pass(self.limit, self._most_rows)
        self.inputs, self.modules = {DEFAULT: {"text": STRINGS}}, list(self.strings.graphs.values())
        if with_pairs:
            self.inputs[PAIRS] = {"text": STRINGS, "text_pair": STRINGS}
        self.longest_unpadded = self.forward.most if self.forward.ignores_padding else None
        self.pads_alike = self.forward.ignores_padding and self.forward.most % 8 == 0
        self.near_ties = ("label", "labels") if head else ()

    def answer(self, signature: str, inputs: Outputs) -> Outputs:
        inputs = well_formed(inputs, self._most_rows)
        return self._answer(
            [inputs[name] for name in self.inputs[signature]], self.forward.in_pieces
        )

    def own_answer(self, inputs: Outputs) -> Outputs:
        """From a plain call to the model for each text by itself."""

        def run(rows: Framed) -> Outputs:
            """If the text is refused, a spare row stands in: not every model takes no rows."""
            count = len(rows.lengths)
            spare = Framed.single(tf.zeros([1, 1], tf.int32), tf.ones([1], tf.int32))
            return {k: x[:count] for k, x in self.forward.whole(rows if count else spare).items()}

        rows = [self._answer([tf.constant([text])], run) for text in inputs["text"]]
        return {name: tf.concat([row[name] for row in rows], 0) for name in rows[0]}

    def samples(self) -> Outputs:
        """With some texts from the vocabulary, which may know none of the others."""
        tokenizer = self.framing.tokenizer
        ids = np.random.default_rng(0).integers(tokenizer.vocab_size, size=(32, 1)).tolist()
        words = tokenizer.decode(ids)
        texts = [" ".join(words[:2]), " ".join(words[2:]), *TEXTS]
        return {"text": as_strings(texts), "text_pair": as_strings(texts[::-1])}

    def card(self) -> dict[str, Any]:
        forward, framing = self.forward, self.framing
        return {
            **(self.head.card() if self.head else {"kind": "encoder"}),
            "architecture": {"vocab_size": framing.tokenizer.vocab_size, "pad_id": framing.pad_id},
            "padding": {"ignored": forward.ignores_padding, "least_tokens": forward.least},
            "padded_outputs": sorted(forward.by_token),  # A row's first `length` entries count.
        }

    def takes_one_thread(self, int8: bool) -> bool:
        return int8

    def _answer(self, texts: Sequence[tf.Tensor], run: Run) -> Outputs:
        ledger = Ledger(texts[0], self.limits.request_rows)
        rows, is_cut = self._framed(*self._read(texts, self.limit, ledger)[0])
        ledger.note(is_cut, Status.SOURCE_CUT)
        self._ration(ledger, rows.lengths)
        rows = ledger.chosen(rows)
        outputs = run(rows)
        if self.head:
            outputs = self.head(tf.reshape(outputs[self.head.output], [-1, self.head.units]))
        elif self.forward.by_token:
            outputs["length"] = rows.lengths
        return replies(outputs, ledger)

    def _read(self, texts: Sequence[tf.Tensor], most: int, ledger: Ledger) -> tuple[Any, Any]:
        """The own ids of one text or two, up to one over `most`; and the texts as read."""
        reader, tokenizer = TextReader(self.limits, self.strings, ledger), self.framing.tokenizer
        each = [reader.text(Text(x[: ledger.count]), tokenizer, most, strips=False) for x in texts]
        ids, cuts, read = zip(*each, strict=True)
        is_blank, is_cut = tf.add_n([own.lengths for own in ids]) == 0, tf.reduce_any(cuts, 0)
        ledger.skip(is_blank & ~is_cut)
        ledger.refuse(is_blank, Status.SOURCE_CUT)  # What was cut off may have been text.
        ledger.note(is_cut, Status.SOURCE_CUT)
        return ids, read

    def _framed(self, text: Ids, pair: Ids | None = None) -> tuple[Framed, tf.Tensor]:
        """The rows that the user's tokenizer gives, up to the limit, and which of them were cut."""
        framing = self.framing
        if pair is not None:
            assert framing.pair_template
            return framed(framing.pair_template, self.limit, text, pair)
        lost = 0 if framing.keeps_closing else len(framing.closing)
        rows, is_cut = framed((framing.opening, (), framing.closing), self.limit + lost, text)
        return Framed.single(rows.values, tf.minimum(rows.lengths, self.limit)), is_cut

    def _ration(self, ledger: Ledger, lengths: tf.Tensor, times: Any = 1) -> None:
        widths = tf.cast(tf.clip_by_value(lengths, self.forward.least, self.forward.most), tf.int64)
        allowed = max(self.limits.request_work, MERGED_ROWS * work(self.forward.least))
        ledger.ration(work(widths) * tf.cast(times, tf.int64), allowed)
