"""Loops inside a TensorFlow graph: over positions, and over the pieces of a batch.

Pieces bound the memory. They also run two at a time, since the ops of one decoding step are too
small to share out among cores.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

PIECE = "piece"
_AT_ONCE = 2  # Pieces.
_PER_CONTAINER = 12  # The time to load a graph grows with the square of this.

Flat = list[tf.Tensor]


def graph_loop(
    keep_going: Callable[[Flat], tf.Tensor],
    advance: Callable[[Flat], Flat],
    state: Flat,
    shrinks: bool,
    for_xla: bool,
) -> Flat:
    shapes = [_invariant(tensor, shrinks) for tensor in state]
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, state, strict=True)]
    trace = tf.function(advance, autograph=False).get_concrete_function
    step = advance if for_xla else with_packed_captures(trace(specs))

    def body(*flat: tf.Tensor) -> Flat:
        advanced = step(list(flat))
        for tensor, shape in zip(advanced, shapes, strict=True):
            tensor.set_shape(shape)
        return advanced

    return tf.while_loop(
        lambda *flat: keep_going(list(flat)), body, state, shapes, parallel_iterations=1
    )


def _invariant(tensor: tf.Tensor, shrinks: bool = False) -> tf.TensorShape:
    sizes = enumerate(tensor.shape)
    return tf.TensorShape([None if shrinks and not axis else n or None for axis, n in sizes])


class Resumable:
    """Compiles `begin(inputs) -> (state, advance)` as two graphs, each traced once.

    `advance` is traced inside `begin`, whose graph then returns the tensors that it has captured.
    """

    def __init__(self, begin: Callable[[Any], Any], compiler: Callable[[Any], Any]) -> None:
        # As a bare method, TensorFlow would count all instances' traces as one's, and warn.
        self._begin, self._compiled = begin, compiler(functools.partial(self._traced_begin))
        self._steps: list[Any] = []  # One for each trace.

    def _traced_begin(self, inputs: Any) -> tuple[Flat, Flat, int]:
        state, advance = self._begin(inputs)
        flat = tf.nest.flatten(state)
        specs = [tf.TensorSpec(_invariant(x), x.dtype) for x in flat]

        def on_flat(flat: Flat) -> tuple[Flat, Any]:
            after, report = advance(tf.nest.pack_sequence_as(state, flat))
            return tf.nest.flatten(after), report

        traced = tf.function(on_flat, autograph=False).get_concrete_function(specs)
        captures, computed = traced.captured_inputs, computed_captures(traced)

        def step(given: Flat, flat: Flat) -> Any:
            return with_captures(traced, captures, given)(flat)

        signature = [[tf.TensorSpec(x.shape, x.dtype) for x in computed], specs]
        with tf.init_scope():
            self._steps.append(tf.function(step, autograph=False).get_concrete_function(*signature))
        return flat, computed, len(self._steps) - 1

    def __call__(self, inputs: Any) -> tuple[Flat, Callable[[Flat], Any]]:
        flat, computed, trace = self._compiled(inputs)
        return flat, functools.partial(self._steps[int(trace)], computed)


def with_packed_captures(traced: Any) -> Callable[[Any], Any]:
    """A concrete function, made cheap to call once in the body of a loop that is about to begin.

    Each tensor that a body uses costs three ops a pass, and a decoder uses hundreds. So those
    travel in a few containers, which copy nothing and are opened by one op each.
    """
    captures = traced.captured_inputs
    places = [at for at, x in enumerate(captures) if x.dtype.is_floating or x.dtype.is_quantized]
    groups = [places[at : at + _PER_CONTAINER] for at in range(0, len(places), _PER_CONTAINER)]
    packed = [tf.experimental.Optional.from_value(tuple(captures[at] for at in g)) for g in groups]

    def unpacking(argument: Any) -> Any:
        values = [value for container in packed for value in container.get_value()]
        opened = dict(zip(places, values, strict=True))
        traced.set_external_captures([opened.get(at, x) for at, x in enumerate(captures)])
        return traced(argument)

    return unpacking


def traced_as(name: str, function: Callable[..., Any], *specs: Any) -> Any:
    """A concrete function, which an export can find by that name in its saved graph."""
    named = lambda *arguments: function(*arguments)  # noqa: E731
    named.__name__ = name
    return tf.function(named, autograph=False).get_concrete_function(*specs)


def computed_captures(traced: Any) -> Flat:
    """The others are variables."""
    return list(filter(tf.is_symbolic_tensor, traced.captured_inputs))


def with_captures(traced: Any, captures: Flat, computed: Flat) -> Any:
    """The concrete function, with other tensors for those of its `captures` that were computed."""
    anew = iter(computed)
    traced.set_external_captures([next(anew) if tf.is_symbolic_tensor(x) else x for x in captures])
    return traced


def in_pieces(
    function: Callable[[Any], Any],
    batch: Any,
    sizes: tf.Tensor,
    most_rows: int,
    most_size: int,
    *,
    only_equal: bool = False,
) -> Any:
    """`function(batch)` for nests of tensors whose rows are independent.

    Rows of like `sizes` go together, or `only_equal` ones. A piece has at most `most_rows`, and
    unless it is a single row, its rows times its largest size is at most `most_size`.
    """
    count = tf.shape(sizes)[0]
    sizes, order = tf.math.top_k(tf.maximum(sizes, 1), count)
    share = tf.minimum(-(-count // _AT_ONCE), most_rows)
    some_rows = tf.TensorSpec([None], tf.int32)
    traced = traced_as(PIECE, lambda rows: function(_rows(batch, rows)), some_rows)
    layout, run = traced.structured_outputs, with_packed_captures(traced)

    def add_piece(number: tf.Tensor, start: tf.Tensor, lists: list[tf.TensorArray]) -> Any:
        end = start + tf.clip_by_value(most_size // sizes[start], 1, share)
        if only_equal:
            end = start + tf.math.count_nonzero(sizes[start:end] == sizes[start], dtype=tf.int32)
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
