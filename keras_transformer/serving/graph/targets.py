"""The target side of a signature: prefixes and targets in, hypotheses out, as text or as ids."""

from typing import Any, Protocol

import tensorflow as tf

from keras_transformer.decoding.generator import Generator
from keras_transformer.serving.graph.limits import Limits
from keras_transformer.serving.graph.readers import Tensors, ended, opened, tokenized, unpadded
from keras_transformer.serving.graph.rows import Rows
from keras_transformer.status import Status
from keras_transformer.text.tokenizers.base import BaseTokenizer


class Targets(Protocol):
    """One form of a target. `spec` is that of a prefix, or of a target to score."""

    spec: tf.TensorSpec

    def prefixes(self, given: tf.Tensor, rows: Rows) -> tf.RaggedTensor: ...

    def labels(self, given: tf.Tensor, rows: Rows) -> tf.RaggedTensor: ...

    def write(self, tokens: tf.Tensor) -> Tensors:
        """The output for `[batch, n_best, time]` tokens."""


class TextTargets:
    def __init__(self, tokenizer: BaseTokenizer, graph: Any, limits: Limits) -> None:
        self.spec = tf.TensorSpec([None], tf.string)
        self._tokenizer, self._graph, self._limits = tokenizer, graph, limits

    def prefixes(self, given: tf.Tensor, rows: Rows) -> tf.RaggedTensor:
        ids, cut = tokenized(given, self._graph, self._limits, rows)
        rows.refuse(cut, Status.BAD_INPUT)
        return opened(ids, self._tokenizer.target_start)

    def labels(self, given: tf.Tensor, rows: Rows) -> tf.RaggedTensor:
        # One token too many is enough to have the row refused.
        ids = self.prefixes(given, rows)[:, : self._limits.output_tokens]
        return ended(ids, self._tokenizer.end_id)

    def write(self, tokens: tf.Tensor) -> Tensors:
        n_best = tokens.shape[1]
        flat = tf.reshape(tokens, [tf.shape(tokens)[0] * n_best, tf.shape(tokens)[2]])
        content = (flat != self._tokenizer.pad_id) & (flat != self._tokenizer.end_id)
        texts = self._graph.decode(tf.ragged.boolean_mask(flat, content))
        return {"text": tf.reshape(texts, [-1, n_best])}


class IdTargets:
    def __init__(self, generator: Generator, limits: Limits) -> None:
        self.spec = tf.TensorSpec([None, None], tf.int32)
        self._pad_id, self._vocab_size = generator.ids.pad_id, generator.graph.vocab_size
        self._width = limits.output_tokens

    def prefixes(self, given: tf.Tensor, rows: Rows) -> tf.RaggedTensor:
        return unpadded(given, self._pad_id, self._vocab_size, rows)

    def labels(self, given: tf.Tensor, rows: Rows) -> tf.RaggedTensor:
        return self.prefixes(given, rows)

    def write(self, tokens: tf.Tensor) -> Tensors:
        # Always one width: a server that splits a request has to join the answers again.
        extra = [[0, 0], [0, 0], [0, self._width - tf.shape(tokens)[2]]]
        padded = tf.pad(tokens, extra, constant_values=self._pad_id)
        return {"tokens": tf.ensure_shape(padded, [None, tokens.shape[1], self._width])}
