"""Reads a functional graph as the one form that the engine runs, or names what does not fit.

The engine has no graph. Each of its two stacks is a token table, positions, a normalization,
blocks and another normalization, in that order. The reader walks back from the logits and takes
each of these if it is there. Whatever is left over is refused. `check_options` then
refuses the options of those layers that the engine lacks, or fixes for a whole stack or model.
"""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.decoding.replay.graph import Call, producer
from keras_transformer.errors import InputError
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.embedding import PositionalEmbedding, TokenEmbedding
from keras_transformer.layers.positions import AlibiBias, PositionEncoding, RelativePositionBias
from keras_transformer.layers.residual import RMSNormalization
from keras_transformer.model.seq2seq import Seq2Seq

_NORMS = (keras.layers.LayerNormalization, RMSNormalization)
_EMBEDDINGS = (TokenEmbedding, PositionalEmbedding)
_IDLE = (keras.layers.Dropout, keras.layers.SpatialDropout1D, keras.layers.Identity)
_LOGIT_BIAS = "keras_transformer>LogitBias"  # By name: `serving` may not import `pretrained`.
_PADDING_MASKS = ("mask", "inputs_mask", "memory_mask")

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


@dataclasses.dataclass(frozen=True)
class Stack:
    """The encoder's or the decoder's layers. All but `embedding` and `blocks` may be None."""

    embedding: TokenEmbedding
    positions: PositionEncoding | None
    first_norm: Any
    blocks: list[Any]
    position_bias: Any
    last_norm: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """A whole model. `projection` is a `Dense`, or an embedding whose table gives the logits."""

    encoder: Stack
    decoder: Stack
    output_scale: float
    projection: Any
    logit_bias: Any


def refusal(layer: Any, reason: str) -> InputError:
    return InputError(
        f"CTranslate2 cannot run '{layer.name}' ({type(layer).__name__}): {reason}. "
        "The SavedModel export has no such limit."
    )


def read_layout(model: Seq2Seq) -> Layout:
    inputs = model.replay.outline.inputs
    if set(inputs) != {"source", "target"}:
        raise InputError(
            "The CTranslate2 export takes an encoder-decoder model with the inputs 'source' and "
            f"'target' and no others. Received: {sorted(inputs)}"
        )
    walk = _Walk(model.replay.outline.logits)
    if getattr(walk.layer, "activation", None) is keras.activations.softmax:
        walk.take(keras.layers.Activation)  # The engine ends with a softmax of its own.
    is_biased = keras.saving.get_registered_name(type(walk.layer)) == _LOGIT_BIAS
    logit_bias = walk.take(type(walk.layer)) if is_biased else None
    projection = walk.need(keras.layers.Dense, *_EMBEDDINGS, role="a Dense or a reversed embedding")
    scale = _output_scale(walk.take(keras.layers.Rescaling))
    decoder, calls = _stack(walk, DecoderBlock, inputs["target"])
    memory = _Walk(_shared_argument(calls, "memory", required=True))
    encoder, encoder_calls = _stack(memory, EncoderBlock, inputs["source"])
    _check_masks(encoder_calls, ("mask", "inputs_mask"), encoder.embedding)
    _check_masks(calls, ("memory_mask",), encoder.embedding)
    _check_masks(calls, ("mask", "inputs_mask"), decoder.embedding)
    return Layout(encoder, decoder, scale, projection, logit_bias)


class _Walk:
    """Steps back along each call's first argument, past the layers that act only in training."""

    def __init__(self, tensor: keras.KerasTensor) -> None:
        self._go_to(tensor)

    def _go_to(self, tensor: keras.KerasTensor) -> None:
        self.tensor, self.call = tensor, producer(tensor)
        self.layer = self.call.operation
        if type(self.layer) in _IDLE or _casts_ids(self.call):
            self._go_to(_first_argument(self.call))

    def take(self, *kinds: type) -> Any:
        """The layer here, if it is one of `kinds`. A subclass is not: it may compute anything."""
        layer = self.layer
        if type(layer) not in kinds:
            return None
        self._go_to(_first_argument(self.call))
        return layer

    def need(self, *kinds: type, role: str) -> Any:
        if type(self.layer) not in kinds:
            raise refusal(self.layer, f"in this place the engine can only have {role}")
        return self.take(*kinds)


def _first_argument(call: Call) -> keras.KerasTensor:
    return call.args[0] if call.args else call.kwargs.get("inputs", call.inputs[0])


def _casts_ids(call: Call) -> bool:
    """An embedding adds such a cast to an input that was declared as floats."""
    is_cast = type(call.operation).__name__ == "Cast" and call.outputs[0].dtype == "int32"
    return is_cast and isinstance(producer(call.inputs[0]).operation, keras.layers.InputLayer)


