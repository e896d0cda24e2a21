"""Works a batch off in pieces inside a TensorFlow graph: in bounded memory, and two at a time.

The ops of one decoding step are too small to share out among cores, but pieces are independent.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_transformer.backend.graph_loop import with_packed_captures

__all__: list[str] = []

_AT_ONCE = 2


def in_pieces(
    function: Callable[[Any], Any], batch: Any, sizes: tf.Tensor, most_rows: int, most_size: int
) -> Any:
    """`function(batch)` for nests of tensors whose rows are independent.

    Rows of like `sizes` go together. A piece has at most `most_rows`, and unless it is a single
    row, its rows times its largest size is at most `most_size`.
    """
    count = tf.shape(sizes)[0]
    sizes, order = tf.math.top_k(tf.maximum(sizes, 1), count)
    share = tf.minimum(-(-count // _AT_ONCE), most_rows)
    piece = tf.function(lambda rows: function(_rows(batch, rows)), autograph=False)
    traced = piece.get_concrete_function(tf.TensorSpec([None], tf.int32))
    layout, run = traced.structured_outputs, with_packed_captures(traced)

    def add_piece(number: tf.Tensor, start: tf.Tensor, lists: list[tf.TensorArray]) -> Any:
        end = start + tf.clip_by_value(most_size // sizes[start], 1, share)
        parts = zip(lists, tf.nest.flatten(run(order[start:end])), strict=True)
        return number + 1, end, [earlier.write(number, part) for earlier, part in parts]

    _, _, lists = tf.while_loop(
        lambda _, start, __: start < count,
        add_piece,
        (0, 0, [_growing_list(part) for part in tf.nest.flatten(layout)]),
        parallel_iterations=_AT_ONCE,
    )
    return tf.nest.pack_sequence_as(layout, [_joined(pieces, order) for pieces in lists])


def _joined(pieces: tf.TensorArray, order: tf.Tensor) -> tf.Tensor:
    """The pieces' rows in their first order."""
    return tf.cond(
        tf.size(order) > 0,
        lambda: tf.gather(pieces.concat(), tf.math.invert_permutation(order)),
        lambda: tf.zeros([size or 0 for size in pieces.element_shape], pieces.dtype),
    )


def _rows(batch: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), batch)


def _growing_list(like: tf.Tensor) -> tf.TensorArray:
    shape = [None, *like.shape[1:]]
    return tf.TensorArray(like.dtype, 0, dynamic_size=True, element_shape=shape, infer_shape=False)
