"""From a model's graph to the step that search runs on.

Search knows no model, only `step(tokens[rows], index, cache) -> (logits[rows, vocab], cache)`.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Tensor, is_float
from keras_transformer.decoding.replay.graph import Call, Graph, Values
from keras_transformer.layers.masks import mask_of
from keras_transformer.layers.protocol import Decoding, Held, NotCacheable, Span

Step = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
FullPass = Callable[[dict[str, Tensor]], Callable[[Tensor], Tensor]]  # source -> target -> logits

_LEAST_PROBABILITY = 1e-37  # Zero has no logarithm, and float32 ends just below this.


class _Started(NamedTuple):
    """One call of the graph, ready to run on spans."""

    run: Callable[[Values, Span, Any], Any]  # Records its outputs, and returns its cache.
    empty_cache: Any
    takes_spans: bool
    holds_the_batch: bool  # Whether it needs every sentence to stay.


class CachedStep:
    """Runs the source's calls once, and the target's on one span of positions at a time.

    Attributes:
        can_read: Whether every layer takes many positions at once.
        can_narrow: Whether finished sentences may leave the batch.
        can_cut: Whether the cache holds only whole histories, with time on axis 2.
    """

    def __init__(
        self, graph: Graph, source: dict[str, Tensor], decoding: Decoding, take_log: bool = False
    ) -> None:
        encoded = graph.encode(source)
        self._calls = [_start(call, encoded, decoding) for call in graph.target_calls]
        self._graph, self._decoding, self._take_log = graph, decoding, take_log
        self._held, self._narrowed = decoding.held, dict[Held, Sequence[Tensor]]()
        self._padding: Held | None = None
        self.empty_cache = tuple(call.empty_cache for call in self._calls)
        self.can_read = all(call.takes_spans for call in self._calls)
        self.can_narrow = self.can_read and not any(call.holds_the_batch for call in self._calls)
        self.can_cut = all(map(_has_whole_histories, graph.target_calls, self.empty_cache))

    def __call__(self, tokens: Tensor, index: Tensor, cache: Any) -> tuple[Tensor, Any]:
        values, cache = self.values(tokens[:, None], index, cache)
        return _as_rows(logits_in(values, self._graph, self._take_log)), cache

    def values(self, target: Tensor, index: Tensor, cache: Any) -> tuple[Values, Any]:
        """Every target-side tensor, for the target's one position at `index`: `[rows, 1, ...]`."""
        return self._run(self._calls, target, self._span(index, self._decoding.width, 1), cache)

    def read(self, target: Tensor, index: Tensor, cache: Any, scored: bool) -> tuple[Tensor, Any]:
        """Runs `[batch, time, ...]` of the target, from slot `index` on, in one pass.

        The cache has one row for each sentence. Only if `scored` are there logits, as
        `[batch * time, vocab]`; otherwise the calls after the last cache are not run at all.
        """
        if not self.can_read:
            raise NotCacheable("a layer's step takes one position at a time")
        needed = max((at + 1 for at, own in enumerate(cache) if tree.flatten(own)), default=0)
        span = self._span(index, 1, ops.shape(target)[1])
        values, cache = self._run(self._calls[: None if scored else needed], target, span, cache)
        return _as_rows(logits_in(values, self._graph, self._take_log)) if scored else None, cache

    def pad(self, counts: Tensor) -> None:
        """From now on, each sentence's first `counts` slots are padding."""
        per_row = counts[:, None] + ops.zeros((1, self._decoding.width), "int32")
        self._padding = self._decoding.hold(per_row)

    def narrow(self, sentences: Tensor) -> None:
        """From now on, steps are given the rows of only these sentences."""
        self._narrowed = {
            held: [kernels.take(x, sentences) for x in held.tensors] for held in self._held
        }

    @contextlib.contextmanager
    def within(self, room: Any) -> Iterator[None]:
        """For steps on histories of a fixed size that have been cut to `room` positions."""
        whole = self._decoding
        self._decoding = dataclasses.replace(whole, max_length=room)
        yield
        self._decoding = whole

    def _span(self, index: Tensor, width: int, time: Any) -> Span:
        span = Span(self._decoding, index, width, time, None, self._narrowed)
        if self._padding is None:
            return span
        (per_row,) = span.take(self._padding)
        per_row = per_row if width == self._decoding.width else per_row[:, :width]
        return dataclasses.replace(span, padding=ops.reshape(per_row, (-1, 1)))

    def _run(
        self, calls: list[_Started], target: Tensor, span: Span, cache: Any
    ) -> tuple[Values, Any]:
        values = {id(self._graph.target): ops.cast(target, self._graph.target.dtype)}
        new = [call.run(values, span, own) for call, own in zip(calls, cache, strict=False)]
        return values, (*new, *cache[len(calls) :])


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


def _has_whole_histories(call: Call, cache: Any) -> bool:
    layer = call.operation
    return not tree.flatten(cache) or (
        layer.start_decoding.__module__.startswith("keras_transformer.")
        and not layer.sliding_window
    )


def _start(call: Call, encoded: Values, decoding: Decoding) -> _Started:
    if not hasattr(call.operation, "start_decoding"):
        return _start_replay(call, encoded, decoding)
    try:
        return _start_protocol(call, encoded, decoding)
    except NotCacheable as reason:
        raise NotCacheable(f"layer '{call.name}' cannot be cached: {reason}") from None


def _start_replay(call: Call, encoded: Values, decoding: Decoding) -> _Started:
    """A call that treats each position alone needs no cache: it is run as it is."""
    tiled = {id(x): _tile(encoded[id(x)], decoding.width) for x in _per_sentence(call, encoded)}

    def run(values: Values, span: Span, cache: Any) -> Any:
        values.update(encoded if span.width == 1 else encoded | tiled)
        call.run(values)
        return cache

    return _Started(run, (), takes_spans=True, holds_the_batch=bool(tiled))


def _per_sentence(call: Call, encoded: Values) -> list[keras.KerasTensor]:
    """The call's inputs that come from the source, and have a batch axis."""
    return [x for x in call.inputs if id(x) in encoded and x.shape[:1] == (None,)]


def _start_protocol(call: Call, encoded: Values, decoding: Decoding) -> _Started:
    layer, held_before = call.operation, len(decoding.held)
    arguments = _by_name(layer, *call.bind(encoded))
    pending = [name for name, value in arguments.items() if _holds_pending(value)]
    for name in _parameters(layer.start_decoding):  # Masks are filled in, as for `call`.
        owner = arguments.get(name.removesuffix("_mask"))
        if name.endswith("_mask") and arguments.get(name) is None and ops.is_tensor(owner):
            arguments[name] = mask_of(owner)
    step, empty = _call_with(layer.start_decoding, layer, arguments, decoding)
    takes_spans = getattr(step, "takes_spans", False)

    def run(values: Values, span: Span, cache: Any) -> Any:
        current = _by_name(layer, *call.bind({**encoded, **values}))
        arrived = {name: current[name] for name in pending}
        outputs, cache = _call_with(
            step, layer, arrived, span if takes_spans else span.index, cache
        )
        call.record(outputs, values)
        return cache

    keeps_its_own = bool(_per_sentence(call, encoded)) and len(decoding.held) == held_before
    return _Started(run, empty, takes_spans, holds_the_batch=keeps_its_own)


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
