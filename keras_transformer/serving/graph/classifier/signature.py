"""From texts to a classifier's, a tagger's or an encoder's answer. A bad row gets a status."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.errors import InputError
from keras_transformer.requests.limits import MERGED_ROWS, Limits, work
from keras_transformer.requests.reading import Text, TextReader
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.serving.graph.classifier.calling import Caller, Outputs
from keras_transformer.serving.graph.classifier.forward import Forward, blanked
from keras_transformer.serving.graph.classifier.head import Head
from keras_transformer.serving.graph.classifier.trial import Trial
from keras_transformer.serving.graph.classifier.words import WordFinder, Words
from keras_transformer.serving.graph.strings import GraphStrings
from keras_transformer.status import Status
from keras_transformer.tokenizers.framing import Framing

_MOST_NUMBERS = 2**26  # In one request's answer. Even a row that is refused is answered in full.


class Classifier:
    """Answers requests to one model.

    Attributes:
        kind: `"classifier"` or `"tagger"`; or without labels, `"encoder"`.
        most_rows: A larger request fails as a whole.
    """

    def __init__(
        self,
        model: keras.Model,
        framing: Framing,
        labels: tuple[str, ...] | None,
        multi_label: bool | None,
        max_source_length: int | None,
    ) -> None:
        caller = Caller(model, framing)
        trial = Trial(caller, framing, max_source_length)
        if trial.limit <= len(framing.opening) + len(framing.closing):
            raise InputError(f"{trial.limit} token(s) leave no room beside the tokenizer's own.")
        self.framing, self.strings = framing, GraphStrings(framing.tokenizer)
        self.head = Head.of(caller, trial, labels, multi_label) if labels else None
        names = [self.head.output] if self.head else list(trial.shapes)
        self.forward = Forward.of(caller, framing.pad_id, trial, names)
        self.kind = "encoder" if not labels else "tagger" if self.forward.by_token else "classifier"
        numbers = sum(map(math.prod, self.forward.shapes.values()))
        numbers += trial.limit * len(Words._fields) * (self.kind == "tagger")
        self.most_rows = max(_MOST_NUMBERS // max(numbers, 1), MERGED_ROWS)
        self.limits = Limits.for_one_pass(trial.limit, self.most_rows)
        if self.kind == "tagger":
            (graph,) = self.strings.graphs.values()
            self._find_words = WordFinder(framing.tokenizer, graph.encode)

    def traced(self) -> Any:
        def signature(text: tf.Tensor) -> Outputs:
            message = f"A request may have at most {self.most_rows} rows."
            with tf.control_dependencies([tf.Assert(tf.size(text) <= self.most_rows, [message])]):
                text = tf.identity(text)
            return self._answer(text, self.forward.in_pieces)

        spec = tf.TensorSpec([None], tf.string, "text")
        return tf.function(signature, autograph=False).get_concrete_function(text=spec)

    def alone(self, text: bytes) -> Outputs:
        """One text's answer from a plain call to the model, as NumPy's values."""

        def run(ids: Ids) -> Outputs:
            """If the text is refused, a spare row stands in: not every model takes no rows."""
            rows = len(ids.lengths)
            spare = Ids(tf.zeros([1, 1], tf.int32), tf.ones([1], tf.int32))
            return {k: x[:rows] for k, x in self.forward.whole(ids if rows else spare).items()}

        with keras.device("cpu:0"):  # A GPU's TF32 products would round otherwise.
            answer = self._answer(tf.constant([text]), run)
        return {name: tensor.numpy()[0] for name, tensor in answer.items()}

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
