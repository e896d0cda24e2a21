"""Brings layers over from Keras and keras-nlp, with their weights.

They have no public view of some of their parts, so this file, alone, reads private ones.
"""

import inspect
import sys
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Shape
from keras_transformer.errors import InputError
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.feed_forward import Activation

_PROJECTIONS = ("query_dense", "key_dense", "value_dense", "output_dense", "gate_dense")
# Settings of attention that have the same name and meaning on both sides.
_SHARED = set(inspect.signature(keras.layers.MultiHeadAttention).parameters)
# The arguments of keras-nlp's calls, and ours. Not `mask`, which would go on to the output.
_ARGUMENTS = {
    "padding_mask": "inputs_mask",
    "decoder_sequence": "inputs",
    "encoder_sequence": "memory",
    "decoder_padding_mask": "inputs_mask",
    "decoder_attention_mask": "attention_mask",
    "encoder_padding_mask": "memory_mask",
    "encoder_attention_mask": "memory_attention_mask",
}


def convert_layer(layer: keras.Layer) -> MultiHeadAttention | EncoderBlock | DecoderBlock:
    """Our counterpart of a built layer, with its settings, its name and a copy of its weights.

    The two give equal outputs wherever the input is not padding.

    Args:
        layer: Keras's `MultiHeadAttention` or `GroupQueryAttention`, or a `TransformerEncoder` or
            `TransformerDecoder` of keras-nlp. A subclass may compute anything, and is refused.
    """
    if (kind := counterparts().get(type(layer))) is None:
        raise InputError(
            "Only Keras's MultiHeadAttention and GroupQueryAttention, and keras-nlp's "
            "TransformerEncoder and TransformerDecoder, can be converted. "
            f"Received: {type(layer).__module__}.{type(layer).__name__}"
        )
    if not layer.built:
        raise InputError(f"Layer '{layer.name}' has no weights yet: build it, or call it once.")
    return _convert_attention(layer) if kind is MultiHeadAttention else _convert_block(layer, kind)


def counterparts() -> dict[type, type]:
    theirs = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
    kinds: dict[type, type] = dict.fromkeys(theirs, MultiHeadAttention)
    if nlp := sys.modules.get("keras_hub"):  # Unless it has been imported, nothing comes from it.
        kinds[nlp.layers.TransformerEncoder] = EncoderBlock
        kinds[nlp.layers.TransformerDecoder] = DecoderBlock
    return kinds


def converted_arguments(theirs: keras.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call to their layer, by the names that ours gives them."""
    given = dict(zip(inspect.signature(theirs.call).parameters, args, strict=False)) | kwargs
    if any("cache" in name and value is not None for name, value in given.items()):
        raise InputError(f"Cannot convert '{theirs.name}': it is called with a cache.")
    return {_ARGUMENTS.get(name, name): x for name, x in given.items() if x is not None}


def _convert_attention(theirs: Any) -> MultiHeadAttention:
    config = theirs.get_config()
    settings = {name: value for name, value in config.items() if name in _SHARED}
    if "head_dim" in config:
        settings |= {"num_heads": config["num_query_heads"], "key_dim": config["head_dim"]}
        settings["num_key_value_heads"] = config["num_key_value_heads"]
    ours = MultiHeadAttention(**settings, **_identity(theirs))
    ours.build(*map(_input_shape, (theirs._query_dense, theirs._value_dense, theirs._key_dense)))
    _copy_attention(theirs, ours)
    return ours


def _convert_block(theirs: Any, kind: Any) -> Any:
    if isinstance(theirs.activation, keras.Layer):
        raise InputError(f"Cannot convert '{theirs.name}': its `activation` is a layer.")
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
        kernel_initializer=theirs.kernel_initializer,
        bias_initializer=theirs.bias_initializer,
        activity_regularizer=theirs.activity_regularizer,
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


def _copy_block(theirs: Any, ours: Any) -> None:
    _copy_attention(theirs._self_attention_layer, ours.self_attention)
    _copy_norm(theirs._self_attention_layer_norm, ours.self_attention_residual)
    if ours.cross_attention is not None:
        _copy_attention(theirs._cross_attention_layer, ours.cross_attention)
        _copy_norm(theirs._cross_attention_layer_norm, ours.cross_attention_residual)
    _copy_dense(theirs._feedforward_intermediate_dense, ours.feed_forward.inner_dense)
    _copy_dense(theirs._feedforward_output_dense, ours.feed_forward.output_dense)
    _copy_norm(theirs._feedforward_layer_norm, ours.feed_forward_residual)


def _copy_attention(theirs: Any, ours: MultiHeadAttention) -> None:
    for name in _PROJECTIONS:
        if hasattr(ours, name):
            _copy_dense(getattr(theirs, f"_{name}"), getattr(ours, name))


def _copy_dense(theirs: Any, ours: keras.layers.Dense) -> None:
    """Keras gives the heads an axis of their own, and its `kernel` includes any LoRA update."""
    if theirs.quantization_mode:
        raise InputError(f"Cannot convert '{theirs.path}': it is quantized. Convert the original.")
    ours.kernel.assign(ops.reshape(theirs.kernel, ours.kernel.shape))
    if ours.use_bias:
        ours.bias.assign(ops.reshape(theirs.bias, ours.bias.shape))


def _copy_norm(theirs: keras.Layer, residual: Any) -> None:
    residual.norm.set_weights(theirs.get_weights())
