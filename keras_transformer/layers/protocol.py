"""The protocol by which a layer joins cached decoding."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import Tensor

LayerStep: TypeAlias = Callable[..., tuple[Tensor, Any]]


class NotCacheable(Exception):
    """Raised by `start_decoding` when this call of the layer cannot go position by position."""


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

    @contextlib.contextmanager
    def _within(self, room: Any) -> Iterator[None]:
        """For steps on histories that have been cut to `room` positions."""
        self._rooms.append(room)
        try:
            yield
        finally:
            self._rooms.pop()

    def _per_sentence(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        """A function that gives these `[batch, ...]` tensors for the sentences still left."""
        entry = [tensors, tensors]
        self._held.append(entry)
        return lambda: entry[1]

    def _narrow(self, sentences: Tensor) -> None:
        for entry in self._held:
            entry[1] = [None if x is None else kernels.take(x, sentences) for x in entry[0]]
