"""The options of `EncoderBlock` and `DecoderBlock`, and the layers that are built from them."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import check_choice, check_positive, check_rates
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.axes import Layout, as_integers
from keras_transformer.layers.base import BaseLayer, Option, sequence_width
from keras_transformer.layers.feed_forward import (
    Activation,
    FeedForward,
    deserialize_activation,
    resolve_activation,
)
from keras_transformer.layers.residual import NORMALIZATIONS, Residual, make_normalization


class BlockParts(BaseLayer):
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
        sliding_window: int | None = None,
        attention_axes: int | Sequence[int] | None = None,
        qk_norm: bool = False,
        use_gate: bool = False,
        remat: bool = False,
        kernel_initializer: Option = "glorot_uniform",
        bias_initializer: Option = "zeros",
        kernel_regularizer: Option = None,
        bias_regularizer: Option = None,
        kernel_constraint: Option = None,
        bias_constraint: Option = None,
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
            fused_attention: Use the fused kernel of JAX or PyTorch where it applies.
            use_bias: Whether projections and normalizations have biases.
            sliding_window: In self-attention, a position sees only those that are fewer than this
                many positions away. Time then grows with the length, and not with its square.
            attention_axes: Those that attention spans. By default, all but the first and the last.
            qk_norm: RMS-normalize each head's queries and keys.
            use_gate: Gate the heads' outputs; see `MultiHeadAttention`.
            remat: Keep only the block's input for the backward pass, and compute the rest again.
            kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
                kernel_constraint, bias_constraint: For each projection.
        """
        with keras.RematScope("full") if remat else contextlib.nullcontext():
            super().__init__(**kwargs)
        check_positive(num_heads=num_heads, ff_dim=ff_dim, sliding_window=sliding_window)
        check_rates(dropout=dropout, attention_dropout=attention_dropout)
        check_rates(activation_dropout=activation_dropout)
        check_choice("normalization", normalization, NORMALIZATIONS)
        self.num_heads, self.ff_dim, self.dropout = num_heads, ff_dim, dropout
        self.norm_first, self.normalization = norm_first, normalization
        self.norm_epsilon, self.activation = norm_epsilon, deserialize_activation(activation)
        self.activation_dropout, self.attention_dropout = activation_dropout, attention_dropout
        self.attention_scale, self.key_dim, self.value_dim = attention_scale, key_dim, value_dim
        self.num_key_value_heads, self.rotary_base = num_key_value_heads, rotary_base
        self.fused_attention, self.use_bias, self.remat = fused_attention, use_bias, remat
        self.sliding_window, self.qk_norm, self.use_gate = sliding_window, qk_norm, use_gate
        self.attention_axes = as_integers("attention_axes", attention_axes)
        self.cross_attention: Any = None
        self._keep_options(locals())
        resolve_activation(self.activation)
        if ff_dim < num_heads:
            warnings.warn(
                f"'{self.name}' has num_heads={num_heads} and ff_dim={ff_dim}. These look swapped: "
                "our order is (num_heads, ff_dim), and keras-nlp's (intermediate_dim, num_heads).",
                stacklevel=2,
            )

    def build(self, inputs_shape: Shape) -> None:
        self._width = sequence_width("inputs", inputs_shape, further_axes=True)
        shape = (None, None, self._width)
        in_time = {"rotary_base": self.rotary_base, "sliding_window": self.sliding_window}
        self.self_attention = self._attention("self_attention", shape, **in_time)
        self.self_attention_residual = self._residual("self_attention_residual")
        self.feed_forward = FeedForward(
            self.ff_dim,
            self.activation,
            self.activation_dropout,
            use_bias=self.use_bias,
            **self._options(),
            **self._child("feed_forward"),
        )
        self.feed_forward.build(shape)
        self.feed_forward_residual = self._residual("feed_forward_residual")

    def _build_cross_attention(self, memory_shape: Shape) -> None:
        sequence_width("memory", memory_shape, further_axes=True)
        self.cross_attention = self._attention("cross_attention", memory_shape)
        self.cross_attention_residual = self._residual("cross_attention_residual")

    def _attention(self, name: str, value_shape: Shape, **options: Any) -> MultiHeadAttention:
        attention = MultiHeadAttention(
            self.num_heads,
            self.key_dim,
            self.value_dim,
            self.attention_dropout,
            use_bias=self.use_bias,
            attention_axes=self.attention_axes,
            use_gate=self.use_gate,
            num_key_value_heads=self.num_key_value_heads,
            qk_norm=self.qk_norm,
            scale=self.attention_scale,
            fused=self.fused_attention,
            **options,
            **self._options(),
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

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        expected = self._width if self.built else None
        sequence_width("inputs", inputs_shape, expected, further_axes=True)
        return inputs_shape

    def compute_output_spec(self, inputs: Tensor, memory: Tensor = None, **kwargs: Any) -> Any:
        outputs = keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)
        if not kwargs.get("return_attention_scores"):
            return outputs
        sides = {"self_attention": inputs, "cross_attention": memory}
        shapes = {
            name: Layout(getattr(self, name), inputs, keys, None, causal=False).scores_shape
            for name, keys in sides.items()
            if keys is not None
        }
        return outputs, {
            name: keras.KerasTensor(x, self.compute_dtype) for name, x in shapes.items()
        }
