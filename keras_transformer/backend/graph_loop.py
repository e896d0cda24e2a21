"""`loops.while_loop` inside a TensorFlow graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

__all__: list[str] = []

Flat = list[tf.Tensor]


def graph_loop(
    keep_going: Callable[[Flat], tf.Tensor],
    advance: Callable[[Flat], Flat],
    state: Flat,
    shrinks: bool,
    for_xla: bool,
) -> Flat:
    def invariant(tensor: tf.Tensor) -> tf.TensorShape:
        sizes = enumerate(tensor.shape)
        return tf.TensorShape([None if shrinks and not axis else n or None for axis, n in sizes])

    shapes = list(map(invariant, state))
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


def with_packed_captures(traced: Any) -> Callable[[Any], Any]:
    """A concrete function, made cheap to call once in the body of a loop that is about to begin.

    Each tensor that a body uses costs three ops a pass, and a decoder uses hundreds. So those
    travel in one container, which copies nothing and is opened by one op.
    """
    captures = traced.captured_inputs
    places = [at for at, tensor in enumerate(captures) if tensor.dtype.is_floating]
    if not places:
        return traced
    container = tf.experimental.Optional.from_value(tuple(captures[at] for at in places))

    def unpacking(argument: Any) -> Any:
        opened = dict(zip(places, container.get_value(), strict=True))
        traced.set_external_captures([opened.get(at, x) for at, x in enumerate(captures)])
        return traced(argument)

    return unpacking
