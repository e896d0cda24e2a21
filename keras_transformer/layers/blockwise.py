"""Attention over long sequences, in memory that grows with their length and not with its square.

Each query's softmax is its own, so a block of queries gives exactly its rows of the whole result.
Blocks run one after another, and the gradient computes each one's weights again. A block reads
only the keys that a causal mask or a window can leave it:

        all keys          causal           window
        # # # #           # . . .          # # . .
        # # # #           # # . .          # # # .
        # # # #           # # # .          . # # #
        # # # #           # # # #          . . # #
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.recompute import Cut, map_blocks, may_be_differentiated
from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers.masks import Mask, along
from keras_transformer.layers.positions import positions_of

BLOCK = 256  # The most queries in a block.
LONG = 512  # Up to this many queries, keeping their weights is faster than computing them twice.

_SEED_STRIDE = 1_000_003  # Between blocks, each of which needs a dropout mask of its own.

Formula = Callable[..., tuple[Tensor, Tensor]]  # `attention.attend`


class _Plan(NamedTuple):
    formula: Formula
    mask: Mask
    rate: float
    seed: Tensor
    size: Any  # The queries in a block.
    lengths: Sequence[Any]  # Of each operand.
    fixed_shapes: bool


def attend_by_length(
    formula: Formula,
    heads: Sequence[Tensor],
    mask: Mask,
    bias: Tensor,
    dropout: tuple[float, Tensor],
    training: bool | None,
) -> Tensor:
    """The outputs of `formula` on the queries, keys and values in `heads`."""
    queries, keys, values = heads
    batch, num_heads, length, _ = ops.shape(queries)
    differentiated = may_be_differentiated(training)

    def whole(count: Any = None) -> Tensor:
        """For all queries, or for the first `count`."""
        first, explicit, own_bias = (_first(count, x) for x in (queries, mask.explicit, bias))
        rows, columns = positions_of(first, axis=2), positions_of(keys, axis=2)
        terms = mask._replace(explicit=explicit).terms(rows, columns, own_bias)
        return formula(first, keys, values, *terms, *dropout)[0]

    def in_blocks(count: Any = length) -> Tensor:
        """For all queries, or with a `count` of 0 for none."""
        operands = [ops.broadcast_to(x, (batch, *ops.shape(x)[1:])) for x in heads]
        operands += [] if bias is None else [bias]
        blocks, size, dim = -(-count // BLOCK), _even_size(length), values.shape[-1]
        lengths = [ops.shape(x)[2] for x in operands]
        plan = _Plan(formula, mask, *dropout, size, lengths, loops.fixed_shapes())
        shape = (blocks, batch, num_heads, size, dim)
        stacked = map_blocks(_block, shape, operands, plan, differentiated)
        joined = ops.transpose(stacked, (1, 2, 0, 3, 4))
        return ops.reshape(joined, (batch, num_heads, blocks * size, dim))[:, :, :count]

    if isinstance(length, int):
        return in_blocks() if length > LONG else whole()
    if not ops.is_tensor(length):  # JAX's symbol for any length, which cannot be compared.
        return whole()
    if not differentiated:
        return ops.cond(length > LONG, in_blocks, whole)
    # XLA cannot compile the gradient of that choice. So both ways run, one of them on no queries.
    long = ops.where(length > LONG, length, 0)
    return ops.concatenate([whole(length - long), in_blocks(long)], axis=2)


def _even_size(length: Any) -> Any:
    """That of the fewest equal blocks which cover the length."""
    return (length - 1) // (abs(length - 1) // BLOCK + 1) + 1


def _first(count: Any, by_query: Tensor) -> Tensor:
    return by_query if count is None or by_query is None else by_query[:, :, :count]


def _block(number: Any, cut: Cut, plan: _Plan) -> Tensor:
    first = ops.cast(number, "int32") * plan.size
    rows = ops.minimum(first + _range(plan.size), plan.lengths[0] - 1)  # The last may repeat.
    columns = _columns(first, plan)
    bias_rows = [ops.minimum(rows, length - 1) for length in plan.lengths[3:]]
    queries, keys, values, *bias = cut([rows, columns, columns, *bias_rows])
    own_bias = along(bias[0], columns, 3) if bias else None
    terms = plan.mask.cut(rows, columns).terms(rows, columns, own_bias)
    seed = plan.seed
    if seed is not None:
        seed += ops.array([_SEED_STRIDE, 0], seed.dtype) * ops.cast(number, seed.dtype)
    return plan.formula(queries, keys, values, *terms, plan.rate, seed, kernels.long_matmul)[0]


def _columns(first: Any, plan: _Plan) -> Tensor:
    """The keys that the queries from `first` on may see."""
    total, window = plan.lengths[1], plan.mask.window
    before = window - 1 if window else total + plan.lengths[0]
    after = 0 if plan.mask.causal else before
    if plan.fixed_shapes:  # Every block takes as many keys as any needs.
        count = loops.least(before + plan.size + after, total)
        return ops.clip(first - before, 0, total - count) + _range(count)
    start = ops.clip(first - before, 0, total - 1)
    return ops.arange(start, loops.least(first + plan.size + after, total), dtype="int32")


def _range(count: Any) -> Tensor:
    return ops.arange(count, dtype="int32")
