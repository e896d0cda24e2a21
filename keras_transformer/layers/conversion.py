"""Brings layers over from Keras and keras-nlp, with their weights.

keras-nlp's blocks have no public view of their parts, so this file, alone, reads private ones.
"""

import sys
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Shape
from keras_transformer.errors import InputError
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.feed_forward import Activation

_PROJECTIONS = ("query_dense", "key_dense", "value_dense", "output_dense")
_LACKING = (
    "use_gate",
    "sliding_window",
    "kernel_regularizer",
    "bias_regularizer",
    "activity_regularizer",
    "kernel_constraint",
    "bias_constraint",
)


def convert_layer(layer: keras.Layer) -> MultiHeadAttention | EncoderBlock | DecoderBlock:
    """Our counterpart of a built layer, with its settings, its name and a copy of its weights.

    The two give equal outputs wherever the input is not padding.

    Args:
        layer: A `keras.layers.MultiHeadAttention`, or a `TransformerEncoder` or
            `TransformerDecoder` of keras-nlp. A subclass may compute anything, and is refused.
    """
    kind = _counterpart(layer)
    if not layer.built:
        raise InputError(f"Layer '{layer.name}' has no weights yet: build it, or call it once.")
    if kind is MultiHeadAttention:
        return _convert_attention(layer)
    return _convert_block(layer, kind)


def _counterpart(layer: Any) -> Any:
    kinds: dict[type, type] = {keras.layers.MultiHeadAttention: MultiHeadAttention}
    if nlp := sys.modules.get("keras_hub"):  # Unless it has been imported, nothing comes from it.
        kinds[nlp.layers.TransformerEncoder] = EncoderBlock
        kinds[nlp.layers.TransformerDecoder] = DecoderBlock
    if type(layer) not in kinds:
        raise InputError(
            "`convert_layer` takes Keras's MultiHeadAttention, or keras-nlp's TransformerEncoder "
            f"or TransformerDecoder. Received: {type(layer).__module__}.{type(layer).__name__}"
        )
    return kinds[type(layer)]


def _convert_attention(theirs: Any) -> MultiHeadAttention:
    _refuse(theirs, _lacking_in_attention(theirs))
    ours = MultiHeadAttention(
        theirs.num_heads,
        theirs.key_dim,
        theirs.value_dim,
        theirs.dropout,
        use_bias=theirs.use_bias,
        output_dim=theirs.output_dense.kernel.shape[-1],
        **_identity(theirs),
    )
    ours.build(*map(_input_shape, (theirs.query_dense, theirs.value_dense, theirs.key_dense)))
    _copy_attention(theirs, ours)
    return ours


def _convert_block(theirs: Any, kind: Any) -> Any:
    _refuse(theirs, _lacking_in_block(theirs))
    own, cross = theirs._self_attention_layer, getattr(theirs, "_cross_attention_layer", None)
    ours = kind(
        theirs.num_heads,
        theirs.intermediate_dim,
        theirs.dropout,
        attention_dropout=theirs.dropout,
        norm_first=theirs.normalize_first,
        norm_epsilon=theirs.layer_norm_epsilon,
        activation=_by_name_if_stock(theirs.activation),
        key_dim=own.key_dim,  # It rounds down where the heads do not divide the width.
        **_identity(theirs),
    )
    ours.build(*(_input_shape(part.value_dense) for part in (own, cross) if part is not None))
    _copy_block(theirs, ours)
    return ours


def _identity(layer: keras.Layer) -> dict[str, Any]:
    return {"name": layer.name, "dtype": layer.dtype_policy, "trainable": layer.trainable}


def _input_shape(projection: Any) -> Shape:
    return (None, None, projection.kernel.shape[0])


def _by_name_if_stock(activation: Any) -> Activation:
    name = getattr(activation, "__name__", "")
    return name if getattr(keras.activations, name, None) is activation else activation


def _refuse(layer: keras.Layer, lacking: Iterator[str]) -> None:
    if names := ", ".join(lacking):
        raise InputError(
            f"Cannot convert '{layer.name}': our layers lack {names}. Make it without that."
        )


def _lacking_in_attention(attention: Any) -> Iterator[str]:
    config = attention.get_config()
    yield from (f"`{name}`" for name in _LACKING if config.get(name))
    if len(config["output_shape"] or ()) > 1:
        yield "an `output_shape` of several axes"
    input_axes = attention.query_dense.equation.partition(",")[0]
    if len(input_axes) != 3 or tuple(attention.attention_axes) not in ((1,), (-2,)):
        yield "inputs or `attention_axes` beyond [batch, time, width]"


def _lacking_in_block(block: Any) -> Iterator[str]:
    yield from _lacking_in_attention(block._self_attention_layer)
    if block.activity_regularizer is not None:
        yield "`activity_regularizer`"
    if isinstance(block.activation, keras.Layer):
        yield "a layer as `activation`"


def _copy_block(theirs: Any, ours: Any) -> None:
    _copy_attention(theirs._self_attention_layer, ours.self_attention)
    _copy_norm(theirs._self_attention_layer_norm, ours.self_attention_residual)
    if getattr(ours, "cross_attention", None) is not None:
        _copy_attention(theirs._cross_attention_layer, ours.cross_attention)
        _copy_norm(theirs._cross_attention_layer_norm, ours.cross_attention_residual)
    _copy_dense(theirs._feedforward_intermediate_dense, ours.feed_forward.inner_dense)
    _copy_dense(theirs._feedforward_output_dense, ours.feed_forward.output_dense)
    _copy_norm(theirs._feedforward_layer_norm, ours.feed_forward_residual)


def _copy_attention(theirs: Any, ours: MultiHeadAttention) -> None:
    for name in _PROJECTIONS:
        _copy_dense(getattr(theirs, name), getattr(ours, name))


def _copy_dense(theirs: Any, ours: keras.layers.Dense) -> None:
    """Keras gives the heads an axis of their own, and its `kernel` includes any LoRA update."""
    if theirs.quantization_mode:
        raise InputError(f"Cannot convert '{theirs.path}': it is quantized. Convert the original.")
    ours.kernel.assign(ops.reshape(theirs.kernel, ours.kernel.shape))
    if ours.use_bias:
        ours.bias.assign(ops.reshape(theirs.bias, ours.bias.shape))


def _copy_norm(theirs: keras.Layer, residual: Any) -> None:
    residual.norm.set_weights(theirs.get_weights())
