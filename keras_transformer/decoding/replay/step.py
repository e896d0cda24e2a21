"""From a model's graph to the step that search runs on.

Search knows no model, only `step(tokens[rows], index, cache) -> (logits[rows, vocab], cache)`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_transformer.backend.tensors import Tensor, is_float
from keras_transformer.decoding.replay.graph import Call, Graph, Values
from keras_transformer.layers.masks import mask_of
from keras_transformer.layers.protocol import Decoding, NotCacheable, Span

Step = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
FullPass = Callable[[dict[str, Tensor]], Callable[[Tensor], Tensor]]  # source -> target -> logits
_CallStep = Callable[[Values, Tensor, Any], Any]  # Records its outputs, and returns its cache.

_LEAST_PROBABILITY = 1e-37  # Zero has no logarithm, and float32 ends just below this.


class CachedStep:
    """Runs the source's calls once, and the target's on one position at a time."""

    def __init__(
        self, graph: Graph, source: dict[str, Tensor], decoding: Decoding, take_log: bool = False
    ) -> None:
        encoded = graph.encode(source)
        started = [_start(call, encoded, decoding) for call in graph.target_calls]
        self._graph, self._decoding, self._take_log = graph, decoding, take_log
        self._span_at: Callable[[Tensor], Span | None] = lambda index: None
        self._steps = [step for step, _ in started]
        self.empty_cache = tuple(cache for _, cache in started)
        self.narrow, self.within = decoding._narrow, decoding._within
        self.can_narrow = all(_can_narrow(call, encoded) for call in graph.target_calls)

    def values(self, tokens: Tensor, index: Tensor, cache: Any) -> tuple[Values, Any]:
        """Every target-side tensor at position `index`."""
        return self._run(self._steps, tokens[:, None], index, cache, self._span_at(index))

    def _run(
        self, steps: list[_CallStep], target: Tensor, index: Tensor, cache: Any, span: Span | None
    ) -> tuple[Values, Any]:
        values = {id(self._graph.target): ops.cast(target, self._graph.target.dtype)}
        with self._decoding._over(span):
            new = tuple(step(values, index, own) for step, own in zip(steps, cache, strict=False))
        return values, (*new, *cache[len(steps) :])

    def __call__(self, tokens: Tensor, index: Tensor, cache: Any) -> tuple[Tensor, Any]:
        values, cache = self.values(tokens, index, cache)
        return _as_rows(logits_in(values, self._graph, self._take_log)), cache

    def read(self, tokens: Tensor, index: Tensor, cache: Any, scored: bool) -> tuple[Tensor, Any]:
        """Runs `[batch, time]` tokens, from position `index` on, in one pass.

        The cache has one row for each sentence. Only if `scored` are there logits, as
        `[batch * time, vocab]`; otherwise the calls after the last cache are not run at all.
        """
        time = ops.shape(tokens)[1]
        positions = index + ops.arange(time, dtype="int32")
        offsets = self._decoding.slots(index + time - 1)[None] - positions[:, None]
        needed = max((at + 1 for at, own in enumerate(cache) if tree.flatten(own)), default=0)
        steps = self._steps if scored else self._steps[:needed]
        values, cache = self._run(steps, tokens, index, cache, Span(positions, offsets, time))
        return _as_rows(logits_in(values, self._graph, self._take_log)) if scored else None, cache

    def leave_gaps(self, counts: Tensor, end: Tensor) -> None:
        """Of the `end` slots that were read, later steps see only each sentence's first `counts`.

        `index` goes on from `end` in all rows, and each row's position from its own count.
        """
        decoding = self._decoding
        held = decoding._per_sentence(counts[:, None] + ops.zeros((1, decoding.width), "int32"))

        def span_at(index: Tensor) -> Span:
            counts, slots = ops.reshape(held()[0], (-1, 1)), decoding.slots(index)[None]
            positions = counts + (index - end)
            after_the_prompt = ops.where(slots < end, 1, slots - index)
            return Span(positions, ops.where(slots < counts, slots - positions, after_the_prompt))

        self._span_at = span_at


class UncachedStep:
    """Runs the decoder over all the tokens so far: slow, and right for any graph."""

    def __init__(
        self, full_pass: FullPass, source: dict[str, Tensor], decoding: Decoding, pad_id: int
    ) -> None:
        self._decode = full_pass({name: _tile(x, decoding.width) for name, x in source.items()})
        self._decoding, self._pad_id = decoding, pad_id
        self.empty_cache = decoding.empty_history([None], "int32")

    def __call__(self, tokens: Tensor, index: Tensor, cache: Any) -> tuple[Tensor, Any]:
        cache = self._decoding.append(cache, ops.cast(tokens[:, None], "int32"), index, axis=1)
        target = ops.where(self._decoding.slots(index) <= index, cache, self._pad_id)
        return _as_rows(ops.take(self._decode(target), index, axis=1)), cache


def logits_in(values: Values, graph: Graph, take_log: bool) -> Tensor:
    """The graph's output; with `take_log`, for a head that gives probabilities, its logarithm."""
    output = values[id(graph.logits)]
    if not take_log:
        return output
    # On TensorFlow, Keras's softmax keeps its input, which is exact and spares two passes.
    if (logits := getattr(output, "_keras_logits", None)) is not None:
        return logits
    return ops.log(ops.maximum(ops.cast(output, "float32"), _LEAST_PROBABILITY))


