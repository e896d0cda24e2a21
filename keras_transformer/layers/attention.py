"""Multi-head attention."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_positive, check_rates
from keras_transformer.layers import masks
from keras_transformer.layers.base import (
    Dropout,
    apply_dense,
    built_dense,
    inherited,
    register,
    sequence_width,
)
from keras_transformer.layers.cached_attention import start_cross_attention, start_self_attention
from keras_transformer.layers.positions import positions_of, rotate
from keras_transformer.layers.protocol import Decoding, LayerStep, NotCacheable


@register
class MultiHeadAttention(keras.Layer):
    """softmax(QK^T / sqrt(key_dim) + mask) V for each head, concatenated and projected.

    Args:
        num_heads: The number of heads.
        key_dim: Width of a head's queries and keys. By default, the query's width over the heads.
        value_dim: Width of a head's values. By default, `key_dim`.
        dropout: Rate on the attention weights.
        use_bias: Whether the four projections have biases.
        output_dim: Width of the output. By default, the query's.
        num_key_value_heads: Fewer than `num_heads` gives grouped-query attention.
        rotary_base: Turns rotary positions on; 10000 is usual.
        scale: Factor on QK^T. By default, 1 / sqrt(key_dim).
        fused: Use the backend's fused kernel whenever no dropout applies, no scores are asked
            for, and `value_dim` equals `key_dim`.

    Call arguments:
        query: `[batch, queries, width]`. Its mask goes on to the output.
        value: `[batch, keys, width]`. Positions that its mask hides are not attended to.
        key: `[batch, keys, width]`; by default, `value`.
        attention_mask: True where a query may see a key: `[queries, keys]`,
            `[batch, queries, keys]` or `[batch, heads, queries, keys]`.
        use_causal_mask: Hide from each query the keys after its own position.
        return_attention_scores: Also return the weights, `[batch, heads, queries, keys]`.
        attention_bias: Added to the scores; `[batch or 1, heads, queries, keys]`.

    A query that can see no key has zero weights.
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        value_dim: int | None = None,
        dropout: float = 0.0,
        *,
        use_bias: bool = True,
        output_dim: int | None = None,
        num_key_value_heads: int | None = None,
        rotary_base: float | None = None,
        scale: float | None = None,
        fused: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads, key_dim=key_dim, value_dim=value_dim)
        check_positive(output_dim=output_dim, num_key_value_heads=num_key_value_heads)
        check_rates(dropout=dropout)
        if num_heads % (num_key_value_heads or 1):
            raise InputError(
                f"num_key_value_heads={num_key_value_heads} must divide num_heads={num_heads}."
            )
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.use_bias = use_bias
        self.output_dim = output_dim
        self.num_key_value_heads = num_key_value_heads
        self.rotary_base = rotary_base
        self.scale = scale
        self.fused = fused
        self.dropout = Dropout(dropout, **inherited(self, "dropout"))
        self.supports_masking = True

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        width = sequence_width("query", query_shape)
        value_width = sequence_width("value", value_shape)
        key_width = sequence_width("key", key_shape or value_shape)
        self._widths = {"query": width, "value": value_width, "key": key_width}
        self._key_dim = self._head_width(width)
        self._value_dim = self.value_dim or self._key_dim
        self._groups = self.num_key_value_heads or self.num_heads
        self._scale = self._key_dim**-0.5 if self.scale is None else self.scale

        def dense(name: str, inputs: int, units: int) -> keras.layers.Dense:
            return built_dense(self, name, inputs, units, use_bias=self.use_bias)

        self.query_dense = dense("query", width, self.num_heads * self._key_dim)
        self.key_dense = dense("key", key_width, self._groups * self._key_dim)
        self.value_dense = dense("value", value_width, self._groups * self._value_dim)
        joined = self.num_heads * self._value_dim
        self.output_dense = dense("output", joined, self.output_dim or width)

    def _head_width(self, width: int) -> int:
        if self.key_dim is None and width % self.num_heads:
            raise InputError(
                f"num_heads={self.num_heads} does not divide the width {width}. "
                "Change either, or set `key_dim`."
            )
        key_dim = self.key_dim or width // self.num_heads
        if self.rotary_base and key_dim % 2:
            raise InputError(f"Rotary positions need an even `key_dim`. Received: {key_dim}")
        return key_dim

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor = None,
        attention_mask: Tensor = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        *,
        value_mask: Tensor = None,
        query_mask: Tensor = None,
        key_mask: Tensor = None,
        attention_bias: Tensor = None,
        training: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        key = value if key is None else key
        self._check_shapes(query, value, key, attention_mask, attention_bias, value_mask)
        query_positions, key_positions = positions_of(query), positions_of(key)
        visible = masks.visible_keys(attention_mask, value_mask, key_mask)
        if use_causal_mask:
            visible = masks.causal(visible, query_positions, key_positions)
        queries = self._queries(query, query_positions)
        keys, values = self._keys_and_values(key, value, key_positions)
        if return_attention_scores:
            weights = _zero_if_blind(self._weights(queries, keys, visible, attention_bias), visible)
            return self._join(self._mix(self.dropout(weights, training=training), values)), weights
        return self._attend(queries, keys, values, visible, attention_bias, training)

    # Below, heads are always `[batch, heads, time, dim]`.

    def _queries(self, query: Tensor, positions: Tensor) -> Tensor:
        return self._rotate(_project(self.query_dense, query, self.num_heads), positions)

    def _keys_and_values(
        self, key: Tensor, value: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys = self._rotate(_project(self.key_dense, key, self._groups), positions)
        return keys, _project(self.value_dense, value, self._groups)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        return rotate(heads, positions, self.rotary_base) if self.rotary_base else heads

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor,
        bias: Tensor,
        training: bool | None = False,
    ) -> Tensor:
        drops = training and self.dropout.rate > 0
        tuned = kernels.tuned_form("masked_attention", queries)
        if self.fused and not drops and self._key_dim == self._value_dim:
            mixed = self._fused_mix(queries, keys, values, masks.total_bias(visible, bias))
        elif tuned and bias is None and not drops and self._groups == self.num_heads:
            return self._join(tuned(queries, keys, values, visible, self._scale))
        else:
            weights = self._weights(queries, keys, visible, bias)
            mixed = self._mix(self.dropout(weights, training=True) if drops else weights, values)
        return self._join(_zero_if_blind(mixed, visible))

    def _weights(self, queries: Tensor, keys: Tensor, visible: Tensor, bias: Tensor) -> Tensor:
        scores = self._mix(queries * self._scale, ops.swapaxes(keys, 2, 3))
        return self._softmax(scores, masks.total_bias(visible, bias))

    def _softmax(self, scores: Tensor, bias: Tensor) -> Tensor:
        scores = ops.cast(scores, keras.backend.result_type(scores.dtype, "float32"))
        if bias is not None:
            scores += ops.cast(bias, scores.dtype)
        # Over a single key, Keras's softmax would warn of a likely mistake.
        weights = ops.exp(scores - scores) if scores.shape[-1] == 1 else kernels.softmax(scores)
        return ops.cast(weights, self.compute_dtype)

    def _mix(self, per_head: Tensor, per_group: Tensor) -> Tensor:
        """A matrix product in which the heads of a group share its operand, without copying it."""
        if self._groups == self.num_heads:
            return ops.matmul(per_head, per_group)
        batch, heads, time, dim = ops.shape(per_head)
        stacked = ops.reshape(per_head, (batch, self._groups, heads // self._groups * time, dim))
        product = ops.matmul(stacked, per_group)
        return ops.reshape(product, (batch, heads, time, ops.shape(product)[3]))

    def _fused_mix(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        if self._groups != self.num_heads:
            keys, values = (
                ops.repeat(x, self.num_heads // self._groups, 1) for x in (keys, values)
            )
        if bias is not None:  # The kernels take it whole and in the compute dtype.
            bias = ops.maximum(bias, -3e4) if self.compute_dtype == "float16" else bias
            whole = (*ops.shape(queries)[:3], ops.shape(keys)[2])
            bias = ops.broadcast_to(ops.cast(bias, self.compute_dtype), whole)
        time_major = (ops.swapaxes(x, 1, 2) for x in (queries, keys, values))
        mixed = ops.dot_product_attention(*time_major, bias=bias, scale=self._scale)
        return ops.swapaxes(ops.cast(mixed, self.compute_dtype), 1, 2)

    def _join(self, heads: Tensor) -> Tensor:
        batch, _, time, _ = ops.shape(heads)
        joined = kernels.join_heads(heads, self.num_heads * self._value_dim)
        return ops.reshape(
            apply_dense(self.output_dense, joined), (batch, time, self.output_dense.units)
        )

    def start_decoding(
        self,
        decoding: Decoding,
        query: Tensor,
        value: Tensor,
        key: Tensor = None,
        attention_mask: Tensor = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        value_mask: Tensor = None,
        key_mask: Tensor = None,
        attention_bias: Tensor = None,
    ) -> tuple[LayerStep, Any]:
        key = value if key is None else key
        over_target = decoding.is_pending(value)
        if not decoding.is_pending(query) or decoding.is_pending(key) != over_target:
            raise NotCacheable("its queries, keys and values mix source and target")
        if return_attention_scores:
            raise NotCacheable("it returns its scores")
        if use_causal_mask != over_target:
            raise NotCacheable("only attention over the target, and all of that, must be causal")
        if attention_mask is not None and (over_target or decoding.is_pending(attention_mask)):
            raise NotCacheable("its `attention_mask` depends on the target's positions")
        if over_target:
            return start_self_attention(self, decoding, one_input=query is value is key)
        if decoding.is_pending(attention_bias):
            raise NotCacheable("its `attention_bias` over the source depends on the target")
        visible = masks.visible_keys(attention_mask, value_mask, key_mask)
        return start_cross_attention(self, decoding, key, value, visible, attention_bias)

    def _check_shapes(
        self, query: Tensor, value: Tensor, key: Tensor, mask: Tensor, bias: Tensor, padding: Tensor
    ) -> None:
        for name, tensor in {"query": query, "value": value, "key": key}.items():
            sequence_width(name, tensor.shape, self._widths[name])
        batch, queries, keys = query.shape[0], query.shape[1], value.shape[1]
        for name, tensor in {"value": value, "key": key}.items():
            masks.check_broadcasts(name, tensor, (batch, keys, tensor.shape[2]))
        whole = (batch, self.num_heads, queries, keys)
        masks.check_broadcasts("attention_mask", mask, (batch, queries, keys), whole, whole[2:])
        masks.check_broadcasts("attention_bias", bias, whole)
        masks.check_broadcasts("mask", padding, (batch, keys))

    def compute_output_shape(self, query_shape: Shape, value_shape: Shape | None = None) -> Shape:
        return (*query_shape[:-1], self.output_dim or query_shape[-1])

    def compute_output_spec(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor = None,
        attention_mask: Tensor = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        bias, padding = kwargs.get("attention_bias"), kwargs.get("value_mask")
        self._check_shapes(
            query, value, value if key is None else key, attention_mask, bias, padding
        )
        outputs = keras.KerasTensor(self.compute_output_shape(query.shape), self.compute_dtype)
        if not return_attention_scores:
            return outputs
        shape = (query.shape[0], self.num_heads, query.shape[1], value.shape[1])
        return outputs, keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("num_heads", "key_dim", "value_dim", "use_bias", "output_dim")
        names += ("num_key_value_heads", "rotary_base", "scale", "fused")
        options = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **options, "dropout": self.dropout.rate}


def _project(dense: keras.layers.Dense, inputs: Tensor, num_heads: int) -> Tensor:
    projected = apply_dense(dense, ops.reshape(inputs, (-1, inputs.shape[2])))
    return kernels.split_heads(projected, inputs, num_heads)


def _zero_if_blind(per_query: Tensor, visible: Tensor) -> Tensor:
    """Softmax spreads a query that sees no key over the padding, which must not count."""
    if visible is None:
        return per_query
    return per_query * ops.cast(ops.any(visible, axis=-1, keepdims=True), per_query.dtype)
