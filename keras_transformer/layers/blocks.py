"""The encoder's and the decoder's layer, as in the paper's Figure 1."""

from typing import Any

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.base import register
from keras_transformer.layers.block_parts import BlockParts
from keras_transformer.layers.masks import tame_padding
from keras_transformer.layers.protocol import Decoding, LayerStep, NotCacheable, Span


class _Block(BlockParts):
    """The three sub-layers, each as LayerNorm(x + Sublayer(x)) or its pre-norm form."""

    def _attend_to_itself(self, x: Tensor, training: Any, **options: Any) -> tuple[Tensor, Tensor]:
        h = self.self_attention_residual.enter(x)
        update, weights = _with_weights(self.self_attention(h, h, training=training, **options))
        return self.self_attention_residual(x, update, training=training), weights

    def _attend_to(self, memory: Tensor, x: Tensor, training: Any, **options: Any) -> Any:
        h = self.cross_attention_residual.enter(x)
        update, weights = _with_weights(
            self.cross_attention(h, memory, training=training, **options)
        )
        return self.cross_attention_residual(x, update, training=training), weights

    def _feed_forward(self, x: Tensor, training: Any) -> Tensor:
        update = self.feed_forward(self.feed_forward_residual.enter(x), training=training)
        return self.feed_forward_residual(x, update, training=training)


def _with_weights(attended: Any) -> tuple[Tensor, Tensor]:
    return attended if isinstance(attended, tuple) else (attended, None)


@register
class EncoderBlock(_Block):
    """Self-attention, then a feed-forward network, each inside a residual and a normalization.

    Call arguments:
        inputs: `[batch, time, width]`, or with further axes. Its mask hides the padding, and goes
            on to the output.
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
        self.compute_output_shape(inputs.shape)
        mask = inputs_mask if mask is None else mask
        x, own = self._attend_to_itself(
            tame_padding(inputs, mask),
            training,
            value_mask=mask,
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            return_attention_scores=return_attention_scores,
        )
        x = self._feed_forward(x, training)
        return (x, {"self_attention": own}) if return_attention_scores else x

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
        memory_attention_mask: True where a position may see one of the memory's,
            `[batch, time, source time]`.
        use_causal_mask: False lets positions see later ones, as DETR's queries do.
        return_attention_scores: Also return a dict of the `"self_attention"` and
            `"cross_attention"` weights, `[batch, heads, time, keys]`.
        mask, memory_mask: Padding masks in place of those that `inputs` and `memory` carry.
    """

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        super().build(inputs_shape)
        if memory_shape is not None:
            self._build_cross_attention(memory_shape)

    def call(
        self,
        inputs: Tensor,
        memory: Tensor = None,
        *,
        attention_mask: Tensor = None,
        attention_bias: Tensor = None,
        memory_attention_mask: Tensor = None,
        use_causal_mask: bool = True,
        return_attention_scores: bool = False,
        mask: Tensor = None,
        inputs_mask: Tensor = None,
        memory_mask: Tensor = None,
        training: bool | None = None,
    ) -> Any:
        self._check_memory(memory)
        self.compute_output_shape(inputs.shape)
        mask, scores = inputs_mask if mask is None else mask, {}
        x, scores["self_attention"] = self._attend_to_itself(
            tame_padding(inputs, mask),
            training,
            value_mask=mask,
            attention_mask=attention_mask,
            attention_bias=attention_bias,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
        )
        if memory is not None:
            x, scores["cross_attention"] = self._attend_to(
                memory,
                x,
                training,
                value_mask=memory_mask,
                attention_mask=memory_attention_mask,
                return_attention_scores=return_attention_scores,
            )
        x = self._feed_forward(x, training)
        return (x, scores) if return_attention_scores else x

    def start_decoding(
        self,
        decoding: Decoding,
        inputs: Tensor,
        memory: Tensor = None,
        attention_mask: Tensor = None,
        memory_attention_mask: Tensor = None,
        use_causal_mask: bool = True,
        return_attention_scores: bool = False,
        memory_mask: Tensor = None,
    ) -> tuple[LayerStep, Any]:
        attend_to_itself, empty = self.self_attention.start_decoding(
            decoding, inputs, inputs, None, attention_mask, use_causal_mask, return_attention_scores
        )
        feed_forward, _ = self.feed_forward.start_decoding(decoding, inputs)
        if self.cross_attention:
            attend_to_memory, _ = self.cross_attention.start_decoding(
                decoding, inputs, memory, None, memory_attention_mask, value_mask=memory_mask
            )

        def step(
            span: Span, cache: Any, inputs: Tensor, attention_bias: Tensor = None
        ) -> tuple[Tensor, Any]:
            h = self.self_attention_residual.enter(inputs)
            update, cache = attend_to_itself(span, cache, h, h, attention_bias=attention_bias)
            x = self.self_attention_residual(inputs, update)
            if self.cross_attention:
                update, _ = attend_to_memory(span, (), self.cross_attention_residual.enter(x))
                x = self.cross_attention_residual(x, update)
            update, _ = feed_forward(span, (), self.feed_forward_residual.enter(x))
            return self.feed_forward_residual(x, update), cache

        return decoding.takes_spans(step), empty

    def _check_memory(self, memory: Tensor) -> None:
        if (memory is None) != (self.cross_attention is None):
            built = "without" if self.cross_attention is None else "with"
            raise InputError(f"'{self.name}' was built {built} `memory`, and must be called so.")

    def compute_output_spec(self, inputs: Tensor, memory: Tensor = None, **kwargs: Any) -> Any:
        self._check_memory(memory)
        return super().compute_output_spec(inputs, memory, **kwargs)