def _as_rows(logits: Tensor) -> Tensor:
    return ops.cast(ops.reshape(logits, (-1, logits.shape[-1])), "float32")


def _tile(tensor: Tensor, width: int) -> Tensor:
    return tensor if width == 1 else ops.repeat(tensor, width, axis=0)


def can_read(graph: Graph) -> bool:
    """Whether `CachedStep.read` applies. A user's `start_decoding` expects one position a step."""
    operations = (call.operation for call in graph.target_calls)
    return all(_has_our_step(x) for x in operations if hasattr(x, "start_decoding"))


def _has_our_step(layer: keras.Layer) -> bool:
    return layer.start_decoding.__module__.startswith("keras_transformer.")


def _can_narrow(call: Call, encoded: Values) -> bool:
    """A user's layer may hold on to the whole batch's tensors, or to its size."""
    if hasattr(call.operation, "start_decoding"):
        return _has_our_step(call.operation)
    return not any(id(tensor) in encoded and _has_batch(tensor) for tensor in call.inputs)


def _start(call: Call, encoded: Values, decoding: Decoding) -> tuple[_CallStep, Any]:
    if not hasattr(call.operation, "start_decoding"):
        return _start_replay(call, encoded, decoding), ()
    try:
        return _start_protocol(call, encoded, decoding)
    except NotCacheable as reason:
        raise NotCacheable(f"layer '{call.name}' cannot be cached: {reason}") from None


def _start_replay(call: Call, encoded: Values, decoding: Decoding) -> _CallStep:
    """A call that treats each position alone needs no cache: it is run as it is."""
    tiled = {
        id(tensor): _tile(encoded[id(tensor)], decoding.width if _has_batch(tensor) else 1)
        for tensor in call.inputs
        if id(tensor) in encoded
    }

    def step(values: Values, index: Tensor, cache: Any) -> Any:
        values.update(tiled if decoding._time is None else encoded)
        call.run(values)
        return cache

    return step


def _has_batch(tensor: keras.KerasTensor) -> bool:
    return bool(tensor.shape) and tensor.shape[0] is None


def _start_protocol(call: Call, encoded: Values, decoding: Decoding) -> tuple[_CallStep, Any]:
    layer = call.operation
    arguments = _by_name(layer, *call.bind(encoded))
    pending = [name for name, value in arguments.items() if _holds_pending(value)]
    for name in _parameters(layer.start_decoding):  # Masks are filled in, as for `call`.
        owner = arguments.get(name.removesuffix("_mask"))
        if name.endswith("_mask") and arguments.get(name) is None and ops.is_tensor(owner):
            arguments[name] = mask_of(owner)
    layer_step, empty = _call_with(layer.start_decoding, layer, arguments, decoding)

    def step(values: Values, index: Tensor, cache: Any) -> Any:
        current = _by_name(layer, *call.bind({**encoded, **values}))
        arrived = {name: current[name] for name in pending}
        outputs, cache = _call_with(layer_step, layer, arrived, index, cache)
        call.record(outputs, values)
        return cache

    return step, empty


def _holds_pending(argument: Any) -> bool:
    return any(map(Decoding.is_pending, tree.flatten(argument)))


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _by_name(layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_parameters(layer.call), args, strict=False)), **kwargs}


def _call_with(
    function: Callable[..., Any], layer: keras.Layer, arguments: dict[str, Any], *leading: Any
) -> Any:
    """Passes those `arguments` that `function` names, cast as the layer's own call casts them."""

    def cast(item: Any) -> Any:
        if layer.autocast and ops.is_tensor(item) and is_float(item):
            return ops.cast(item, layer.compute_dtype)
        return item

    wanted = {name: arguments[name] for name in _parameters(function) if name in arguments}
    return function(*leading, **tree.map_structure(cast, wanted))
