"""Continues a sequence of floats by feeding a model's last output back."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor, is_float
from keras_transformer.decoding.replay.graph import Graph, symbolic_mask
from keras_transformer.decoding.replay.nested import opened
from keras_transformer.decoding.replay.probe import mixes_positions
from keras_transformer.decoding.replay.step import CachedStep
from keras_transformer.decoding.search.opening import MOST_IN_A_PASS
from keras_transformer.errors import cause
from keras_transformer.layers.protocol import Decoding

Source = dict[str, Tensor]

_TRIAL_STEPS = 3


def with_cache(graph: Graph, source: Source, target: Tensor, steps: int) -> Tensor:
    batch, time, features = ops.shape(target)
    step = CachedStep(graph, source, Decoding(batch, 1, time + steps))

    def advance(state: Any) -> Any:
        count, last, cache, outputs = state
        outputs = loops.append(outputs, last[:, None], count, axis=1)
        return count + 1, *step(last, time + count, cache), outputs

    empty = loops.empty_history([batch, None, features], steps, "float32")
    start = (ops.zeros((), "int32"), *_read(step, target), empty)
    count, last, _, outputs = loops.while_loop(lambda state: state[0] < steps - 1, advance, start)
    return ops.reshape(loops.append(outputs, last[:, None], count, 1), (batch, steps, features))


def _read(step: CachedStep, target: Tensor) -> tuple[Tensor, Any]:
    """The output at the target's last position, and the cache."""
    batch, time, features = ops.shape(target)

    def one_pass(state: Any) -> Any:
        index, _, cache = state
        if not step.can_read:
            return index + 1, *step(ops.take(target, index, axis=1), index, cache)
        count = time if loops.fixed_shapes() else ops.minimum(time - index, MOST_IN_A_PASS)
        piece = ops.take(target, index + ops.arange(count, dtype="int32"), axis=1)
        rows, cache = step.read(piece, index, cache, scored=True)
        return index + count, ops.reshape(rows, (batch, count, features))[:, -1], cache

    start = (ops.zeros((), "int32"), ops.zeros((batch, features), "float32"), step.empty_cache)
    return loops.while_loop(lambda state: state[0] < time, one_pass, start)[1:]


def without_cache(graph: Graph, source: Source, target: Tensor, steps: int) -> Tensor:
    """Right for any graph, also one that looks ahead, since it never sees an empty slot."""
    encoded, (batch, _, features) = graph.encode(source), ops.shape(target)

    def extended(outputs: Tensor) -> Tensor:
        sequence = ops.concatenate([target, ops.cast(outputs, target.dtype)], axis=1)
        last = graph.decode(encoded, sequence)[id(graph.logits)][:, -1:]
        return ops.concatenate([outputs, ops.cast(last, "float32")], axis=1)

    outputs = ops.zeros((batch, 0, features), "float32")
    if loops.fixed_shapes():  # Each length is then a graph of its own.
        for _ in range(steps):
            outputs = extended(outputs)
        return outputs
    # It counts, since Grappler folds a loop that only watches a length into its empty start.
    start = (ops.zeros((), "int32"), outputs)
    _, outputs = loops.while_loop(
        lambda x: x[0] < steps, lambda x: (x[0] + 1, extended(x[1])), start
    )
    return ops.reshape(outputs, (batch, steps, features))


def why_not_cacheable(model: keras.Model, outline: Graph, graph: Graph) -> str | None:
    """None if `graph`, with a cache, continues random input as the model's `outline` does.

    The trial moves every weight, so that its verdict still holds after any training.
    """
    for call in graph.target_calls:
        if mixes_positions(call.operation):
            return f"layer '{call.name}' mixes positions and has no `start_decoding`"
        if any(x.dtype == "bool" or symbolic_mask(x) is not None for x in call.outputs):
            return f"layer '{call.name}' masks the target"
    rng = np.random.default_rng(0)
    source = {name: _random(spec, rng) for name, spec in graph.inputs.items()}
    arguments = source, source.pop("target")[:, :_TRIAL_STEPS], _TRIAL_STEPS
    moved = [(w, w + rng.normal(0, 0.05, w.shape).astype(w.dtype)) for w in _learned(model)]
    try:
        with loops.eager_scope(), keras.StatelessScope(moved, initialize_variables=False):
            found = ops.convert_to_numpy(with_cache(opened(outline), *arguments))
            expected = ops.convert_to_numpy(without_cache(outline, *arguments))
    except Exception as error:  # Any layer may fail in any way on a single position.
        return cause(error)
    halves = {x.dtype for call in graph.calls for x in call.outputs} & {"float16", "bfloat16"}
    close = np.abs(found - expected).max() <= (0.1 if halves else 1e-3) * np.abs(expected).max()
    return None if close else "a layer gives another result position by position"


def _learned(model: keras.Model) -> list[keras.Variable]:
    """Frozen ones too, which may be thawed. Not a variance, which must stay above zero."""
    return [w for w in model.weights if is_float(w) and "variance" not in w.name]


def _random(spec: keras.KerasTensor, rng: np.random.Generator) -> Tensor:
    shape = (2, *(size or 16 for size in spec.shape[1:]))
    values = rng.normal(size=shape) if is_float(spec) and len(shape) > 2 else np.ones(shape)
    return ops.convert_to_tensor(values.astype(spec.dtype))
