"""Decoding loops whose state gains one position a step.

TensorFlow and PyTorch let that state grow, so a step costs what the length reached costs. JAX
and XLA need fixed shapes, so there it is allocated whole and filled in.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras import ops, tree

from keras_transformer.backend.tensors import NAME, Tensor, is_traced

State = TypeVar("State")

FIXED_SHAPES = NAME == "jax"


def fixed_shapes() -> bool:
    """Whether the code that is running, or being traced, may not change a shape in a loop."""
    if NAME != "tensorflow":
        return FIXED_SHAPES
    from keras_transformer.backend.tf.tracing import in_xla

    return in_xla()


def least(first: Any, second: Any) -> Any:
    """Of two sizes. JAX needs it as a plain number, and TensorFlow may know it only as it runs."""
    known = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if known else ops.minimum(first, second)


def empty_history(shape: Sequence[Any], capacity: Any, dtype: str, fixed: bool = False) -> Tensor:
    """A history with no positions yet. `shape` holds None on the time axis.

    Here and below, `fixed` asks for fixed shapes even where the backend does not need them.
    """
    length = capacity if fixed or fixed_shapes() else 0
    return ops.zeros([length if size is None else size for size in shape], dtype)


def append(history: Tensor, new: Tensor, index: Tensor, axis: int, fixed: bool = False) -> Tensor:
    """`history` with the positions that `new` has on `axis`, from position `index` on."""
    if not (fixed or fixed_shapes()):
        return ops.concatenate([history, new], axis)
    start = [index if dim == axis % len(new.shape) else 0 for dim in range(len(new.shape))]
    return ops.slice_update(history, start, new)


def slots(index: Tensor, capacity: Any, fixed: bool = False) -> Tensor:
    """The positions on a history's time axis, once position `index` has been appended."""
    return ops.arange(capacity if fixed or fixed_shapes() else index + 1, dtype="int32")


def while_loop(
    keep_going: Callable[[State], Tensor],
    advance: Callable[[State], State],
    state: State,
    shrinks: bool = False,
) -> State:
    """Advances a nested state. An axis that starts empty may grow; the first, if it `shrinks`."""
    if NAME == "jax":
        import jax

        return jax.lax.while_loop(keep_going, advance, state)
    if NAME == "tensorflow" and any(map(is_traced, tree.flatten(state))):
        from keras_transformer.backend.tf.loops import graph_loop

        nested = functools.partial(tree.pack_sequence_as, state)
        return nested(
            graph_loop(
                lambda flat: keep_going(nested(flat)),
                lambda flat: tree.flatten(advance(nested(flat))),
                tree.flatten(state),
                shrinks,
                fixed_shapes(),
            )
        )
    while keep_going(state):
        state = advance(state)
    return state


def compile_inference(function: Callable[[Any], Any], model: keras.Model) -> Callable[[Any], Any]:
    """Compiles a function of nested tensors that reads, and never writes, `model`'s variables."""
    if NAME == "tensorflow":
        return _TensorFlowFunction(function)
    if NAME == "jax":
        return _jax_function(function, model)
    import torch

    return torch.no_grad()(function)


def compile_in_steps(
    begin: Callable[[Any], tuple[Any, Callable[[Any], Any]]], model: keras.Model
) -> Callable[[Any], Iterator[Any]]:
    """Compiles a loop that Python drives, and that goes on for as long as it is iterated.

    `begin(inputs)` gives a state and `advance(state) -> (state, report)`, which may use whatever
    `begin` has computed. The result is a function from inputs to the reports.
    """
    if NAME == "tensorflow":
        from keras_transformer.backend.tf.loops import Resumable

        started: Callable[[Any], Any] = Resumable(begin, _TensorFlowFunction)
    elif NAME == "jax":
        started = _jax_resumable(begin, model)
    else:
        started = compile_inference(begin, model)

    def reports(inputs: Any) -> Iterator[Any]:
        state, advance = started(inputs)
        advance = compile_inference(advance, model) if NAME == "torch" else advance
        while True:
            state, report = advance(state)
            yield report

    return reports


def _jax_resumable(begin: Callable[[Any], Any], model: keras.Model) -> Callable[[Any], Any]:
    import jax

    def closure_as_data(inputs: Any) -> Any:
        state, advance = begin(inputs)
        traced, shapes = jax.make_jaxpr(advance, return_shape=True)(state)
        program, layout = traced.jaxpr, jax.tree.structure(shapes)

        def run(captured: list[Tensor], state: Any) -> Any:
            return layout.unflatten(jax.core.eval_jaxpr(program, captured, *jax.tree.leaves(state)))

        return state, jax.tree_util.Partial(jax.jit(run), traced.consts)

    return _jax_function(closure_as_data, model)


class _TensorFlowFunction:
    """A `tf.function` that is traced once, for any batch size and length."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._traced: dict[str, Any] = {}

    def __call__(self, inputs: Any) -> Any:
        import tensorflow as tf

        def relaxed(tensor: Tensor) -> Any:
            leading = min(2, len(tensor.shape))  # batch and time
            return tf.TensorSpec([None] * leading + list(tensor.shape[leading:]), tensor.dtype)

        signature = tree.map_structure(relaxed, inputs)
        key = repr(signature)
        if key not in self._traced:
            self._traced[key] = tf.function(self._function, [signature], autograph=False)
        return self._traced[key](inputs)


def _jax_function(function: Callable[[Any], Any], model: keras.Model) -> Callable[[Any], Any]:
    import jax

    # Weights go in as arguments: captured, they would be frozen at their first values.
    @jax.jit
    def stateless(values: list[Tensor], inputs: Any) -> Any:
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            return function(inputs)

    return lambda inputs: stateless([variable.value for variable in model.variables], inputs)


def eager_scope() -> contextlib.AbstractContextManager[Any]:
    """Runs code at once and without gradients, even in the middle of tracing a `tf.function`."""
    if NAME == "tensorflow":
        import tensorflow as tf

        return tf.init_scope()
    if NAME == "torch":
        import torch

        return torch.no_grad()
    return contextlib.nullcontext()


def in_pieces(function: Callable[[Any], Any], batch: Any, sizes: Tensor, *most: int) -> Any:
    """Only where graphs are dynamic. See `tf.loops.in_pieces`."""
    from keras_transformer.backend.tf import loops

    return loops.in_pieces(function, batch, sizes, *most)


def check_shapes(function: Callable[..., Any], *arguments: Any) -> None:
    """Raises if TensorFlow can tell from these arguments' shapes that the call must fail.

    Running it does not always tell. Given an input that is one short of a convolution's window,
    oneDNN raises no error, and returns stale memory in the input's shape.
    """
    if NAME == "tensorflow":
        import tensorflow as tf

        def run(*tensors: Any) -> None:  # What it returns need not be tensors.
            function(*tensors)

        tf.function(run, autograph=False).get_concrete_function(*arguments)
