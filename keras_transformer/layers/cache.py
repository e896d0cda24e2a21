"""What attention remembers while it decodes: the keys and values of the target, or of the source.

Each kind gives a step the arguments of `attend`, for one position or for many.
"""

from typing import Any

from keras import ops

from keras_transformer.backend.tensors import HIDDEN, Tensor
from keras_transformer.layers.heads import Heads
from keras_transformer.layers.masks import Mask, along
from keras_transformer.layers.positions import positions_of
from keras_transformer.layers.protocol import Decoding, NotCacheable, Span

Operands = tuple[Tensor, ...]

_TIME = 2  # In `[rows, groups, time, dim]`.


class TargetMemory:
    """Each step adds its keys and values to the cache, and attends to what is there.

    Search reorders that cache at each step. Leaving it in place, with back-pointers as a mask,
    makes attention 2 to 7 times as slow. Reordering and growing it in one copy is slower too.
    """

    def __init__(self, decoding: Decoding, heads: Heads, window: int | None) -> None:
        self._heads, self._window = heads, window
        shapes = [(heads.groups, None, dim) for dim in (heads.key_dim, heads.value_dim)]
        self.empty_cache = tuple(decoding.empty_history(x, heads.dtype, window) for x in shapes)

    def operands(
        self, span: Span, cache: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor
    ) -> tuple[Operands, Any]:
        key, window = value if key is None else key, self._window
        queries, *new = self._heads.split(query, key, value, span.positions, span.positions)
        keys, kept_keys = span.extend(cache[0], new[0], _TIME, window)
        values, kept_values = span.extend(cache[1], new[1], _TIME, window)
        slots = span.slots_in(keys, _TIME, window)
        term = along(bias, ops.maximum(slots, 0), axis=3) if window else bias
        if (visible := span.visible(slots, window)) is not None:
            term = ops.where(visible, 0.0 if term is None else ops.cast(term, "float32"), HIDDEN)
        return (queries, keys, values, term), (kept_keys, kept_values)


class SourceMemory:
    """Worked out once for each sentence, and broadcast over its hypotheses, so never tiled."""

    empty_cache = ()

    def __init__(
        self, decoding: Decoding, heads: Heads, key: Tensor, value: Tensor, mask: Mask, bias: Tensor
    ) -> None:
        keys, values = heads.keys(key, positions_of(key)), heads.values(value)
        term, sighted = mask.terms(None, None, bias)
        if sighted is not None and sighted.shape[1] == 1:  # All heads alike: no step need apply it.
            values, sighted = values * ops.cast(sighted, values.dtype), None

        def per_sentence(x: Tensor) -> Tensor:  # A mask may have one row for the whole batch.
            whole = (decoding.batch_size, *ops.shape(x)[1:])
            return ops.expand_dims(ops.broadcast_to(x, whole), 1)

        given = [x for x in (keys, values, term, sighted) if x is not None]
        self._heads, self._held = heads, decoding.hold(*map(per_sentence, given))

    def operands(self, span: Span, cache: Any, query: Tensor, *_: Tensor) -> tuple[Operands, Any]:
        queries = span.by_sentence(self._heads.queries(query, span.positions))
        return (queries, *span.take(self._held)), cache


def check_cacheable(
    layer: Any,
    query: Tensor,
    value: Tensor,
    key: Tensor,
    mask: Tensor,
    bias: Tensor,
    causal: bool,
    returns_scores: bool,
) -> None:
    pending = Decoding.is_pending
    over_target = pending(value)
    if not pending(query) or pending(key) != over_target:
        raise NotCacheable("its queries, keys and values mix source and target")
    if returns_scores:
        raise NotCacheable("it returns its scores")
    if len(query.shape) > 3:
        raise NotCacheable("its queries have further axes")
    if causal != over_target:
        raise NotCacheable("only attention over the target, and all of that, must be causal")
    if mask is not None and (over_target or pending(mask)):
        raise NotCacheable("its `attention_mask` depends on the target's positions")
    if not over_target and (layer.sliding_window or pending(bias)):
        raise NotCacheable("its window or its bias over the source depends on the target")
