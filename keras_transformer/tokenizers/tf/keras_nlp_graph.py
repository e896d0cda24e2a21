"""A keras-nlp tokenizer as TensorFlow ops that TF Serving links, and that keep no state.

Byte pairs are merged by `merging.py`. keras-nlp's own merging pads every word to the longest, once
for each merge of the longest.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_transformer.tokenizers.tf.calling import TracedGraph, keep, without_end
from keras_transformer.tokenizers.tf.merging import Merges, merged

_RESOURCES = (tf.Module, tf.saved_model.experimental.TrackableResource)


class KerasNLPGraph(TracedGraph):
    """`decode` leaves out `opening` at the head of a row, and `silent` ids anywhere."""

    def __init__(
        self, tokenizer: Any, opening: Sequence[int], silent: Sequence[int], special_tokens: bool
    ) -> None:
        decode = functools.partial(_decode, tokenizer, opening, silent)
        super().__init__(functools.partial(_encode, tokenizer), decode, special_tokens)
        # Only its tables are saved. The layer would bring its cache, with the words it has seen.
        parts = [part for name, part in vars(tokenizer).items() if name != "cache"]
        self._resources = [part for part in parts if isinstance(part, _RESOURCES)]

    def decode_list(self, rows: list[list[int]]) -> list[str]:
        ids = tf.ragged.constant(rows, tf.int32, ragged_rank=1)
        return [text.decode() for text in self.decode(ids).numpy()]


def _encode(tokenizer: Any, texts: tf.Tensor, special_tokens: bool) -> tf.RaggedTensor:
    ids = tf.cast(_stateless(tokenizer, special_tokens).tokenize(texts), tf.int32)
    if getattr(tokenizer, "add_bos", False):
        ids = ids[:, 1:]
    if getattr(tokenizer, "add_eos", False):
        ids = ids[:, :-1]
    # A byte outside the vocabulary comes as -1, and `add_prefix_space` gives a blank a token.
    has_text = tf.gather(texts != "", ids.value_rowids())
    return keep(ids, has_text & (ids.values >= 0))


def _decode(
    tokenizer: Any, opening: Sequence[int], silent: Sequence[int], ids: tf.RaggedTensor
) -> tf.Tensor:
    ids = without_end(ids, opening)
    ids = keep(ids, tf.reduce_all(ids.values[:, None] != tf.constant(silent), axis=1))
    # A model can stop in the middle of a character's bytes.
    texts = tf.strings.unicode_transcode(tokenizer.detokenize(ids), "UTF-8", "UTF-8")
    if getattr(tokenizer, "add_prefix_space", False):
        texts = tf.strings.regex_replace(texts, "^ ", "", replace_global=False)
    return tf.ensure_shape(texts, [None])


def _stateless(tokenizer: Any, special_tokens: bool) -> Any:
    """A twin that shares the tables, but does not pad, cut or remember; good for one trace."""
    twin = object.__new__(type(tokenizer))  # `copy.copy` would save the layer and load it.
    vars(twin).update(vars(tokenizer), sequence_length=None)
    if not special_tokens:
        vars(twin).update(unsplittable_tokens=None, special_tokens_in_strings=False)
    if hasattr(tokenizer, "cache"):
        vars(twin).update(cache=_WordsOfOneCall(twin.unsplittable_tokens or []))
        vars(twin).update(_bpe_merge_tf=functools.partial(merged, _merges(twin)))
    return twin


class _WordsOfOneCall:
    """Stands in for the byte-pair cache, a table that would grow with a server's traffic.

    The tokenizer inserts each new word's pieces and then looks all its words up. Here they pass
    from the one step to the other as plain tensors.
    """

    def __init__(self, unsplittable: Sequence[str]) -> None:
        self._words = self._pieces = tf.constant(list(unsplittable), tf.string)

    def insert(self, words: tf.Tensor, pieces: tf.Tensor) -> None:
        self._words = tf.concat([self._words, words], axis=0)
        self._pieces = tf.concat([self._pieces, pieces], axis=0)

    def lookup(self, words: tf.Tensor) -> tf.Tensor:
        """Each word's pieces, or "" if it was not inserted."""
        known = tf.size(self._words)
        distinct, kinds = tf.unique(tf.concat([self._words, words], axis=0))
        first_seen = tf.math.unsorted_segment_min(
            tf.range(tf.size(kinds)), kinds, tf.size(distinct)
        )
        places = tf.minimum(tf.gather(first_seen, kinds[known:]), known)
        return tf.gather(tf.concat([self._pieces, [""]], axis=0), places)


def _merges(tokenizer: Any) -> Merges:
    return Merges(
        rank=lambda *pair: tokenizer.merge_ranks.lookup(tf.strings.join(pair, " ")),
        join=tf.add,
        no_rank=tokenizer.merge_ranks_lookup_default,
        longest_part=256,
    )
