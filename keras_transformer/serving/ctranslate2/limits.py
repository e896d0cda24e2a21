"""The options of our layers that the engine lacks, or fixes for a whole stack or model."""

from typing import Any

import keras

from keras_transformer.layers.positions import AlibiBias, RelativePositionBias
from keras_transformer.serving.ctranslate2.layout import Layout, Stack, refusal

# Our name for each activation, and the engine's.
ACTIVATIONS = {
    **dict.fromkeys(["relu", "reglu"], "RELU"),
    **dict.fromkeys(["gelu", "geglu"], "GELU"),
    **dict.fromkeys(["gelu_tanh", "geglu_tanh"], "GELUTanh"),
    **dict.fromkeys(["silu", "swish", "swiglu"], "SWISH"),
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
}

_PER_STACK = ("num_heads", "norm_first", "activation", "rotary_base", "key_dim")


def check_limits(layout: Layout) -> None:
    for stack in (layout.encoder, layout.decoder):
        for block in stack.blocks:
            _check_block(block, stack.blocks[0])
        _check_positions(stack, is_encoder=stack is layout.encoder)
    _check_norms(layout)
    if layout.encoder.embedding.pad_id is None:
        raise refusal(layout.encoder.embedding, "with `pad_id=None`, padding would be attended to")
    if getattr(layout.projection, "activation", None) not in (None, keras.activations.linear):
        raise refusal(layout.projection, "the logits can have no `activation`")


def activation_name(block: Any) -> str:
    """One of Keras's own functions counts as its name."""
    if isinstance(block.activation, str):
        return block.activation
    known = (
        name for name in ACTIVATIONS if getattr(keras.activations, name, None) is block.activation
    )
    return next(known, repr(block.activation))


def head_width(block: Any) -> int:
    return block.self_attention.query_dense.units // block.num_heads


def _check_block(block: Any, first: Any) -> None:
    if activation_name(block) not in ACTIVATIONS:
        raise refusal(
            block, f"activation={block.activation!r} is not among {', '.join(ACTIVATIONS)}"
        )
    if block.value_dim not in (None, head_width(block)):
        raise refusal(block, f"value_dim={block.value_dim} differs from `key_dim`")
    for name in _PER_STACK:
        if (own := getattr(block, name)) != (other := getattr(first, name)):
            raise refusal(
                block, f"it has {name}={own!r}, but '{first.name}' in its stack has {other!r}"
            )


def _check_positions(stack: Stack, is_encoder: bool) -> None:
    bias, first = stack.position_bias, stack.blocks[0]
    if stack.positions is not None and (bias is not None or first.rotary_base):
        option = "`rotary_base`" if bias is None else f"'{bias.name}'"
        raise refusal(first, f"the engine cannot combine {option} with added positions")
    if bias is not None and bias.num_heads != first.num_heads:
        raise refusal(bias, f"num_heads={bias.num_heads} differs from that of '{first.name}'")
    if isinstance(bias, AlibiBias) and is_encoder:
        raise refusal(bias, "the engine's encoder has no ALiBi")
    if isinstance(bias, RelativePositionBias) and bias.bidirectional != is_encoder:
        raise refusal(bias, f"in this stack it must have bidirectional={is_encoder}")


def _check_norms(layout: Layout) -> None:
    first = layout.encoder.blocks[0]
    for stack in (layout.encoder, layout.decoder):
        norms = [norm for norm in (stack.first_norm, stack.last_norm) if norm is not None]
        for layer in (*stack.blocks, *norms):
            epsilon = layer.epsilon if layer in norms else layer.norm_epsilon
            if epsilon != first.norm_epsilon:
                raise refusal(
                    layer,
                    f"the engine has one epsilon for a whole model, and here it is {epsilon}, "
                    f"but {first.norm_epsilon} in '{first.name}'",
                )
        for norm in norms:
            if keras.tree.flatten(getattr(norm, "axis", -1)) not in ([-1], [2]):
                raise refusal(norm, f"it has axis={norm.axis}, and not the last alone")
            if getattr(norm, "rms_scaling", False):
                raise refusal(norm, "the engine has no `rms_scaling`")