def _output_scale(layer: Any) -> float:
    if layer is None:
        return 1.0
    if np.ndim(layer.scale) or np.any(layer.offset):
        raise refusal(layer, "the engine takes one `scale` and no `offset`")
    return float(layer.scale)


def _stack(walk: _Walk, block_type: type, ids: keras.KerasTensor) -> tuple[Stack, list[Call]]:
    last_norm = walk.take(*_NORMS)
    calls = [walk.call]
    walk.need(block_type, role=f"a plain {block_type.__name__}")
    while type(walk.layer) is block_type:
        calls.insert(0, walk.call)
        walk.take(block_type)
    first_norm, positions = walk.take(*_NORMS), walk.take(PositionEncoding)
    embedding = walk.need(*_EMBEDDINGS, role="a TokenEmbedding or a PositionalEmbedding")
    if walk.tensor is not ids:
        raise refusal(walk.layer, f"'{embedding.name}' must read the input '{ids.name}' itself")
    if isinstance(embedding, PositionalEmbedding):
        if positions is not None:
            raise refusal(positions, f"'{embedding.name}' has already added positions")
        positions = embedding.positions
    _check_arguments(calls)
    blocks = [call.operation for call in calls]
    bias = _position_bias(calls)
    return Stack(embedding, positions, first_norm, blocks, bias, last_norm), calls


def _check_arguments(calls: list[Call]) -> None:
    known = {"inputs", "memory", "attention_bias", "training", "return_attention_scores"}
    for call in calls:
        for name in sorted(call.kwargs.keys() - known - set(_PADDING_MASKS)):
            if call.kwargs[name] is not None:
                raise refusal(call.operation, f"the engine takes no `{name}`")


def _shared_argument(calls: list[Call], name: str, required: bool = False) -> Any:
    """The tensor that every block of a stack gets as `name`."""

    def given(call: Call) -> Any:
        return call.args[1] if name == "memory" and len(call.args) > 1 else call.kwargs.get(name)

    for call in calls:
        if given(call) is not given(calls[0]) or (required and given(call) is None):
            raise refusal(call.operation, f"every block of a stack must get the same `{name}`")
    return given(calls[0])


def _position_bias(calls: list[Call]) -> Any:
    bias = _shared_argument(calls, "attention_bias")
    if bias is None:
        return None
    if not isinstance(bias, keras.KerasTensor):
        raise refusal(calls[0].operation, "the engine takes no constant `attention_bias`")
    return _Walk(bias).need(RelativePositionBias, AlibiBias, role="a position bias")


def _check_masks(calls: list[Call], names: tuple[str, ...], embedding: TokenEmbedding) -> None:
    """The engine hides padding and nothing else, so each mask is tried on every other id."""
    real = np.setdiff1d(np.arange(embedding.vocab_size), [embedding.pad_id or 0])
    ids = ops.convert_to_tensor(real[None].astype("int32"))
    for call in calls:
        for name in names:
            mask = call.kwargs.get(name)
            if mask is not None and not ops.convert_to_numpy(_value(mask, ids)).all():
                raise refusal(call.operation, f"its `{name}` hides more than padding")


def _value(tensor: Any, ids: Any) -> Any:
    if not isinstance(tensor, keras.KerasTensor):
        return tensor
    call = producer(tensor)
    if isinstance(call.operation, keras.layers.InputLayer):
        return ids
    values = {id(argument): _value(argument, ids) for argument in call.inputs}
    call.run(values)
    return values[id(tensor)]


def check_options(layout: Layout) -> None:
    for stack in (layout.encoder, layout.decoder):
        for block in stack.blocks:
            _check_block(block, stack.blocks[0])
        _check_positions(stack, is_encoder=stack is layout.encoder)
    _check_norms(layout)
    if layout.encoder.embedding.pad_id is None:
        raise refusal(layout.encoder.embedding, "with `pad_id=None`, padding would be attended to")
    logits = getattr(layout.projection, "units", None) or layout.projection.vocab_size
    if logits != (ids := layout.decoder.embedding.vocab_size):
        raise refusal(layout.projection, f"it gives {logits} logits, but the target has {ids} ids")
    harmless = (None, keras.activations.linear, keras.activations.softmax)
    if getattr(layout.projection, "activation", None) not in harmless:
        raise refusal(layout.projection, "the logits can have no `activation` but softmax")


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
    for name in ("sliding_window", "qk_norm", "use_gate"):
        if getattr(block, name):
            raise refusal(block, f"the export has no `{name}`")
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
