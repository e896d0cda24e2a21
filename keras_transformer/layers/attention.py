"""Multi-head attention, over a whole sequence or for one position over cached keys and values.

Throughout, heads are `[batch, heads, time, dim]`. A *group* is the heads that share their keys.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_positive, check_rates
from keras_transformer.layers import masks
from keras_transformer.layers.base import BaseLayer, Dropout, as_rows, register, sequence_width
from keras_transformer.layers.positions import positions_of, rotate
from keras_transformer.layers.projection import Projection, side_by_side
from keras_transformer.layers.protocol import Decoding, LayerStep, NotCacheable


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, dropout: Any = None
) -> tuple[Tensor, Tensor]:
    """softmax(QK^T + bias) V, and those weights. Q or K comes scaled; `bias` holds the mask."""
    scores = _product(queries, keys, transposed=True)
    scores = ops.cast(scores, keras.backend.result_type(scores.dtype, "float32"))
    if bias is not None:
        scores += ops.cast(bias, scores.dtype)
    weights = ops.cast(kernels.softmax(scores), values.dtype)
    return _product(dropout(weights) if dropout else weights, values, transposed=False), weights


def _product(per_head: Tensor, per_group: Tensor, transposed: bool) -> Tensor:
    """A matrix product in which the heads of a group share its operand, without copying it."""
    heads, groups = per_head.shape[-3], per_group.shape[-3]
    if heads == groups:
        return kernels.small_matmul(per_head, per_group, transposed)
    batch, _, time, dim = ops.shape(per_head)
    stacked = ops.reshape(per_head, (batch, groups, heads // groups * time, dim))
    product = kernels.small_matmul(stacked, per_group, transposed)
    return ops.reshape(product, (batch, heads, time, ops.shape(product)[3]))


@register
class MultiHeadAttention(BaseLayer):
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
        self.dropout = Dropout(dropout, **self._child("dropout"))

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        width = sequence_width("query", query_shape)
        value_width = sequence_width("value", value_shape)
        key_width = sequence_width("key", key_shape or value_shape)
        self._widths = {"query": width, "value": value_width, "key": key_width}
        self._key_dim = self._head_width(width)
        self._value_dim = self.value_dim or self._key_dim
        self._groups = self.num_key_value_heads or self.num_heads
        self._by_group = (self._groups, self.num_heads // self._groups)
        self._scale = self._key_dim**-0.5 if self.scale is None else self.scale

        def dense(name: str, inputs: int, units: int) -> Projection:
            return Projection.between(inputs, units, use_bias=self.use_bias, **self._child(name))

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
        bias = masks.total_bias(visible, attention_bias)
        queries = self._rotate(_split(self.query_dense, query, self.num_heads), query_positions)
        keys, values = self._keys_and_values(key, value, key_positions)
        drops = training and self.dropout.rate > 0
        fusible = not drops and not return_attention_scores and self._key_dim == self._value_dim
        if self.fused and fusible:
            mixed = self._fused(queries, keys, values, bias)
        else:
            dropout = (lambda weights: self.dropout(weights, training=True)) if drops else None
            mixed, weights = attend(queries * self._scale, keys, values, bias, dropout)
        outputs = self._join(masks.zero_if_blind(mixed, visible))
        if return_attention_scores:
            return outputs, masks.zero_if_blind(weights, visible)
        return outputs

    def _keys_and_values(self, key: Tensor, value: Tensor, positions: Tensor) -> Sequence[Tensor]:
        keys = self._rotate(_split(self.key_dense, key, self._groups), positions)
        return keys, _split(self.value_dense, value, self._groups)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        return rotate(heads, positions, self.rotary_base) if self.rotary_base else heads

    def _fused(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        if (repeats := self.num_heads // self._groups) > 1:
            keys, values = ops.repeat(keys, repeats, 1), ops.repeat(values, repeats, 1)
        if bias is not None:  # The kernels take it whole and in the compute dtype.
            bias = ops.maximum(bias, -3e4) if self.compute_dtype == "float16" else bias
            whole = (*ops.shape(queries)[:3], ops.shape(keys)[2])
            bias = ops.broadcast_to(ops.cast(bias, self.compute_dtype), whole)
        time_major = (ops.swapaxes(x, 1, 2) for x in (queries, keys, values))
        mixed = ops.dot_product_attention(*time_major, bias=bias, scale=self._scale)
        return ops.swapaxes(ops.cast(mixed, self.compute_dtype), 1, 2)

    def _join(self, heads: Tensor) -> Tensor:
        batch, _, time, _ = ops.shape(heads)
        rows = ops.reshape(ops.swapaxes(heads, 1, 2), (-1, self.num_heads * self._value_dim))
        outputs = self.output_dense.as_function()(rows)
        return ops.reshape(outputs, (batch, time, self.output_dense.units))

    # Cached decoding. Whatever stays the same from step to step is worked out before the first,
    # and a step has only shapes that need no arithmetic. It takes `[rows, 1, width]`, or just
    # `[rows, width]` from a block. With one position, the heads of a group act as its queries.
    # A step that reads a prompt has many (see `Span`), and attends as `call` does.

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
            return self._start_over_target(decoding, one_input=query is value is key)
        if decoding.is_pending(attention_bias):
            raise NotCacheable("its `attention_bias` over the source depends on the target")
        visible = masks.visible_keys(attention_mask, value_mask, key_mask)
        return self._start_over_source(decoding, key, value, visible, attention_bias), ()

    def _start_over_target(self, decoding: Decoding, one_input: bool) -> tuple[LayerStep, Any]:
        """Each step adds its key and value to the cache, and attends to all that is there."""
        project, finish = self._step_projections(one_input), self._step_output(decoding)
        groups, dims = self._groups, (self._key_dim, self._value_dim)

        def step(
            index: Tensor,
            cache: Any,
            query: Tensor,
            value: Tensor,
            key: Tensor = None,
            attention_bias: Tensor = None,
        ) -> tuple[Tensor, Any]:
            here, time = decoding._positions(index), decoding._time
            queries, keys, values = project(query, value if key is None else key, value)
            new = self._rotate(_heads(keys, groups, time), here), _heads(values, groups, time)
            keys, values = (decoding.append(cache[i], new[i], index, axis=2) for i in range(2))
            bias = masks.total_bias(_visible_slots(decoding, index, here), attention_bias)
            if time is None:
                queries = ops.reshape(queries, (-1, *self._by_group, dims[0]))
                bias = self._grouped(bias)
            else:
                queries = _heads(queries, self.num_heads, time)
            mixed, _ = attend(self._rotate(queries, here), keys, values, bias)
            return finish(mixed, query), (keys, values)

        shapes = [(groups, None, dim) for dim in dims]
        return step, tuple(decoding.empty_history(shape, self.compute_dtype) for shape in shapes)

    def _start_over_source(
        self, decoding: Decoding, key: Tensor, value: Tensor, visible: Tensor, bias: Tensor
    ) -> LayerStep:
        """A sentence's keys and values are broadcast over its hypotheses, and so never tiled."""
        project, finish = self.query_dense.as_function(), self._step_output(decoding)
        keys, values = self._keys_and_values(key, value, positions_of(key))
        sighted = masks.sighted(visible, values.dtype)
        if sighted is not None and sighted.shape[1] == 1:  # All heads alike: no step need apply it.
            values, sighted = values * sighted, None

        def per_sentence(term: Tensor) -> Tensor:  # It may have one row for the whole batch.
            rows = (decoding.batch_size, 1, 1, 1)
            return None if term is None else self._grouped(term) + ops.zeros(rows, term.dtype)

        whole = (keys * self._scale, values, masks.total_bias(visible, bias), sighted)
        memory = (*whole[:2], *map(per_sentence, whole[2:]))
        held = decoding._per_sentence(*(x if x is None else ops.expand_dims(x, 1) for x in memory))

        def step(index: Tensor, cache: Any, query: Tensor) -> tuple[Tensor, Any]:
            time, queries = decoding._time, project(as_rows(query))
            keys, values, bias, sighted = held() if time is None else whole
            if self.rotary_base or time is not None:
                queries = _heads(queries, self.num_heads, time)
                queries = self._rotate(queries, decoding._positions(index))
            if time is None:
                queries = ops.reshape(queries, (-1, decoding.width, *self._by_group, self._key_dim))
            mixed, _ = attend(queries, keys, values, bias)
            return finish(mixed if sighted is None else mixed * sighted, query), cache

        return step

    def _step_projections(self, one_input: bool) -> Callable[..., Sequence[Tensor]]:
        """From query, key and value to rows of scaled queries, of keys and of values."""
        parts = (self.query_dense, self.key_dense, self.value_dense)
        if one_input and not any(part.quantization_mode for part in parts):
            together = side_by_side(parts, scales=(self._scale, 1, 1))
            return lambda query, key, value: together(as_rows(query))
        q, k, v = (part.as_function() for part in parts)
        return lambda *x: (q(as_rows(x[0])) * self._scale, k(as_rows(x[1])), v(as_rows(x[2])))

    def _step_output(self, decoding: Decoding) -> Callable[[Tensor, Tensor], Tensor]:
        """From a step's heads to its output, which gets the rank of its query."""
        project = self.output_dense.as_function()

        def finish(heads: Tensor, query: Tensor) -> Tensor:
            heads = heads if decoding._time is None else ops.swapaxes(heads, 1, 2)
            outputs = project(ops.reshape(heads, (-1, self.num_heads * self._value_dim)))
            return outputs if len(query.shape) == 2 else decoding._as_sequences(outputs)

        return finish

    def _grouped(self, per_head: Tensor) -> Tensor:
        """`[batch, heads, 1, keys]` as `[batch, groups, heads of a group, keys]`."""
        if per_head is None or per_head.shape[1] == 1 or self._groups == self.num_heads:
            return per_head
        return ops.reshape(per_head, (ops.shape(per_head)[0], *self._by_group, -1))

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


def _split(dense: Projection, inputs: Tensor, heads: int) -> Tensor:
    """Projects `[batch, time, width]`, and splits the result into heads."""
    batch, time, _ = ops.shape(inputs)
    rows = dense.as_function()(as_rows(inputs))
    return ops.swapaxes(ops.reshape(rows, (batch, time, heads, dense.units // heads)), 1, 2)


def _heads(rows: Tensor, count: int, time: Any) -> Tensor:
    """A step's projected `[positions, width]` as heads. With no `time`, a row is one position."""
    dim = rows.shape[-1] // count
    if time is None:
        return ops.reshape(rows, (-1, count, 1, dim))
    return ops.swapaxes(ops.reshape(rows, (-1, time, count, dim)), 1, 2)


def _visible_slots(decoding: Decoding, index: Tensor, here: Tensor) -> Tensor:
    """Those of the cache that a step may see; None for all. One of a fixed size has empty ones."""
    if (span := decoding._span) is not None:
        return span.visible
    return masks.causal(None, here, decoding.slots(index)) if loops.fixed_shapes() else None
