"""What a request does to a batch of strings, as ops that TF Serving links."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_text

from keras_transformer.requests.strings import MARK, Strings
from keras_transformer.tokenizers.base import BaseTokenizer


class GraphStrings(Strings):
    """`Strings` on tensors. `graphs` holds each tokenizer's module, which the export must save."""

    def __init__(self, *tokenizers: BaseTokenizer | None) -> None:
        used = {id(tokenizer): tokenizer for tokenizer in tokenizers if tokenizer is not None}
        self.graphs = {key: tokenizer.to_graph() for key, tokenizer in used.items()}

    def strip(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.strip(texts)

    def sizes(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.length(texts)

    def slice(self, texts: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        return tf.strings.substr(texts, starts, sizes)

    def repair(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")

    def replace(self, texts: tf.Tensor, pattern: str, by: str) -> tf.Tensor:
        return tf.strings.regex_replace(texts, pattern, by)

    def composed(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensorflow_text.normalize_utf8(texts, "NFC"), tf.shape(texts))

    def split(self, texts: tf.Tensor, at: str, most: int) -> tuple[tf.Tensor, tf.Tensor]:
        pieces = tf.strings.split(texts, at, maxsplit=most - 1)
        return pieces.values, tf.cast(pieces.value_rowids(), tf.int32)

    def take(self, table: Sequence[str], places: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(table), places)

    def look_up(self, texts: tf.Tensor, table: tuple[str, ...]) -> tf.Tensor:
        """By a search among hashes, which needs no resource that the server must set up."""
        with tf.init_scope():
            hashes = tf.strings.to_hash_bucket_fast(table, 2**62).numpy()
        order = np.argsort(hashes).astype("int32")
        found = tf.searchsorted(hashes[order], tf.strings.to_hash_bucket_fast(texts, 2**62))
        places = tf.gather(order, tf.minimum(found, len(table) - 1))
        return tf.where(self.take(table, places) == texts, places, -1)

    def where(self, flags: tf.Tensor, texts: Any, others: Any) -> tf.Tensor:
        return tf.where(flags, texts, others)

    def finds(self, texts: tf.Tensor, pattern: str) -> tf.Tensor:
        return tf.strings.regex_full_match(texts, f"(?s:.*)(?:{pattern})(?s:.*)")

    def shifted(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.concat([texts, [MARK]], axis=0)[1:]

    def lower(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.lower(texts, "utf-8")

    def upper(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.upper(texts, "utf-8")

    def join(self, pieces: tf.Tensor, owners: tf.Tensor, count: Any) -> tf.Tensor:
        return tf.strings.unsorted_segment_join(
            pieces, owners, count
        )  # It would drop a NUL between.

    def holds(self, texts: tf.Tensor, wanted: bytes) -> tf.Tensor:
        letters = tf.strings.bytes_split(texts)
        found = tf.reduce_any(letters.values[:, None] == [bytes([x]) for x in wanted], axis=1)
        return tf.reduce_any(letters.with_values(found), axis=1)

    def encode(
        self, tokenizer: BaseTokenizer, texts: tf.Tensor, kept: Any, **how: Any
    ) -> tuple[Any, Any]:
        ids = self.graphs[id(tokenizer)].encode(texts, **how)[:, kept]
        return ids.to_tensor(), tf.cast(ids.row_lengths(), tf.int32)

    def decode(self, tokenizer: BaseTokenizer, tokens: tf.Tensor) -> tf.Tensor:
        batch, n_best, time = tf.unstack(tf.shape(tokens))
        rows = tf.reshape(tokens, [batch * n_best, time])
        content = (rows != tokenizer.pad_id) & (rows != tokenizer.end_id)
        texts = self.graphs[id(tokenizer)].decode(tf.ragged.boolean_mask(rows, content))
        return tf.reshape(texts, [-1, tokens.shape[1]])

    def words(self, texts: tf.Tensor, count: int) -> tf.Tensor:
        return tf.io.decode_raw(texts, tf.uint16, fixed_length=2 * count)

    def numbers(self, text: tf.Tensor, dtype: str) -> tf.Tensor:
        return tf.io.decode_raw(text, dtype)

    def each(self, function: Callable[..., Any], columns: Sequence[Any], width: int) -> tf.Tensor:
        def of_row(row: Sequence[tf.Tensor]) -> tf.Tensor:
            return tf.ensure_shape(function(*row), [width])

        # One at a time: while it is worked on, a row can take many times its own size.
        rows = tf.TensorSpec([width], tf.float32)
        return tf.map_fn(of_row, tuple(columns), fn_output_signature=rows, parallel_iterations=1)
