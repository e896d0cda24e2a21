"""Runs any tokenizer's graph, from Python or inside `tf.data`, and edits rows of ids for it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from keras_transformer.errors import InputError

TEXTS = tf.TensorSpec([None], tf.string)
_IDS = tf.RaggedTensorSpec([None, None], tf.int32, ragged_rank=1)
_TEXTS_PER_CALL = 1024


class HasGraph(Protocol):
    pad_id: int

    def to_graph(self) -> Any: ...


class TracedGraph(tf.Module):
    """Traces each of its functions once, so that an export's signatures share their constants.

    Args:
        encode: From texts, and a value of `special_tokens`, to ids.
        special_tokens: The value for a caller who gives none.
    """

    def __init__(self, encode: Callable[..., Any], decode: Any, special_tokens: bool) -> None:
        super().__init__()

        @functools.cache
        def encoder(special_tokens: bool | str) -> Any:
            with tf.init_scope():
                function = tf.function(lambda x: encode(x, special_tokens), autograph=False)
                return function.get_concrete_function(TEXTS)

        self._encoder, self._usual = encoder, special_tokens
        self._decode = tf.function(decode, autograph=False).get_concrete_function(_IDS)

    def encode(self, texts: tf.Tensor, special_tokens: bool | str | None = None) -> tf.RaggedTensor:
        return self._encoder(self._usual if special_tokens is None else special_tokens)(texts)

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return self._decode(ids)


# Kept apart from the tokenizers, where Keras would track, copy and save them.
_GRAPHS: weakref.WeakKeyDictionary[HasGraph, Any] = weakref.WeakKeyDictionary()


def graph_of(tokenizer: HasGraph) -> Any:
    """One for each tokenizer, whose tables outlive the function that is being traced."""
    if tokenizer not in _GRAPHS:
        with tf.init_scope():
            _GRAPHS[tokenizer] = tokenizer.to_graph()
    return _GRAPHS[tokenizer]


def encode_list(tokenizer: HasGraph, texts: list[str], **how: Any) -> list[list[int]]:
    graph = graph_of(tokenizer)
    chunks = (texts[at : at + _TEXTS_PER_CALL] for at in range(0, len(texts), _TEXTS_PER_CALL))
    return [row for chunk in chunks for row in graph.encode(tf.constant(chunk), **how).to_list()]


@tf.autograph.experimental.do_not_convert
def padded_ids(tokenizer: HasGraph, texts: tf.Tensor) -> tf.Tensor:
    """The shape of `texts`, with one more axis for the ids."""
    if (
        texts.dtype != tf.string
        or isinstance(texts, tf.RaggedTensor)
        or texts.shape.rank not in (0, 1)
    ):
        raise InputError(
            "A tokenizer takes one string, or a batch of shape [batch]. "
            f"Received: {texts.dtype.name} of shape {texts.shape}"
        )
    ids = graph_of(tokenizer).encode(tf.reshape(texts, [-1]))
    return ids.to_tensor(tokenizer.pad_id) if texts.shape.rank else ids.values


def keep(ids: tf.RaggedTensor, wanted: tf.Tensor) -> tf.RaggedTensor:
    """`wanted` has one entry for each id of all the rows."""
    return tf.ragged.boolean_mask(ids, ids.with_values(wanted))


def without_end(ids: tf.RaggedTensor, run: Sequence[int], last: bool = False) -> tf.RaggedTensor:
    """Takes `run` off each row that begins with it; with `last`, off each that ends with it."""
    if not run:
        return ids
    rows, lengths = ids.value_rowids(), ids.row_lengths()
    places = tf.ragged.range(lengths).values  # Of each id, counted from where the run would begin.
    if last:
        places -= tf.gather(lengths, rows) - len(run)
    inside = (places >= 0) & (places < len(run))
    expected = tf.gather(tf.constant(list(run), ids.dtype), tf.where(inside, places, 0))
    matches = tf.cast(inside & (ids.values == expected), tf.int32)
    is_whole = tf.math.unsorted_segment_sum(matches, rows, ids.nrows()) == len(run)
    return keep(ids, ~(inside & tf.gather(is_whole, rows)))
