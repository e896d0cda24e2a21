"""Byte-pair merging of many words at once, at a cost that one long word cannot raise for others."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


class Merges(NamedTuple):
    """A vocabulary's rules, for pieces that are either strings or ids."""

    rank: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # Of each pair. The lowest is joined first.
    join: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    no_rank: int  # Above all ranks, for a pair that is never joined.
    longest_part: int  # A word costs the square of its length, so a longer one is merged in parts.


class _Pieces(NamedTuple):
    value: tf.Tensor
    place: tf.Tensor  # of its first byte, among the bytes of all the words
    part: tf.Tensor  # the place at which its word, or its part of a long word, begins


def merged(merges: Merges, words: tf.RaggedTensor) -> tf.RaggedTensor:
    """Each word's pieces, from its letters: one for each byte."""
    word_of, places = words.value_rowids(), tf.range(tf.size(words.values, tf.int64))
    offsets = places - tf.gather(words.row_starts(), word_of)
    letters = _Pieces(words.values, places, places - offsets % merges.longest_part)
    any_length = _Pieces(*[tf.TensorShape([None])] * 3)
    _, done = tf.while_loop(
        lambda live, _: tf.size(live.value) > 0,
        lambda live, done: _merge_once(merges, live, done),
        (letters, _Pieces(*(column[:0] for column in letters))),
        shape_invariants=(any_length, any_length),
    )
    order = tf.argsort(done.place)
    owners = tf.gather(word_of, tf.gather(done.place, order))
    values = tf.gather(done.value, order)
    return tf.RaggedTensor.from_value_rowids(values, owners, words.nrows(), validate=False)


def _merge_once(merges: Merges, live: _Pieces, done: _Pieces) -> tuple[_Pieces, _Pieces]:
    """Joins the first of each part's best pairs. A part that has none is done."""
    following = tf.roll(live.value, -1, 0)
    in_one_part = tf.concat([live.part[:-1] == live.part[1:], [False]], 0)
    ranks = tf.where(in_one_part, merges.rank(live.value, following), merges.no_rank)
    groups = tf.unique(live.part).idx

    def least(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.math.segment_min(values, groups), groups)

    best = least(ranks)
    ends = best == merges.no_rank
    joins = ~ends & (live.place == least(tf.where(ranks == best, live.place, tf.int64.max)))
    live = live._replace(value=tf.where(joins, merges.join(live.value, following), live.value))
    stays, leaves = tf.where(~ends & ~tf.roll(joins, 1, 0))[:, 0], tf.where(ends)[:, 0]
    return (
        _Pieces(*(tf.gather(column, stays) for column in live)),
        _Pieces(
            *(tf.concat([a, tf.gather(b, leaves)], 0) for a, b in zip(done, live, strict=True))
        ),
    )
