"""`loops.while_loop` inside a TensorFlow graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

__all__: list[str] = []

_PER_CONTAINER = 12  # The time to load a graph grows with the square of this.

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
    travel in a few containers, which copy nothing and are opened by one op each.
    """
    captures = traced.captured_inputs
    places = [at for at, tensor in enumerate(captures) if tensor.dtype.is_floating]
    groups = [places[at : at + _PER_CONTAINER] for at in range(0, len(places), _PER_CONTAINER)]
    packed = [tf.experimental.Optional.from_value(tuple(captures[at] for at in g)) for g in groups]

    def unpacking(argument: Any) -> Any:
        values = [value for container in packed for value in container.get_value()]
        opened = dict(zip(places, values, strict=True))
        traced.set_external_captures([opened.get(at, x) for at, x in enumerate(captures)])
        return traced(argument)

    return unpacking
