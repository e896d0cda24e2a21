"""Attention for one position at a time, over cached keys and values.

Whatever does not change from step to step is worked out before the first, and a step has only
shapes that need no arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers import masks
from keras_transformer.layers.base import apply_dense
from keras_transformer.layers.positions import positions_of
from keras_transformer.layers.protocol import Decoding, LayerStep

if TYPE_CHECKING:
    from keras_transformer.layers.attention import MultiHeadAttention


def start_self_attention(
    layer: "MultiHeadAttention", decoding: Decoding, one_input: bool
) -> tuple[LayerStep, Any]:
    """`one_input` says that query, key and value are the same tensor."""
    project = _projections(layer, one_input)
    groups, key_dim = layer._groups, layer._key_dim

    def step(
        index: Tensor,
        cache: Any,
        query: Tensor,
        value: Tensor,
        key: Tensor = None,
        attention_bias: Tensor = None,
    ) -> tuple[Tensor, Any]:
        here = ops.reshape(index, (1,))
        queries, keys, values = project(query, value if key is None else key, value)
        queries = ops.reshape(queries, (-1, *_query_shape(layer)))
        keys = layer._rotate(ops.reshape(keys, (-1, groups, 1, key_dim)), here)
        new = (keys, ops.reshape(values, (-1, groups, 1, layer._value_dim)))
        keys, values = (decoding.append(cache[i], new[i], index, axis=2) for i in range(2))
        unfilled = masks.causal(None, here, decoding.slots(index)) if loops.fixed_shapes() else None
        bias = _by_group(masks.total_bias(unfilled, attention_bias), layer)
        mixed = _attend(layer, layer._rotate(queries, here), keys, values, bias)
        return _output(layer, mixed, query), (keys, values)

    return step, tuple(
        decoding.empty_history((groups, None, dim), layer.compute_dtype)
        for dim in (key_dim, layer._value_dim)
    )


def start_cross_attention(
    layer: "MultiHeadAttention",
    decoding: Decoding,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    bias: Tensor,
) -> tuple[LayerStep, Any]:
    """A sentence's keys and values are broadcast over its hypotheses, and so never tiled."""
    keys, values = layer._keys_and_values(key, value, positions_of(key))
    seen = None
    if visible is not None:  # A query that sees no key gets nothing.
        seen = ops.cast(ops.any(visible, axis=-1, keepdims=True), values.dtype)
        values, seen = (values * seen, None) if seen.shape[1] == 1 else (values, seen)
    terms = (_by_group(x, layer) for x in (masks.total_bias(visible, bias), seen))
    memory = (keys * layer._scale, values, *(_for_each_sentence(x, decoding) for x in terms))
    held = decoding._per_sentence(*(x if x is None else ops.expand_dims(x, 1) for x in memory))

    def step(index: Tensor, cache: Any, query: Tensor) -> tuple[Tensor, Any]:
        queries = ops.reshape(
            apply_dense(layer.query_dense, _flat(query)), (-1, decoding.width, *_query_shape(layer))
        )
        *memory, seen = held()
        mixed = _attend(layer, layer._rotate(queries, ops.reshape(index, (1,))), *memory)
        return _output(layer, mixed if seen is None else mixed * seen, query), cache

    return step, ()


def _for_each_sentence(term: Tensor, decoding: Decoding) -> Tensor:
    """A mask or a bias may have one row for the whole batch."""
    return None if term is None else term + ops.zeros((decoding.batch_size, 1, 1, 1), term.dtype)


def _query_shape(layer: Any) -> tuple[int, int, int]:
    """The heads of a group act as its query positions, so its keys are never repeated."""
    return layer._groups, layer.num_heads // layer._groups, layer._key_dim


def _by_group(per_head: Tensor, layer: Any) -> Tensor:
    """`[batch, heads, 1, keys]` as `[batch, groups, heads of a group, keys]`."""
    if per_head is None or per_head.shape[1] == 1 or layer._groups == layer.num_heads:
        return per_head
    return ops.reshape(per_head, (ops.shape(per_head)[0], *_query_shape(layer)[:2], -1))


def _attend(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    weights = layer._softmax(kernels.small_matmul(queries, keys, True), bias)
    return kernels.small_matmul(weights, values, False)


def _output(layer: Any, heads: Tensor, query: Tensor) -> Tensor:
    """As `[rows, width]` or `[rows, 1, width]`, whichever the query was."""
    joined = ops.reshape(heads, (-1, layer.num_heads * layer._value_dim))
    outputs = apply_dense(layer.output_dense, joined)
    return outputs if len(query.shape) == 2 else ops.expand_dims(outputs, 1)


def _flat(inputs: Tensor) -> Tensor:
    return inputs if len(inputs.shape) == 2 else ops.reshape(inputs, (-1, inputs.shape[-1]))


def _projections(layer: Any, one_input: bool) -> Callable[..., Sequence[Tensor]]:
    """From query, key and value to the scaled queries, the keys and the values."""
    parts = (layer.query_dense, layer.key_dense, layer.value_dense)
    scales = (layer._scale, 1.0, 1.0)
    if not one_input or any(dense.quantization_mode for dense in parts):
        return lambda *inputs: [
            dense(_flat(x)) * scale for dense, x, scale in zip(parts, inputs, scales, strict=True)
        ]

    def joined(weights: Sequence[keras.Variable]) -> Tensor:
        scaled = [w if s == 1 else w * s for w, s in zip(weights, scales, strict=True)]
        return ops.cast(ops.concatenate(scaled, axis=-1), layer.compute_dtype)

    kernel = joined([dense.kernel for dense in parts])
    bias = joined([dense.bias for dense in parts]) if layer.use_bias else None
    ends = np.cumsum([dense.units for dense in parts[:2]]).tolist()

    def project(query: Tensor, *_: Tensor) -> Sequence[Tensor]:
        return ops.split(kernels.affine(_flat(query), kernel, bias), ends, axis=1)

    return project
