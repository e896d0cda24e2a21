"""The encoder's and the decoder's layer, as in the paper's Figure 1."""

from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_choice, check_positive, check_rates
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.base import BaseLayer, as_rows, register, sequence_width
from keras_transformer.layers.feed_forward import (
    Activation,
    FeedForward,
    deserialize_activation,
    resolve_activation,
)
from keras_transformer.layers.protocol import Decoding, LayerStep, NotCacheable
from keras_transformer.layers.residual import NORMALIZATIONS, Residual, make_normalization

Sublayer = Callable[..., Tensor]


class _Block(BaseLayer):
    """Holds the options, and makes the parts that they belong to."""

    def __init__(
        self,
        num_heads: int,
        ff_dim: int,
        dropout: float = 0.1,
        *,
        norm_first: bool = False,
        normalization: str = "layer",
        norm_epsilon: float = 1e-5,
        activation: Activation = "relu",
        activation_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention_scale: float | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        num_key_value_heads: int | None = None,
        rotary_base: float | None = None,
        fused_attention: bool = False,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            num_heads: Attention heads.
            ff_dim: Width of the feed-forward network's hidden layer.
            dropout: Rate on each sub-layer's output, before it joins the residual.
            norm_first: Normalize before each sub-layer, not after the residual as the paper does.
                A stack of such blocks needs one more normalization at its end.
            normalization: `"layer"` or `"rms"`.
            norm_epsilon: The normalization's epsilon.
            activation: See `FeedForward`; `"swiglu"` and `"geglu"` are gated.
            activation_dropout: Rate on the feed-forward network's hidden layer.
            attention_dropout: Rate on the attention weights.
            attention_scale: Factor on QK^T. By default, 1 / sqrt(key_dim).
            key_dim: Width of a head's queries and keys. By default, the width over the heads.
            value_dim: Width of a head's values. By default, `key_dim`.
            num_key_value_heads: Fewer than `num_heads` gives grouped-query attention.
            rotary_base: Turns rotary positions on in self-attention; 10000 is usual.
            fused_attention: Use the backend's fused kernel where it applies.
            use_bias: Whether projections and normalizations have biases.
        """
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads, ff_dim=ff_dim)
        check_rates(dropout=dropout, attention_dropout=attention_dropout)
        check_rates(activation_dropout=activation_dropout)
        check_choice("normalization", normalization, NORMALIZATIONS)
        self.num_heads = num_heads
        self.ff_dim = ff_dim
        self.dropout = dropout
        self.norm_first = norm_first
        self.normalization = normalization
        self.norm_epsilon = norm_epsilon
        self.activation = deserialize_activation(activation)
        self.activation_dropout = activation_dropout
        self.attention_dropout = attention_dropout
        self.attention_scale = attention_scale
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.num_key_value_heads = num_key_value_heads
        self.rotary_base = rotary_base
        self.fused_attention = fused_attention
        self.use_bias = use_bias
        resolve_activation(self.activation)

    def build(self, inputs_shape: Shape) -> None:
        self._width = sequence_width("inputs", inputs_shape)
        shape = (None, None, self._width)
        self.self_attention = self._attention("self_attention", shape, self.rotary_base)
        self.self_attention_residual = self._residual("self_attention_residual")
        self.feed_forward = FeedForward(
            self.ff_dim,
            self.activation,
            self.activation_dropout,
            use_bias=self.use_bias,
            **self._child("feed_forward"),
        )
        self.feed_forward.build(shape)
        self.feed_forward_residual = self._residual("feed_forward_residual")

    def _attention(
        self, name: str, value_shape: Shape, rotary_base: float | None = None
    ) -> MultiHeadAttention:
        attention = MultiHeadAttention(
            self.num_heads,
            self.key_dim,
            self.value_dim,
            self.attention_dropout,
            use_bias=self.use_bias,
            num_key_value_heads=self.num_key_value_heads,
            rotary_base=rotary_base,
            scale=self.attention_scale,
            fused=self.fused_attention,
            **self._child(name),
        )
        attention.build((None, None, self._width), value_shape)
        return attention

    def _residual(self, name: str) -> Residual:
        norm = make_normalization(
            self.normalization, self.norm_epsilon, self.use_bias, **self._child("norm")
        )
        residual = Residual(norm, self.norm_first, self.dropout, **self._child(name))
        residual.build((None, None, self._width))
        return residual

    def _run(
        self,
        x: Tensor,
        attend_self: Sublayer,
        attend_memory: Sublayer | None,
        feed_forward: Sublayer,
    ) -> Tensor:
        """The block itself, for the full pass and for the cached step."""
        x = _around(self.self_attention_residual, attend_self, x)
        if attend_memory is not None:
            x = _around(self.cross_attention_residual, attend_memory, x)
        return _around(self.feed_forward_residual, feed_forward, x)

    def _full_pass(
        self, inputs: Tensor, with_scores: bool, own: dict[str, Any], cross: Any = None
    ) -> Any:
        """`own` and `cross` are the further arguments of the two attentions."""
        sequence_width("inputs", inputs.shape, self._width)
        scores: dict[str, Tensor] = {}

        def attend(attention: MultiHeadAttention, *args: Tensor, **kwargs: Any) -> Tensor:
            outputs = attention(*args, **kwargs, return_attention_scores=with_scores)
            if with_scores:
                outputs, scores[attention.name] = outputs
            return outputs

        outputs = self._run(
            inputs,
            lambda x: attend(self.self_attention, x, x, **own),
            cross and (lambda x: attend(self.cross_attention, x, **cross)),
            self.feed_forward,
        )
        return (outputs, scores) if with_scores else outputs

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        sequence_width("inputs", inputs_shape, self._width if self.built else None)
        return inputs_shape

    def compute_output_spec(self, inputs: Tensor, memory: Tensor = None, **kwargs: Any) -> Any:
        outputs = keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)
        if not kwargs.get("return_attention_scores"):
            return outputs
        queries = (inputs.shape[0], self.num_heads, inputs.shape[1])
        return outputs, {
            name: keras.KerasTensor((*queries, keys.shape[1]), self.compute_dtype)
            for name, keys in {"self_attention": inputs, "cross_attention": memory}.items()
            if keys is not None
        }


def _around(residual: Residual, sublayer: Sublayer, inputs: Tensor) -> Tensor:
    return residual(inputs, sublayer(residual.enter(inputs)))


@register
class EncoderBlock(_Block):
    """Self-attention, then a feed-forward network, each inside a residual and a normalization.

    Call arguments:
        inputs: `[batch, time, width]`. Its mask hides the padding, and goes on to the output.
        attention_mask: True where a position may see another, `[batch, time, time]`.
        attention_bias: From `AlibiBias` or `RelativePositionBias`.
        return_attention_scores: Also return `{"self_attention": [batch, heads, time, time]}`.
        mask: A padding mask, `[batch, time]`, in place of the one that `inputs` carries.
    """

    def call(
        self,
        inputs: Tensor,
        *,
        attention_mask: Tensor = None,
        attention_bias: Tensor = None,
        return_attention_scores: bool = False,
        mask: Tensor = None,
        inputs_mask: Tensor = None,  # Keras fills this, not `mask`, once there are two tensors.
        training: bool | None = None,
    ) -> Any:
        own = {
            "value_mask": inputs_mask if mask is None else mask,
            "attention_mask": attention_mask,
            "attention_bias": attention_bias,
        }
        return self._full_pass(inputs, return_attention_scores, own)

    def start_decoding(self, decoding: Decoding, inputs: Tensor) -> tuple[LayerStep, Any]:
        raise NotCacheable("an EncoderBlock looks ahead; use a DecoderBlock without `memory`")


@register
class DecoderBlock(_Block):
    """Causal self-attention, attention to the encoder's output, then a feed-forward network.

    Built without `memory`, it has no cross-attention, as in a language model.

    Call arguments:
        inputs: `[batch, time, width]`. Its mask hides the padding, and goes on to the output.
        memory: The last encoder block's output, `[batch, source time, any width]`.
        attention_mask: Narrows the causal self-attention further, `[batch, time, time]`.
        attention_bias: For self-attention, from `AlibiBias` or `RelativePositionBias`.
        return_attention_scores: Also return a dict of the `"self_attention"` and
            `"cross_attention"` weights, `[batch, heads, time, keys]`.
        mask, memory_mask: Padding masks in place of those that `inputs` and `memory` carry.
    """

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        super().build(inputs_shape)
        self.cross_attention = None
        if memory_shape is not None:
            sequence_width("memory", memory_shape)
            self.cross_attention = self._attention("cross_attention", memory_shape)
            self.cross_attention_residual = self._residual("cross_attention_residual")

    def call(
        self,
        inputs: Tensor,
        memory: Tensor = None,
        *,
        attention_mask: Tensor = None,
        attention_bias: Tensor = None,
        return_attention_scores: bool = False,
        mask: Tensor = None,
        inputs_mask: Tensor = None,
        memory_mask: Tensor = None,
        training: bool | None = None,
    ) -> Any:
        self._check_memory(memory)
        own = {
            "value_mask": inputs_mask if mask is None else mask,
            "attention_mask": attention_mask,
            "attention_bias": attention_bias,
            "use_causal_mask": True,
        }
        cross = None if memory is None else {"value": memory, "value_mask": memory_mask}
        return self._full_pass(inputs, return_attention_scores, own, cross)

    def start_decoding(
        self,
        decoding: Decoding,
        inputs: Tensor,
        memory: Tensor = None,
        attention_mask: Tensor = None,
        return_attention_scores: bool = False,
        memory_mask: Tensor = None,
    ) -> tuple[LayerStep, Any]:
        self_step, empty = self.self_attention.start_decoding(
            decoding, inputs, inputs, None, attention_mask, True, return_attention_scores
        )
        feed_forward, cross_step = self.feed_forward._as_function(), None
        if cross := self.cross_attention:
            cross_step, _ = cross.start_decoding(decoding, inputs, memory, value_mask=memory_mask)

        def step(
            index: Tensor, cache: Any, inputs: Tensor, attention_bias: Tensor = None
        ) -> tuple[Tensor, Any]:
            def attend_self(x: Tensor) -> Tensor:
                nonlocal cache
                outputs, cache = self_step(index, cache, x, x, None, attention_bias)
                return outputs

            attend_memory = cross_step and (lambda x: cross_step(index, (), x)[0])
            rows = self._run(as_rows(inputs), attend_self, attend_memory, feed_forward)
            return decoding._as_sequences(rows), cache

        return step, empty

    def _check_memory(self, memory: Tensor) -> None:
        if (memory is None) != (self.cross_attention is None):
            built = "without" if self.cross_attention is None else "with"
            raise InputError(f"'{self.name}' was built {built} `memory`, and must be called so.")

    def compute_output_spec(self, inputs: Tensor, memory: Tensor = None, **kwargs: Any) -> Any:
        self._check_memory(memory)
        return super().compute_output_spec(inputs, memory, **kwargs)
