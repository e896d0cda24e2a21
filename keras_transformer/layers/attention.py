"""Multi-head attention, over a whole sequence or over a cache.

Heads are `[batch, heads, time, dim]`. A *group* is the heads that share their keys and values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.dropout import dropout
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_positive, check_rates
from keras_transformer.layers import masks
from keras_transformer.layers.axes import Layout, as_integers, for_every_row
from keras_transformer.layers.base import BaseLayer, Dropout, Option, register, sequence_width
from keras_transformer.layers.blockwise import attend_by_length
from keras_transformer.layers.cache import SourceMemory, TargetMemory, check_cacheable
from keras_transformer.layers.fused import attend_fused, can_fuse
from keras_transformer.layers.heads import Heads, head_width, output_features
from keras_transformer.layers.masks import Mask
from keras_transformer.layers.positions import positions_of
from keras_transformer.layers.projection import Projection
from keras_transformer.layers.protocol import Decoding, LayerStep, Span
from keras_transformer.layers.residual import RMSNormalization

Matmul = Callable[[Tensor, Tensor, bool], Tensor]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    term: Tensor = None,
    sighted: Tensor = None,
    rate: float = 0.0,
    seed: Tensor = None,
    matmul: Matmul = kernels.small_matmul,
) -> tuple[Tensor, Tensor]:
    """softmax(QK^T + term) V, and those weights. Q comes scaled; `Mask.terms` gives the rest."""
    scores = _product(matmul, queries, keys, transposed=True)
    scores = ops.cast(scores, keras.backend.result_type(scores.dtype, "float32"))
    if term is not None:
        scores += ops.cast(term, scores.dtype)
    weights = ops.cast(kernels.softmax(scores), values.dtype)
    kept = dropout(weights, rate, seed) if rate else weights
    outputs = _product(matmul, kept, values, transposed=False)
    return masks.zero_if_blind(outputs, sighted), weights


def _product(matmul: Matmul, per_head: Tensor, per_group: Tensor, transposed: bool) -> Tensor:
    """A matrix product in which the heads of a group share its operand, without copying it."""
    heads, groups = per_head.shape[-3], per_group.shape[-3]
    if heads == groups:
        return matmul(per_head, per_group, transposed)
    *batch, _, time, dim = ops.shape(per_head)
    stacked = ops.reshape(per_head, (*batch, groups, heads // groups * time, dim))
    product = matmul(stacked, per_group, transposed)
    return ops.reshape(product, (*batch, heads, time, ops.shape(product)[-1]))


@register
class MultiHeadAttention(BaseLayer):
    """softmax(QK^T / sqrt(key_dim) + mask) V for each head, concatenated and projected.

    It takes every argument of Keras's layer. Memory grows with the length, not with its square.

    Args:
        num_heads: The number of heads.
        key_dim: Width of a head's queries and keys. By default, the query's width over the heads.
        value_dim: Width of a head's values. By default, `key_dim`.
        dropout: Rate on the attention weights.
        use_bias: Whether the projections have biases.
        output_shape: The output's shape at each position. By default, the query's width.
        attention_axes: Those that attention spans. By default, all but the first and the last.
        sliding_window: A query sees only keys that are fewer than this many positions away.
        flash_attention: Keras's name for `fused`.
        kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            activity_regularizer, kernel_constraint, bias_constraint: For each projection.
        use_gate: Multiply the heads' outputs by the sigmoid of one more projection of the query.
        seed: For dropout.
        output_dim: `output_shape` as one number.
        num_key_value_heads: Fewer than `num_heads` gives grouped-query attention.
        qk_norm: RMS-normalize each head's queries and keys, with a learned scale.
        rotary_base: Turns rotary positions on; 10000 is usual.
        scale: Factor on QK^T. By default, 1 / sqrt(key_dim).
        fused: Use the fused kernel of JAX or PyTorch whenever no dropout or window applies, no
            scores are asked for, and `value_dim` equals `key_dim`.

    Call arguments:
        query: `[batch, queries, width]`, or with further axes. Its mask goes on to the output.
        value: `[batch, keys, width]`. Positions that its mask hides are not attended to.
        key: `[batch, keys, width]`; by default, `value`.
        attention_mask: True where a query may see a key: `[queries, keys]`,
            `[batch, queries, keys]` or `[batch, heads, queries, keys]`.
        use_causal_mask: Hide from each query the keys after its own position.
        return_attention_scores: Also return the weights, `[batch, heads, queries, keys]`.
        attention_bias: Added to the scores; `[batch or 1, heads, queries, keys]`.

    A query that can see no key has zero weights. A hidden position may hold anything, even NaN.
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        attention_axes: int | Sequence[int] | None = None,
        sliding_window: int | None = None,
        flash_attention: bool | None = None,
        kernel_initializer: Option = "glorot_uniform",
        bias_initializer: Option = "zeros",
        kernel_regularizer: Option = None,
        bias_regularizer: Option = None,
        activity_regularizer: Option = None,
        kernel_constraint: Option = None,
        bias_constraint: Option = None,
        use_gate: bool = False,
        seed: int | None = None,
        *,
        output_dim: int | None = None,
        num_key_value_heads: int | None = None,
        qk_norm: bool = False,
        rotary_base: float | None = None,
        scale: float | None = None,
        fused: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads, key_dim=key_dim, value_dim=value_dim)
        check_positive(num_key_value_heads=num_key_value_heads, sliding_window=sliding_window)
        check_rates(dropout=dropout)
        self.num_heads, self.num_key_value_heads = num_heads, num_key_value_heads
        self.key_dim, self.value_dim, self.output_dim = key_dim, value_dim, output_dim
        self.use_bias, self.use_gate, self.qk_norm = use_bias, use_gate, qk_norm
        self.sliding_window, self.rotary_base, self.scale = sliding_window, rotary_base, scale
        self.fused, self.flash_attention, self.seed = fused, flash_attention, seed
        self.attention_axes = as_integers("attention_axes", attention_axes)
        # Keras would read attributes named as these two arguments, and take them for its own.
        self.output_features = output_features(output_shape, output_dim)
        self.projection_regularizer = keras.regularizers.get(activity_regularizer)
        self._keep_options(locals())
        self.dropout = Dropout(dropout, seed=seed, **self._child("dropout"))
        if num_heads % (num_key_value_heads or 1):
            raise InputError(
                f"num_key_value_heads={num_key_value_heads} must divide num_heads={num_heads}."
            )

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        shapes = {"query": query_shape, "value": value_shape, "key": key_shape or value_shape}
        self._widths = {name: sequence_width(name, x, None, True) for name, x in shapes.items()}
        width, value_width, key_width = self._widths.values()
        heads, groups = self.num_heads, self.num_key_value_heads or self.num_heads
        key_dim = head_width(width, heads, self.key_dim, bool(self.rotary_base))
        value_dim = self.value_dim or key_dim
        self.query_dense = self._projection("query", [width], [heads, key_dim])
        self.key_dense = self._projection("key", [key_width], [groups, key_dim])
        self.value_dense = self._projection("value", [value_width], [groups, value_dim])
        features = self.output_features or [width]
        self.output_dense = self._projection("output", [heads, value_dim], features)
        if self.use_gate:
            self.gate_dense = self._projection("output_gate", [width], [heads, value_dim])
        if self.qk_norm:
            self.query_norm = self._norm("query_norm", key_dim)
            self.key_norm = self._norm("key_norm", key_dim)

    def _projection(self, name: str, inputs: Sequence[int], outputs: Sequence[int]) -> Projection:
        options = {"use_bias": self.use_bias, **self._options(), **self._child(name)}
        return Projection.between(inputs, outputs, **options)

    def _norm(self, name: str, dim: int) -> RMSNormalization:
        norm = RMSNormalization(1e-6, **self._child(name))
        norm.build((None, dim))
        return norm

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
        query = for_every_row(query, value)
        layout = self._layout(query, value, key, use_causal_mask)
        heads = Heads(self, batch=ops.shape(query)[0])
        mask = layout.mask(attention_mask, [value_mask, key_mask], use_causal_mask)
        bias = layout.bias(attention_bias)
        query = masks.tame_padding(*map(layout.queries.fold, (query, query_mask)))
        key, value, mask = masks.shield(*layout.key_and_value(key, value), mask)

        projected = heads.split(query, key, value, positions_of(query), positions_of(key))
        mixed, weights = self._attend(projected, mask, bias, training, return_attention_scores)
        outputs = layout.queries.unfold(heads.joined(mixed, query))
        return (outputs, layout.scores(weights)) if return_attention_scores else outputs

    def _attend(
        self, heads: Sequence[Tensor], mask: Mask, bias: Tensor, training: Any, with_weights: bool
    ) -> tuple[Tensor, Tensor]:
        """`attend`, in the cheapest way that gives what is asked for."""
        rate, seed = self.dropout.draw(training)
        if with_weights:
            queries, keys, values = heads
            term, sighted = mask.terms(positions_of(queries, 2), positions_of(keys, 2), bias)
            mixed, weights = attend(queries, keys, values, term, sighted, rate, seed)
            return mixed, masks.zero_if_blind(weights, sighted)
        if (self.fused or self.flash_attention) and can_fuse(heads, mask, rate):
            return attend_fused(heads, mask, bias), None
        return attend_by_length(attend, heads, mask, bias, (rate, seed), training), None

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
        heads, layout = Heads(self), self._layout(query, value, key, use_causal_mask)
        given = query, value, value if key is None else key, attention_mask, attention_bias
        check_cacheable(self, *given, use_causal_mask, return_attention_scores)
        memory: TargetMemory | SourceMemory
        if use_causal_mask:
            memory = TargetMemory(decoding, heads, self.sliding_window)
        else:
            mask = layout.mask(attention_mask, [value_mask, key_mask], causal=False)
            source = masks.shield(*layout.key_and_value(key, value), mask)
            memory = SourceMemory(decoding, heads, *source, attention_bias)

        def step(
            span: Span,
            cache: Any,
            query: Tensor,
            value: Tensor = None,
            key: Tensor = None,
            attention_bias: Tensor = None,
        ) -> tuple[Tensor, Any]:
            operands, cache = memory.operands(span, cache, query, key, value, attention_bias)
            return heads.joined(attend(*operands)[0], query), cache

        return decoding.takes_spans(step), memory.empty_cache

    def _layout(self, query: Tensor, value: Tensor, key: Tensor, causal: bool) -> Layout:
        for name, tensor in {"query": query, "value": value, "key": key}.items():
            if tensor is not None:
                sequence_width(name, tensor.shape, self._widths[name], further_axes=True)
        return Layout(self, query, value, key, causal)

    def compute_output_shape(self, query_shape: Shape, value_shape: Shape | None = None) -> Shape:
        return (*query_shape[:-1], *(self.output_features or query_shape[-1:]))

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
        query = for_every_row(query, value)
        layout = self._layout(query, value, key, use_causal_mask)
        layout.check(attention_mask, kwargs.get("attention_bias"), kwargs.get("value_mask"))
        shapes = self.compute_output_shape(query.shape), layout.scores_shape
        outputs, scores = (keras.KerasTensor(shape, self.compute_dtype) for shape in shapes)
        return (outputs, scores) if return_attention_scores else outputs

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "output_shape": None if self.output_dim else self.output_features,
            "activity_regularizer": keras.saving.serialize_keras_object(
                self.projection_regularizer
            ),
        }
