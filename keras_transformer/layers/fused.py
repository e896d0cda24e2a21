"""Attention by the fused kernel of JAX or PyTorch, which on a GPU never writes the scores out."""

from collections.abc import Sequence

from keras import ops

from keras_transformer.backend.tensors import Tensor, has_fused_attention
from keras_transformer.layers.masks import Mask, all_of, zero_if_blind
from keras_transformer.layers.positions import positions_of

_LEAST_HALF = -3e4  # The kernels take a bias in the compute dtype.


def can_fuse(heads: Sequence[Tensor], mask: Mask, dropout: float) -> bool:
    """A kernel would not skip what lies outside a window, as blocks do."""
    same_width = heads[1].shape[-1] == heads[2].shape[-1]
    return has_fused_attention(heads[0].dtype) and same_width and not (dropout or mask.window)


def attend_fused(heads: Sequence[Tensor], mask: Mask, bias: Tensor) -> Tensor:
    """The fastest kernels take no bias, so causality goes as a flag, and padding as one row."""
    queries, keys, _ = heads
    rows, columns = positions_of(queries, axis=2), positions_of(keys, axis=2)
    if bias is not None or mask.explicit is not None:
        term, sighted = mask.terms(rows, columns, bias)
        whole = (*ops.shape(queries)[:3], ops.shape(keys)[2])
        term = ops.broadcast_to(ops.cast(ops.maximum(term, _LEAST_HALF), queries.dtype), whole)
        return zero_if_blind(_kernel(heads, bias=term), sighted)
    if mask.hides_nothing:
        return _kernel(heads)
    outputs = _kernel(heads, mask=mask.padding, is_causal=mask.causal)
    spoiled = _sees_any(all_of(ops.isnan(mask.spoiled), mask.padding), mask, rows)
    outputs = ops.where(spoiled, float("nan"), outputs)
    if mask.padding is None:
        return outputs
    return ops.where(_sees_any(mask.padding, mask, rows), outputs, 0)


def _kernel(heads: Sequence[Tensor], **options: object) -> Tensor:
    by_position = (ops.swapaxes(x, 1, 2) for x in heads)
    outputs = ops.dot_product_attention(*by_position, scale=1.0, **options)
    return ops.swapaxes(ops.cast(outputs, heads[0].dtype), 1, 2)


def _sees_any(keys: Tensor, mask: Mask, queries: Tensor) -> Tensor:
    """`[batch, 1, queries or 1, 1]`: whether a query's reach holds any of these keys."""
    found = ops.any(keys, axis=-1, keepdims=True)
    if not mask.causal:
        return found
    first = ops.argmax(ops.cast(keys, "int32"), axis=-1, keepdims=True)
    return ops.logical_and(found, first <= queries[:, None])
