"""Puts our weights into the engine's description of a Transformer."""

from typing import Any

import keras
import numpy as np
from ctranslate2 import specs
from ctranslate2.specs import common_spec
from keras import ops

from keras_transformer.layers.positions import AlibiBias, PositionEncoding, RelativePositionBias
from keras_transformer.layers.residual import RMSNormalization
from keras_transformer.serving.ctranslate2.layout import (
    ACTIVATIONS,
    Layout,
    Stack,
    activation_name,
    head_width,
    refusal,
)

# The engine's own sinusoids have other frequencies, so ours go in as a table of this many rows.
_FIXED_POSITIONS = 2048


def transformer_spec(layout: Layout) -> Any:
    encoder = specs.TransformerEncoderSpec(**_stack_options(layout.encoder))
    decoder = specs.TransformerDecoderSpec(
        **_stack_options(layout.decoder), alibi=isinstance(layout.decoder.position_bias, AlibiBias)
    )
    _set_stack(encoder, encoder.embeddings[0], layout.encoder)
    _set_stack(decoder, decoder.embeddings, layout.decoder)
    _set_logits(decoder, layout)
    spec = specs.TransformerSpec(encoder, decoder)
    spec.config.layer_norm_epsilon = float(layout.encoder.blocks[0].norm_epsilon)
    return spec


def _stack_options(stack: Stack) -> dict[str, Any]:
    block = stack.blocks[0]
    rotary = {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": block.rotary_base}
    return {
        "num_layers": len(stack.blocks),
        "num_heads": block.num_heads,
        "head_dim": head_width(block),
        "activation": specs.Activation[ACTIVATIONS[activation_name(block)]],
        "ffn_glu": hasattr(block.feed_forward, "gate_dense"),
        "layernorm_embedding": stack.first_norm is not None,
        "no_final_norm": stack.last_norm is None,
        "relative_attention_bias": isinstance(stack.position_bias, RelativePositionBias),
        **(rotary if block.rotary_base else {}),
    }


def _set_stack(spec: Any, embeddings: Any, stack: Stack) -> None:
    # Only now, as a spec that is made post-norm has no place for a last normalization.
    spec.pre_norm = bool(stack.blocks[0].norm_first)
    spec.scale_embeddings = bool(stack.embedding.scale)
    embeddings.weight = _array(stack.embedding.embeddings)
    if stack.position_bias is None and not stack.blocks[0].rotary_base:
        spec.position_encodings.encodings = position_table(stack)
    if stack.first_norm is not None:
        spec.layernorm_embedding = _norm(stack.first_norm)
    if stack.last_norm is not None:
        spec.layer_norm = _norm(stack.last_norm)
    for layer, block in zip(spec.layer, stack.blocks, strict=True):
        _set_block(layer, block)
        if isinstance(bias := stack.position_bias, RelativePositionBias):
            layer.self_attention.relative_attention_bias = _array(bias.table)
            layer.self_attention.relative_attention_max_distance = np.int32(bias.max_distance)


def position_table(stack: Stack) -> np.ndarray:
    """`[positions, width]`. Without a table the engine would add its own, so none means zeros."""
    zeros = np.zeros((1, _FIXED_POSITIONS, stack.embedding.d_model), "float32")
    if stack.positions is None:
        return zeros[0]
    if stack.positions.kind == "learned":
        return _array(stack.positions.table)
    return _array(PositionEncoding(stack.positions.kind, dtype="float32")(zeros)[0])


def _set_block(spec: Any, block: Any) -> None:
    _set_attention(spec.self_attention, block.self_attention, block.self_attention_residual)
    if hasattr(spec, "attention"):
        _set_attention(spec.attention, block.cross_attention, block.cross_attention_residual)
    network = block.feed_forward
    spec.ffn.layer_norm = _norm(block.feed_forward_residual.norm)
    _set_linear(spec.ffn.linear_0, _matrix(getattr(network, "gate_dense", network.inner_dense)))
    if hasattr(network, "gate_dense"):
        _set_linear(spec.ffn.linear_0_noact, _matrix(network.inner_dense))
    _set_linear(spec.ffn.linear_1, _matrix(network.output_dense))


def _set_attention(spec: Any, attention: Any, residual: Any) -> None:
    query = _matrix(attention.query_dense)
    key, value = (_per_head(attention, d) for d in (attention.key_dense, attention.value_dense))
    # The engine fuses the projections that read the same input.
    fused = [(query, key, value)] if len(spec.linear) == 2 else [(query,), (key, value)]
    for linear, parts in zip(
        spec.linear, [*fused, (_matrix(attention.output_dense),)], strict=True
    ):
        _set_linear(linear, *parts)
    spec.layer_norm = _norm(residual.norm)
    if attention.scale is not None:
        spec.queries_scale = float(attention.scale)


Matrix = tuple[np.ndarray, np.ndarray]  # [outputs, inputs] and the bias


def _matrix(dense: keras.layers.Dense) -> Matrix:
    if dense.quantization_mode:
        raise refusal(dense, "it is already quantized; export the float model with `quantization`")
    bias = _array(dense.bias) if dense.use_bias else np.zeros(dense.units, "float32")
    return _array(dense.kernel).T, bias  # `kernel` includes any LoRA update.


def _per_head(attention: Any, dense: keras.layers.Dense) -> Matrix:
    """Grouped keys or values, repeated for each head of their group."""
    groups = attention.num_key_value_heads or attention.num_heads
    rows = np.arange(dense.units).reshape(groups, -1).repeat(attention.num_heads // groups, axis=0)
    weight, bias = _matrix(dense)
    return weight[rows.ravel()], bias[rows.ravel()]


def _set_linear(spec: Any, *parts: Matrix) -> None:
    spec.weight, bias = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if bias.any():
        spec.bias = bias


def _set_logits(decoder: Any, layout: Layout) -> None:
    projection = layout.projection
    if isinstance(projection, keras.layers.Dense):
        weight, bias = _matrix(projection)
    else:
        weight, bias = _array(projection.embeddings), np.zeros(projection.vocab_size, "float32")
    if layout.logit_bias is not None:
        bias = bias + _array(layout.logit_bias.bias)
    _set_linear(decoder.projection, (weight, bias))
    if layout.output_scale != 1:
        decoder.scale_outputs = layout.output_scale


def _norm(layer: Any) -> Any:
    spec = common_spec.LayerNormSpec(rms_norm=isinstance(layer, RMSNormalization))
    if isinstance(layer, RMSNormalization):
        spec.gamma = _array(layer.scale)
        return spec
    width = layer.get_build_config()["input_shape"][-1]
    spec.gamma = _array(layer.gamma) if layer.scale else np.ones(width, "float32")
    spec.beta = _array(layer.beta) if layer.center else np.zeros(width, "float32")
    return spec


def _array(weight: Any) -> np.ndarray:
    """A copy, because the engine quantizes in place."""
    return np.array(ops.convert_to_numpy(ops.cast(weight, "float32")))
