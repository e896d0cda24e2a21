"""The protocol by which a layer joins cached decoding. Our own layers use nothing else."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import INDEX, Tensor
from keras_transformer.layers.masks import Mask

LayerStep: TypeAlias = Callable[..., tuple[Tensor, Any]]


class NotCacheable(Exception):
    """Raised by `start_decoding` when this call of the layer cannot go position by position."""


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """Tensors with a row for each sentence, from `Decoding.hold`."""

    tensors: Sequence[Tensor]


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
        fixed_shapes: Whether histories are allocated whole, as JAX and XLA need, or grow.
    """

    batch_size: Any
    width: int
    max_length: Any
    fixed_shapes: bool = dataclasses.field(default_factory=loops.fixed_shapes)
    held: list[Held] = dataclasses.field(default_factory=list, init=False, repr=False)

    @property
    def rows(self) -> Any:
        return self.batch_size * self.width

    @staticmethod
    def is_pending(argument: Any) -> bool:
        """Whether an argument of `start_decoding` depends on the target."""
        return isinstance(argument, keras.KerasTensor)

    def empty_history(
        self, shape: Sequence[int | None], dtype: str, window: int | None = None
    ) -> Tensor:
        """A cache entry of shape `[rows, *shape]`, where None marks the time axis.

        With a `window`, it is for `Span.extend`, and holds only what the next position can see.
        """
        room = self.max_length if window is None else loops.least(window - 1, self.max_length)
        return loops.empty_history([self.rows, *shape], room, dtype, self.fixed_shapes)

    def append(self, history: Tensor, new: Tensor, index: Tensor, axis: int) -> Tensor:
        """`history` with `new` at position `index` of its time axis."""
        return loops.append(history, new, index, axis, self.fixed_shapes)

    def slots(self, index: Tensor) -> Tensor:
        """The positions in a history after `append`. Any above `index` hold zeros: mask them."""
        return loops.slots(index, self.max_length, self.fixed_shapes)

    def takes_spans(self, step: LayerStep) -> LayerStep:
        """Marks a step whose first argument is a `Span`, and that takes `[rows, time, ...]`.

        If all of a model's steps do, it reads a prompt in one pass, and sentences leave the batch
        as they finish. The marked step may still be called with an index.
        """

        @functools.wraps(step)
        def marked(at: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
            return step(at if isinstance(at, Span) else Span(self, at, self.width), *args, **kwargs)

        vars(marked)["takes_spans"] = True
        return marked

    def hold(self, *tensors: Tensor) -> Held:
        """Keeps tensors with a row for each sentence, for a step that takes spans: `Span.take`."""
        self.held.append(Held(tensors))
        return self.held[-1]


@dataclasses.dataclass(frozen=True)
class Span:
    """The slots that one step fills: one while searching, and many while a prompt is read.

    Prompts of unequal lengths end together, so a short one begins with padding:

        slot        0   1   2   3
        row 0      <s>  a   b   c      positions 0 1 2 3
        row 1       .   .  <s>  e      positions . . 0 1

    Attributes:
        index: The first slot.
        width: Rows per sentence. A prompt is read once, for all of its hypotheses.
        time: The number of slots.
        padding: `[rows, 1]`, the slots before each row's first position; None if there are none.
    """

    decoding: Decoding
    index: Tensor
    width: int
    time: Any = 1
    padding: Tensor = None
    narrowed: Mapping[Held, Sequence[Tensor]] = dataclasses.field(default_factory=dict)

    @property
    def is_single(self) -> bool:
        return isinstance(self.time, int) and self.time == 1

    @functools.cached_property
    def slots(self) -> Tensor:
        """`[time]`: those of this step."""
        first = ops.reshape(self.index, (1,))
        return first if self.is_single else first + ops.arange(self.time, dtype="int32")

    @functools.cached_property
    def positions(self) -> Tensor:
        """`[rows or 1, time]`: each row's own count of its tokens. It is below 0 on padding."""
        slots = ops.expand_dims(self.slots, 0)
        return slots if self.padding is None else slots - self.padding

    @property
    def all_slots(self) -> Tensor:
        """Those of a history without a window, once this step has extended it."""
        return self.decoding.slots(self.index if self.is_single else self.index + self.time - 1)

    def extend(
        self, history: Tensor, new: Tensor, axis: int, window: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """`history` followed by this step's `new` entries, and what of that later steps need."""
        fixed = self.decoding.fixed_shapes
        if window is not None:
            whole = ops.concatenate([history, new], axis)
            length = ops.shape(whole)[axis]
            first = self.time if fixed else ops.maximum(length - (window - 1), 0)
            return whole, whole[(*[slice(None)] * axis, slice(first, None))]
        index = self.index
        if fixed and not self.is_single:  # A first pass of a fixed length may begin before slot 0.
            new, index = ops.roll(new, ops.minimum(index, 0), axis), ops.maximum(index, 0)
        whole = self.decoding.append(history, new, index, axis)
        return whole, whole

    def slots_in(self, extended: Tensor, axis: int, window: int | None = None) -> Tensor:
        """The slot of each entry of a history that this step has extended."""
        if window is None:
            return self.all_slots
        length = ops.shape(extended)[axis]
        return ops.arange(length, dtype="int32") + (self.index + self.time - length)

    def visible(self, slots: Tensor, window: int | None = None) -> Tensor:
        """`[rows or 1, 1, time or 1, slots]`: which of them each position may see; None for all."""
        fixed, real = self.decoding.fixed_shapes, None
        slots = ops.cast(slots, INDEX)
        if self.padding is not None or (fixed and window):
            first = ops.zeros((1, 1), INDEX) if self.padding is None else self.padding
            real = (slots >= ops.cast(first, INDEX))[:, None, None]
        if self.is_single and not fixed:  # The history holds nothing later, and nothing too old.
            return real
        return Mask(real, causal=True, window=window).visible(ops.cast(self.slots, INDEX), slots)

    def take(self, held: Held) -> Sequence[Tensor]:
        """Those tensors, for the sentences that are still in the batch."""
        return self.narrowed.get(held, held.tensors)

    def by_sentence(self, tensor: Tensor) -> Tensor:
        """From `[rows, ...]` to `[sentences, width, ...]`, over which held tensors broadcast."""
        if self.width == 1:
            return ops.expand_dims(tensor, 1)
        return ops.reshape(tensor, (-1, self.width, *tensor.shape[1:]))
