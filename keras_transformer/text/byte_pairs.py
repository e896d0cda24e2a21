"""Byte-pair merging in a graph, at a cost that one long word cannot raise for all the others.

keras-nlp's own pads every word to the longest, once for each merge of the longest.
"""

from typing import Any, NamedTuple

import tensorflow as tf

__all__: list[str] = []

# A word costs the square of its length, so a longer one is merged in parts of this many bytes.
_LONGEST_PART = 256


class _Pieces(NamedTuple):
    text: tf.Tensor
    place: tf.Tensor  # of its first byte, among the bytes of all the words
    part: tf.Tensor  # the place at which its word, or its part of a long word, begins


def merged(tokenizer: Any, words: tf.RaggedTensor) -> tf.RaggedTensor:
    """Each word's pieces, from its letters: one for each byte."""
    word_of, places = words.value_rowids(), tf.range(tf.size(words.values, tf.int64))
    offsets = places - tf.gather(words.row_starts(), word_of)
    letters = _Pieces(words.values, places, places - offsets % _LONGEST_PART)
    any_length = _Pieces(*[tf.TensorShape([None])] * 3)
    _, done = tf.while_loop(
        lambda live, _: tf.size(live.text) > 0,
        lambda live, done: _merge_once(tokenizer, live, done),
        (letters, _Pieces(*(column[:0] for column in letters))),
        shape_invariants=(any_length, any_length),
    )
    order = tf.argsort(done.place)
    owners = tf.gather(word_of, tf.gather(done.place, order))
    texts = tf.gather(done.text, order)
    return tf.RaggedTensor.from_value_rowids(texts, owners, words.nrows(), validate=False)


def _merge_once(tokenizer: Any, live: _Pieces, done: _Pieces) -> tuple[_Pieces, _Pieces]:
    """Joins the first of each part's best pairs. A part that has none is done."""
    no_rank, following = tokenizer.merge_ranks_lookup_default, tf.roll(live.text, -1, 0)
    ranks = tokenizer.merge_ranks.lookup(tf.strings.join([live.text, following], " "))
    ranks = tf.where(tf.concat([live.part[:-1] == live.part[1:], [False]], 0), ranks, no_rank)
    groups = tf.unique(live.part).idx

    def least(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.math.segment_min(values, groups), groups)

    best = least(ranks)
    ends = best == no_rank
    joins = ~ends & (live.place == least(tf.where(ranks == best, live.place, tf.int64.max)))
    live = live._replace(text=tf.where(joins, live.text + following, live.text))
    stays, leaves = tf.where(~ends & ~tf.roll(joins, 1, 0))[:, 0], tf.where(ends)[:, 0]
    return (
        _Pieces(*(tf.gather(column, stays) for column in live)),
        _Pieces(
            *(tf.concat([a, tf.gather(b, leaves)], 0) for a, b in zip(done, live, strict=True))
        ),
    )
