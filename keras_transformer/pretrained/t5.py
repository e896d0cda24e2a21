"""T5 (Raffel et al., 2020), with the gated and untied form of T5 1.1 and Flan-T5."""

from typing import Any

import keras

from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.positions import RelativePositionBias
from keras_transformer.layers.residual import RMSNormalization
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable
from keras_transformer.pretrained.token_tables import TokenTables
from keras_transformer.pretrained.vocabularies import t5_proto
from keras_transformer.text.tokenizers.base import BaseTokenizer
from keras_transformer.text.tokenizers.sentencepiece import Tokenizer

ARCHITECTURES = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model")

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-gelu": "geglu_tanh",
    "gated-relu": "reglu",
    "gated-silu": "swiglu",
}
# The first checkpoints hold this table, which their cross-attention has never used.
_UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def check(config: Settings) -> None:
    kind = config.setdefault("feed_forward_proj", "relu")
    config.choice("feed_forward_proj", _ACTIVATIONS)
    function = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    config.require(dense_act_fn=function, is_gated_act=kind.startswith("gated-"))


def tokenizers(
    checkpoint: Checkpoint, generation: Generation, prefix: str
) -> dict[str, BaseTokenizer]:
    tokenizer = Tokenizer(
        t5_proto(checkpoint), target_start=generation.target_start, **generation.special_ids
    )
    tokenizer.source_start = tuple(tokenizer.encode([prefix])[0])
    return {"tokenizer": tokenizer}


def logits(config: Settings, names: NameTable, source: Tensor, target: Tensor) -> Tensor:
    tables = TokenTables(config, names)
    names.add_redundant(_UNUSED_BIAS)
    memory = _stack("encoder", config, names, tables.source(source))
    hidden = _stack("decoder", config, names, tables.target(target), memory)
    if config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)):
        hidden = keras.layers.Rescaling(config["d_model"] ** -0.5, name="decoder_scale")(hidden)
    return tables.logits(hidden)


def _stack(side: str, config: Settings, names: NameTable, x: Tensor, *memory: Tensor) -> Tensor:
    options = _block_options(config)
    block_type = DecoderBlock if memory else EncoderBlock
    bias = _position_bias(side, config, names, x)
    x = keras.layers.Dropout(options["dropout"], name=f"{side}_dropout")(x)
    for index in range(config.get(f"num_{side}_layers", config["num_layers"])):
        block = block_type(**options, name=f"{side}_{index}")
        x = block(x, *memory, attention_bias=bias)
        _name_block(names, f"{side}.block.{index}.layer", block)
    norm = RMSNormalization(options["norm_epsilon"], name=f"{side}_norm")
    x = norm(x)
    names.add_norm(f"{side}.final_layer_norm", norm)
    return keras.layers.Dropout(options["dropout"], name=f"{side}_output_dropout")(x)


def _block_options(config: Settings) -> dict[str, Any]:
    rate = config.get("dropout_rate", 0.1)
    return {
        "num_heads": config["num_heads"],
        "key_dim": config["d_kv"],
        "ff_dim": config["d_ff"],
        "activation": config.choice("feed_forward_proj", _ACTIVATIONS),
        "dropout": rate,
        "attention_dropout": rate,
        "activation_dropout": rate,
        "attention_scale": 1.0,
        "norm_first": True,
        "normalization": "rms",
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-6),
        "use_bias": False,
    }


def _position_bias(side: str, config: Settings, names: NameTable, x: Tensor) -> Tensor:
    layer = RelativePositionBias(
        config["num_heads"],
        config.get("relative_attention_num_buckets", 32),
        config.get("relative_attention_max_distance", 128),
        bidirectional=side == "encoder",
        name=f"{side}_position_bias",
    )
    bias = layer(x)
    names.add(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", layer.table)
    return bias


def _name_block(names: NameTable, path: str, block: Any) -> None:
    """T5 numbers a block's sub-layers in their order."""
    attentions = {"SelfAttention": (block.self_attention, block.self_attention_residual)}
    if isinstance(block, DecoderBlock):
        attentions["EncDecAttention"] = (block.cross_attention, block.cross_attention_residual)
    for number, (kind, (attention, residual)) in enumerate(attentions.items()):
        names.add_norm(f"{path}.{number}.layer_norm", residual.norm)
        for part in ("query", "key", "value", "output"):
            names.add_dense(
                f"{path}.{number}.{kind}.{part[0]}", getattr(attention, f"{part}_dense")
            )
    last, network = f"{path}.{len(attentions)}", block.feed_forward
    names.add_norm(f"{last}.layer_norm", block.feed_forward_residual.norm)
    names.add_dense(f"{last}.DenseReluDense.wo", network.output_dense)
    if hasattr(network, "gate_dense"):
        names.add_dense(f"{last}.DenseReluDense.wi_0", network.gate_dense)
        names.add_dense(f"{last}.DenseReluDense.wi_1", network.inner_dense)
    else:
        names.add_dense(f"{last}.DenseReluDense.wi", network.inner_dense)
