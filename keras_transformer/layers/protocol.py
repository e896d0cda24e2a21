"""The protocol by which a layer joins cached decoding."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import INDEX, Tensor

LayerStep: TypeAlias = Callable[..., tuple[Tensor, Any]]


class NotCacheable(Exception):
    """Raised by `start_decoding` when this call of the layer cannot go position by position."""


@dataclasses.dataclass(frozen=True)
class Span:
    """Where a step lies, if not at `index` in every row. Only our own layers are given such steps.

    A step that reads prompts has `time` positions from `index` on, and one row for each sentence.
    The steps after it have one position again. But a short prompt has left a gap in the cache, so
    that position is the row's own, and lies before `index`.
    """

    positions: Tensor  # [time] while reading, then [rows, 1]
    # Each slot's position minus each of those: [time, slots], then [rows, slots]. It is above 0
    # for a slot that must not be seen.
    offsets: Tensor
    time: Any = None  # Only while reading.

    @functools.cached_property
    def visible(self) -> Tensor:
        return self.per_head(ops.expand_dims(ops.cast(self.offsets, INDEX) <= 0, 0))

    def per_head(self, term: Tensor) -> Tensor:
        """From `[heads, *offsets.shape]` to `[rows or 1, heads, time or 1, slots]`."""
        if self.time is not None:
            return ops.expand_dims(term, 0)
        return ops.expand_dims(ops.swapaxes(term, 0, 1), 2)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """One search, as a layer sees it.

    A target-side layer that mixes positions, or depends on them, defines

        def start_decoding(self, decoding, <the arguments of call>) -> (step, cache)
        def step(index, cache, <the pending arguments, by name>) -> (outputs, cache)

    Arguments that depend only on the source arrive computed, with one row per sentence. Those
    that depend on the target are *pending*: `start_decoding` gets a `keras.KerasTensor` in their
    place, and `step` gets their value at position `index`, as `[rows, 1, ...]`. `cache` is any
    nest of tensors with `rows` first; search reorders it as hypotheses overtake each other.

    Attributes:
        batch_size: The number of sentences.
        width: Hypotheses per sentence. Those of one sentence are adjacent rows.
        max_length: The most positions that the search can reach.
    """

    batch_size: Any
    width: int
    max_length: Any
    # What our layers hold for each sentence: for the whole batch, and for those not yet finished.
    _held: list[list[Any]] = dataclasses.field(default_factory=list, init=False, repr=False)
    # Shorter lengths than `max_length` that fixed-size histories have for the moment.
    _rooms: list[Any] = dataclasses.field(default_factory=list, init=False, repr=False)
    _spans: list[Span | None] = dataclasses.field(default_factory=list, init=False, repr=False)

    @property
    def rows(self) -> Any:
        return self.batch_size * self.width

    @staticmethod
    def is_pending(argument: Any) -> bool:
        """Whether an argument of `start_decoding` depends on the target."""
        return isinstance(argument, keras.KerasTensor)

    def empty_history(self, shape: Sequence[int | None], dtype: str) -> Tensor:
        """A cache entry of shape `[rows, *shape]`, where None marks the time axis."""
        return loops.empty_history([self.rows, *shape], self.max_length, dtype)

    def append(self, history: Tensor, new: Tensor, index: Tensor, axis: int) -> Tensor:
        """`history` with `new` at position `index` of its time axis."""
        return loops.append(history, new, index, axis)

    def slots(self, index: Tensor) -> Tensor:
        """The positions in a history after `append`. Any above `index` hold zeros: mask them."""
        return loops.slots(index, (self.max_length, *self._rooms)[-1])

    def _within(self, room: Any) -> contextlib.AbstractContextManager[None]:
        """For steps on histories that have been cut to `room` positions."""
        return _pushed(self._rooms, room)

    def _over(self, span: Span | None) -> contextlib.AbstractContextManager[None]:
        return _pushed(self._spans, span)

    @property
    def _span(self) -> Span | None:
        return self._spans[-1] if self._spans else None

    @property
    def _time(self) -> Any:
        """How many positions this step reads; None in an ordinary step."""
        return None if self._span is None else self._span.time

    def _positions(self, index: Tensor) -> Tensor:
        """Those of this step: `[1]`, or as in its `Span`."""
        return ops.reshape(index, (1,)) if self._span is None else self._span.positions

    def _as_sequences(self, rows: Tensor) -> Tensor:
        """From this step's `[positions, width]` back to `[rows, time, width]`."""
        return ops.reshape(rows, (-1, 1 if self._time is None else self._time, rows.shape[-1]))

    def _per_sentence(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        """A function that gives these `[batch, ...]` tensors for the sentences still left."""
        entry = [tensors, tensors]
        self._held.append(entry)
        return lambda: entry[1]

    def _narrow(self, sentences: Tensor) -> None:
        for entry in self._held:
            entry[1] = [None if x is None else kernels.take(x, sentences) for x in entry[0]]


@contextlib.contextmanager
def _pushed(stack: list[Any], item: Any) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()
