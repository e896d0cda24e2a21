"""From texts to a classifier's, a tagger's or an encoder's answer. A bad row gets a status."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.errors import InputError
from keras_transformer.requests.intake import STRINGS
from keras_transformer.requests.limits import MERGED_ROWS, Limits, work
from keras_transformer.requests.reading import Text, TextReader
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.requests.strings import as_strings
from keras_transformer.serving.files import DEFAULT
from keras_transformer.serving.graph.one_pass.calling import Caller, Outputs
from keras_transformer.serving.graph.one_pass.forward import Forward, blanked
from keras_transformer.serving.graph.one_pass.head import Head, checked_labels
from keras_transformer.serving.graph.one_pass.trial import Trial
from keras_transformer.serving.graph.one_pass.words import WordFinder, Words
from keras_transformer.serving.graph.saving import at_most
from keras_transformer.serving.graph.strings import GraphStrings
from keras_transformer.serving.servable import TEXTS, Servable
from keras_transformer.status import Status
from keras_transformer.tokenizers.framing import Framing

_MOST_NUMBERS = 2**26  # In one request's answer.


class OnePass(Servable):
    """Its one signature takes text. See `export` for the arguments.

    Attributes:
        kind: `"classifier"` or `"tagger"`; or without labels, `"encoder"`.
    """

    def __init__(
        self,
        model: keras.Model,
        tokenizer: Any,
        labels: Any = None,
        multi_label: bool | None = None,
        max_source_length: int | None = None,
        **others: Any,
    ) -> None:
        others["signatures"] = set(others.get("signatures", ())) - {DEFAULT}
        for name in filter(others.get, others):
            raise InputError(f"`{name}` does not apply to a classifier, a tagger or an encoder.")
        labels = checked_labels(labels, multi_label)
        # A keras-nlp task's `fit` takes text, and its preprocessor adds to the tokenizer's ids.
        task = getattr(model, "preprocessor", None)
        framing = Framing.of(task if getattr(task, "tokenizer", None) is tokenizer else tokenizer)
        trial = Trial(Caller(model, framing), max_source_length)
        self.model, self.framing, self.strings = model, framing, GraphStrings(framing.tokenizer)
        self.head = Head.of(trial, labels, multi_label) if labels else None
        self.forward = Forward(trial, [self.head.output] if self.head else list(trial.shapes))
        self.kind = "encoder" if not labels else "tagger" if self.forward.by_token else "classifier"
        numbers = sum(map(math.prod, self.forward.shapes.values()))
        numbers += trial.limit * len(Words._fields) * (self.kind == "tagger")
        self._most_rows = max(_MOST_NUMBERS // max(numbers, 1), MERGED_ROWS)
        self.limits = Limits.for_one_pass(trial.limit, self._most_rows)
        self.inputs, self.modules = {DEFAULT: {"text": STRINGS}}, list(self.strings.graphs.values())
        self.near_ties = ("label", "labels") if labels else ()
        if self.kind == "tagger":
            self._find_words = WordFinder(framing.tokenizer, self.modules[0].encode)

    def answer(self, signature: str, inputs: Outputs) -> Outputs:
        return self._answer(at_most(self._most_rows, inputs["text"]), self.forward.in_pieces)

    def own_answer(self, inputs: Outputs) -> Outputs:
        """From a plain call to the model for each text by itself."""

        def run(ids: Ids) -> Outputs:
            """If the text is refused, a spare row stands in: not every model takes no rows."""
            rows = len(ids.lengths)
            spare = Ids(tf.zeros([1, 1], tf.int32), tf.ones([1], tf.int32))
            return {k: x[:rows] for k, x in self.forward.whole(ids if rows else spare).items()}

        rows = [self._answer(tf.constant([text]), run) for text in inputs["text"]]
        return {name: tf.concat([row[name] for row in rows], 0) for name in rows[0]}

    def samples(self) -> Outputs:
        """With some texts from the vocabulary, which may know none of the others."""
        tokenizer = self.framing.tokenizer
        ids = np.random.default_rng(0).integers(tokenizer.vocab_size, size=(32, 1)).tolist()
        words = tokenizer.decode(ids)
        return {"text": as_strings([" ".join(words[:2]), " ".join(words[2:]), *TEXTS])}

    def card(self) -> dict[str, Any]:
        forward, framing = self.forward, self.framing
        scoring = ("labels", "from_logits", "multi_label") if self.head else ()
        padded = self.expected.keys() - {"length", "status"} if self.head else forward.by_token
        return {
            "kind": self.kind,
            **{name: getattr(self.head, name) for name in scoring},
            "architecture": {"vocab_size": framing.tokenizer.vocab_size, "pad_id": framing.pad_id},
            "padding": {"ignored": forward.ignores_padding, "least_tokens": forward.least},
            # Of these, a row's first `length` entries count.
            "padded_outputs": sorted(padded) if forward.by_token else [],
        }

    def _answer(self, texts: tf.Tensor, run: Callable[[Ids], Outputs]) -> Outputs:
        ledger = Ledger(texts, self.limits.request_rows)
        ids, words = self._read(texts[: ledger.count], ledger)
        ids = ledger.chosen(ids)
        outputs = run(ids)
        if self.head is None:
            answer = outputs | ({"length": ids.lengths} if self.forward.by_token else {})
        elif words is None:
            answer = self.head(tf.reshape(outputs[self.head.output], [-1, self.head.units]))
        else:
            answer = self._by_word(self.head, outputs[self.head.output], ledger.chosen(words))

        finite = _finite_rows(answer, ids.lengths)  # REST would write NaN as invalid JSON.
        spread = {
            name: ledger.spread(blanked(values, finite), tf.zeros([], values.dtype))
            for name, values in answer.items()
        }
        return spread | {"status": ledger.final_status(~finite)}

    def _read(self, texts: tf.Tensor, ledger: Ledger) -> tuple[Ids, Words | None]:
        """The ids that the user's tokenizer gives, up to the limit, and a tagger's words."""
        framing, limit = self.framing, self.limits.source_tokens
        reader, room = TextReader(self.limits, self.strings, ledger), framing.room(limit)
        own, cut, read = reader.text(Text(texts), framing.tokenizer, limit, strips=False)
        ledger.skip((own.lengths == 0) & ~cut)
        ledger.refuse(own.lengths == 0, Status.SOURCE_CUT)  # What was cut off may have been text.
        ledger.note(cut | (own.lengths > room), Status.SOURCE_CUT)
        ids = own.first(room).opened_with(framing.opening).closed_with(framing.closing).first(limit)
        widths = tf.maximum(ids.lengths, self.forward.least)
        allowed = max(self.limits.request_work, MERGED_ROWS * work(self.forward.least))
        ledger.ration(work(tf.cast(widths, tf.int64)), allowed)
        if self.kind != "tagger":
            return ids, None
        words = self._find_words(blanked(read, ledger.wanted), own, room, limit)
        ledger.skip(words.length == 0)
        ledger.note(words.too_many, Status.SOURCE_CUT)
        ledger.refuse(words.unaligned, Status.UNALIGNED)
        return ids, words

    def _by_word(self, head: Head, by_token: tf.Tensor, words: Words) -> Outputs:
        """A word gets the answer for its first token."""
        places = tf.maximum(words.token - 1, 0) + len(self.framing.opening)
        answer = head(tf.gather(by_token, places, batch_dims=1))
        answer = {name: blanked(values, words.token > 0) for name, values in answer.items()}
        return answer | {name: getattr(words, name) for name in ("words", "start", "end", "length")}


def _finite_rows(answer: Outputs, like: tf.Tensor) -> tf.Tensor:
    floats = (values for values in answer.values() if values.dtype.is_floating)
    each = (tf.reduce_all(tf.math.is_finite(x), tf.range(1, x.shape.rank)) for x in floats)
    return functools.reduce(tf.logical_and, each, tf.ones_like(like, tf.bool))
