"""TensorFlow's side of `backend.recompute`, whose functions say what each one computes."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record  # No public call tells whether a tape is open.

from keras_transformer.backend.tf.tracing import in_xla, traced_once

Flat = Sequence[tf.Tensor]

_AT_ONCE = 2  # Blocks in flight. Each holds its scores, and one op alone leaves cores idle.
_ZEROS = tf.UnconnectedGradients.ZERO


def is_recording() -> bool:
    return record.could_possibly_record()


def recomputed(function: Callable[..., list[tf.Tensor]], tensors: Flat) -> list[tf.Tensor]:
    """Not `tf.recompute_grad`: XLA merges its two runs into one, and saves no memory."""

    @tf.custom_gradient
    def run(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        def gradients(*upstream: tf.Tensor) -> list[tf.Tensor]:
            dense = list(map(tf.convert_to_tensor, upstream))
            again = _only_after(dense[0], inputs)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(again)
                outputs = function(*again)
            return tape.gradient(outputs, again, dense, _ZEROS)

        with record.stop_recording():
            return function(*inputs), gradients

    return run(*map(tf.convert_to_tensor, tensors))


def _only_after(event: tf.Tensor, tensors: Flat) -> list[tf.Tensor]:
    """Else the second run would begin as early as the first, or be taken for the same."""
    if in_xla():
        from tensorflow.compiler.tf2xla.python import xla

        return xla.optimization_barrier(event, *tensors)[1:]
    with tf.control_dependencies([event]):
        return [tf.identity(x) for x in tensors]


def map_blocks(block: Any, shape: Any, operands: Flat, context: Any, gradient: bool) -> tf.Tensor:
    @tf.custom_gradient
    def run(*whole: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            return _shared(
                _backward, block, shape[0], whole, context, tf.convert_to_tensor(upstream)
            )

        with record.stop_recording():
            return _shared(_forward, block, shape, whole, context), gradients

    return run(*operands) if gradient else _shared(_forward, block, shape, operands, context)


def _shared(function: Any, *arguments: Any) -> Any:
    """All the layers of a model call one trace of the loop, which keeps their graph small."""
    if tf.executing_eagerly():
        return function.python_function(*arguments)
    return function.get_concrete_function(*arguments)(*arguments)


def _cut(operands: Flat, indices: Flat) -> list[tf.Tensor]:
    return [tf.gather(x, at, axis=2) for x, at in zip(operands, indices, strict=True)]


def _loop(body: Callable[[tf.Tensor, Any], Any], count: Any, start: Any) -> Any:
    return tf.while_loop(
        lambda number, _: number < count,
        lambda number, state: (number + 1, body(number, state)),
        (0, start),
        parallel_iterations=_AT_ONCE,
        maximum_iterations=count,
    )[1]


@traced_once(by_shape=True)
def _forward(block: Any, shape: Any, operands: Flat, context: Any) -> tf.Tensor:
    """A `TensorArray` could not stack no blocks: it takes no shape that is known only now."""
    count, *each = shape
    kind = {"element_shape": each, "element_dtype": operands[0].dtype}

    def add_block(number: tf.Tensor, results: tf.Tensor) -> tf.Tensor:
        result = block(number, lambda at: _cut(operands, at), context)
        return tf.raw_ops.TensorListSetItem(input_handle=results, index=number, item=result)

    results = _loop(add_block, count, tf.raw_ops.TensorListReserve(num_elements=count, **kind))
    return tf.raw_ops.TensorListStack(input_handle=results, **kind)


@traced_once(by_shape=True)
def _backward(
    block: Any, count: Any, operands: Flat, context: Any, upstream: tf.Tensor
) -> list[tf.Tensor]:
    """The sums have their positions first. A block's part is then added in place, at its own
    cost, so a window's time stays linear.
    """
    if in_xla():  # It compiles the loop even for no blocks, and cannot index an empty tensor.
        upstream = tf.pad(upstream, [[0, 1], *[[0, 0]] * 4])

    def add_block(number: tf.Tensor, sums: Flat) -> Flat:
        places: list[tf.Tensor] = []
        pieces: list[tf.Tensor] = []

        def cut(indices: Flat) -> list[tf.Tensor]:
            places.extend(at[:, None] for at in indices)
            pieces.extend(_cut(operands, indices))
            tape.watch(pieces)
            return pieces

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            result = block(number, cut, context)
        parts = map(_positions_first, tape.gradient(result, pieces, upstream[number], _ZEROS))
        return list(map(tf.tensor_scatter_nd_add, sums, places, parts))

    def summed() -> list[tf.Tensor]:
        sums = _loop(add_block, count, [tf.zeros_like(_positions_first(x)) for x in operands])
        return [tf.transpose(x, (1, 2, 0, 3)) for x in sums]

    if isinstance(count, int):
        return summed()
    return tf.cond(count > 0, summed, lambda: list(map(tf.zeros_like, operands)))


def _positions_first(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, (2, 0, 1, 3))
