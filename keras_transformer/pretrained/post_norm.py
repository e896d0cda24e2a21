"""What BART and Marian share: the paper's blocks, under the same tensor names."""

from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.pretrained.checkpoint import Settings
from keras_transformer.pretrained.logit_bias import LogitBias
from keras_transformer.pretrained.name_table import NameTable
from keras_transformer.pretrained.token_tables import TokenTables

# (config, names, "encoder" or "decoder", that side's path in the checkpoint, token vectors)
AddPositions = Callable[[Settings, NameTable, str, str, Tensor], Tensor]

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}
_LOGIT_BIAS = "final_logits_bias"


def check(config: Settings) -> None:
    config.choice("activation_function", _ACTIVATIONS)
    config.require(normalize_before=False, add_final_layer_norm=False)


def logits(
    config: Settings, names: NameTable, source: Tensor, target: Tensor, add_positions: AddPositions
) -> Tensor:
    # A model saved without its output layer has no "model." in its names.
    root = "model." if any(name.startswith("model.") for name in names.tensors) else ""

    def stack(side: str, x: Tensor, *memory: Tensor) -> Tensor:
        options = _block_options(side, config)
        block_type = DecoderBlock if memory else EncoderBlock
        x = add_positions(config, names, side, root + side, x)
        x = keras.layers.Dropout(options["dropout"], name=f"{side}_dropout")(x)
        for index in range(config[f"{side}_layers"]):
            block = block_type(**options, name=f"{side}_{index}")
            x = block(x, *memory)
            _name_block(names, f"{root}{side}.layers.{index}", block)
        return x

    tables = TokenTables(config, names, root)
    memory = stack("encoder", tables.source(source))
    return _biased(names, tables.logits(stack("decoder", tables.target(target), memory)))


def _block_options(side: str, config: Settings) -> dict[str, Any]:
    return {
        "num_heads": config[f"{side}_attention_heads"],
        "ff_dim": config[f"{side}_ffn_dim"],
        "activation": config.choice("activation_function", _ACTIVATIONS),
        "dropout": config.get("dropout", 0.1),
        "attention_dropout": config.get("attention_dropout", 0.0),
        "activation_dropout": config.get("activation_dropout", 0.0),
    }


def _name_block(names: NameTable, path: str, block: Any) -> None:
    attentions = {"self_attn": (block.self_attention, block.self_attention_residual)}
    if isinstance(block, DecoderBlock):
        attentions["encoder_attn"] = (block.cross_attention, block.cross_attention_residual)
    for kind, (attention, residual) in attentions.items():
        names.add_norm(f"{path}.{kind}_layer_norm", residual.norm)
        for stored, part in _PROJECTIONS.items():
            names.add_dense(f"{path}.{kind}.{stored}", getattr(attention, f"{part}_dense"))
    names.add_dense(f"{path}.fc1", block.feed_forward.inner_dense)
    names.add_dense(f"{path}.fc2", block.feed_forward.output_dense)
    names.add_norm(f"{path}.final_layer_norm", block.feed_forward_residual.norm)


def _biased(names: NameTable, logits: Tensor) -> Tensor:
    """BART's bias is absent or all zeros, and then needs no layer."""
    if _LOGIT_BIAS not in names.tensors or not names.tensors[_LOGIT_BIAS]().any():
        names.add_redundant(_LOGIT_BIAS)
        return logits
    layer = LogitBias(name="logit_bias")
    logits = layer(logits)
    names.add_row(_LOGIT_BIAS, layer.bias)
    return logits
