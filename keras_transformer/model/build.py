"""The ready-made model, built from the public layers."""

from typing import Any

import keras

from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.embedding import PositionalEmbedding, TokenEmbedding
from keras_transformer.layers.position_bias import AlibiBias, RelativePositionBias
from keras_transformer.layers.residual import make_normalization
from keras_transformer.model.config import TransformerConfig
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.text.nlp_tokenizer import as_tokenizer
from keras_transformer.text.tokenizer import BaseTokenizer

__all__ = ["build_transformer"]

_BLOCK_OPTIONS = [
    "num_heads",
    "ff_dim",
    "dropout",
    "attention_dropout",
    "activation_dropout",
    "activation",
    "norm_first",
    "normalization",
    "num_key_value_heads",
    "use_bias",
    "fused_attention",
]


def build_transformer(
    config: TransformerConfig | str,
    tokenizer: Any,
    source_tokenizer: Any = None,
    *,
    dtype: str | None = None,
) -> Seq2Seq:
    """An encoder-decoder Transformer whose logits are tied to its target embedding.

    Args:
        config: A `TransformerConfig`, or the name of a preset.
        tokenizer: Sets the vocabulary. Source and target share it, and one table.
        source_tokenizer: Gives the source a vocabulary and a table of its own.
        dtype: A dtype policy, such as `"mixed_bfloat16"`; by default, Keras's global one.
    """
    config = TransformerConfig.preset(config) if isinstance(config, str) else config
    tokenizer = as_tokenizer(tokenizer)
    source_tokenizer = source_tokenizer and as_tokenizer(source_tokenizer)
    embed = _embedding("embedding", config, tokenizer, dtype)
    embed_source = embed
    if source_tokenizer is not None:
        embed_source = _embedding("source_embedding", config, source_tokenizer, dtype)

    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    memory = _stack("encoder", config, dtype, embed_source(source))
    hidden = _stack("decoder", config, dtype, embed(target), memory)
    return Seq2Seq(
        {"source": source, "target": target},
        embed(hidden, reverse=True),
        name="transformer",
        tokenizer=tokenizer,
        source_tokenizer=source_tokenizer,
    )


def _embedding(
    name: str, config: TransformerConfig, tokenizer: BaseTokenizer, dtype: str | None
) -> TokenEmbedding:
    shared: dict[str, Any] = {
        "pad_id": tokenizer.pad_id,
        "mask_first": tokenizer.start_id != tokenizer.pad_id,
        "name": name,
        "dtype": dtype,
    }
    if config.positions not in ("sinusoidal", "learned"):
        return TokenEmbedding(tokenizer.vocab_size, config.d_model, **shared)
    return PositionalEmbedding(
        tokenizer.vocab_size,
        config.d_model,
        positions=config.positions,
        max_length=config.max_length if config.positions == "learned" else None,
        **shared,
    )


def _stack(
    name: str, config: TransformerConfig, dtype: str | None, x: Tensor, *memory: Tensor
) -> Tensor:
    options = {option: getattr(config, option) for option in _BLOCK_OPTIONS}
    options.update(rotary_base=10_000.0 if config.positions == "rotary" else None, dtype=dtype)
    block, depth = (
        (DecoderBlock, config.decoder_layers) if memory else (EncoderBlock, config.encoder_layers)
    )
    bias = _position_bias(config, not memory, name=f"{name}_position_bias", dtype=dtype)
    relative = {} if bias is None else {"attention_bias": bias(x)}
    x = keras.layers.Dropout(config.dropout, name=f"{name}_dropout", dtype=dtype)(x)
    for index in range(depth):
        x = block(**options, name=f"{name}_{index}")(x, *memory, **relative)
    if not config.norm_first:
        return x
    kind, use_bias = config.normalization, config.use_bias
    return make_normalization(kind, 1e-5, use_bias, name=f"{name}_norm", dtype=dtype)(x)


def _position_bias(config: TransformerConfig, bidirectional: bool, **kwargs: Any) -> Any:
    if config.positions == "relative":
        return RelativePositionBias(config.num_heads, bidirectional=bidirectional, **kwargs)
    return AlibiBias(config.num_heads, **kwargs) if config.positions == "alibi" else None
