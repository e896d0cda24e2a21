"""The ready-made model, built from the public layers, and the shapes that it comes in."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError, check_choice, check_positive, check_rates
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.embedding import PositionalEmbedding, TokenEmbedding
from keras_transformer.layers.feed_forward import resolve_activation
from keras_transformer.layers.positions import AlibiBias, PositionBias, RelativePositionBias
from keras_transformer.layers.residual import NORMALIZATIONS, make_normalization
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.tokenizers.base import BaseTokenizer
from keras_transformer.tokenizers.wrapping import as_tokenizers

# Each makes a stack's bias from the number of heads, and whether that stack looks both ways.
BIASES: dict[str, Callable[..., PositionBias]] = {
    "alibi": lambda heads, bidirectional, **kwargs: AlibiBias(heads, **kwargs),
    "relative": RelativePositionBias,
}
POSITIONS = ("sinusoidal", "learned", "rotary", *BIASES)

_TINY = {
    "encoder_layers": 4,
    "decoder_layers": 4,
    "d_model": 128,
    "num_heads": 4,
    "ff_dim": 256,
    "dropout": 0.15,
    "norm_first": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _TINY,
    "student": {**_TINY, "encoder_layers": 6, "decoder_layers": 1, "dropout": 0.05},
    "small": {"d_model": 256, "num_heads": 4, "ff_dim": 1024, "norm_first": True},
    "base": {},
    "big": {"d_model": 1024, "num_heads": 16, "ff_dim": 4096, "dropout": 0.3},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """What `build_transformer` builds. The defaults are the paper's base model.

    Attributes:
        encoder_layers, decoder_layers: Blocks in each stack.
        d_model: The model's width.
        positions: `"sinusoidal"`, `"learned"`, `"rotary"`, `"alibi"` or `"relative"` (T5's).
        max_length: The rows of a learned position table.
        dropout: Rate on the embeddings and on each sub-layer's output.

    The others are those of `EncoderBlock` and `DecoderBlock`.
    """

    encoder_layers: int = 6
    decoder_layers: int = 6
    d_model: int = 512
    num_heads: int = 8
    ff_dim: int = 2048
    positions: str = "sinusoidal"
    max_length: int = 512
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    activation: str = "relu"
    norm_first: bool = False
    normalization: str = "layer"
    num_key_value_heads: int | None = None
    use_bias: bool = True
    fused_attention: bool = False

    def __post_init__(self) -> None:
        check_positive(encoder_layers=self.encoder_layers, decoder_layers=self.decoder_layers)
        check_positive(d_model=self.d_model, num_heads=self.num_heads, ff_dim=self.ff_dim)
        check_positive(max_length=self.max_length, num_key_value_heads=self.num_key_value_heads)
        check_rates(dropout=self.dropout, attention_dropout=self.attention_dropout)
        check_rates(activation_dropout=self.activation_dropout)
        check_choice("positions", self.positions, POSITIONS)
        check_choice("normalization", self.normalization, NORMALIZATIONS)
        resolve_activation(self.activation)
        if self.d_model % self.num_heads:
            raise InputError(f"num_heads={self.num_heads} does not divide d_model={self.d_model}.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "TransformerConfig":
        """`"tiny"`, `"student"`, `"small"`, `"base"` or `"big"`, with any attributes changed."""
        check_choice("preset", name, PRESETS)
        return cls(**{**PRESETS[name], **changes})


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
    tokenizer, source_tokenizer = as_tokenizers(tokenizer, source_tokenizer)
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


def build_language_model(
    config: TransformerConfig | str, tokenizer: Any, *, dtype: str | None = None
) -> Seq2Seq:
    """A decoder-only Transformer whose logits are tied to its embedding.

    Args:
        config: A `TransformerConfig`, or the name of a preset. `encoder_layers` is not used.
        tokenizer: Sets the vocabulary.
        dtype: A dtype policy, such as `"mixed_bfloat16"`; by default, Keras's global one.
    """
    config = TransformerConfig.preset(config) if isinstance(config, str) else config
    tokenizer, _ = as_tokenizers(tokenizer)
    embed = _embedding("embedding", config, tokenizer, dtype)
    target = keras.Input((None,), dtype="int32", name="target")
    logits = embed(_stack("decoder", config, dtype, embed(target)), reverse=True)
    return Seq2Seq({"target": target}, logits, name="language_model", tokenizer=tokenizer)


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
    block = DecoderBlock if name == "decoder" else EncoderBlock
    relative = {}
    if make_bias := BIASES.get(config.positions):
        own = {"bidirectional": name == "encoder", "name": f"{name}_position_bias", "dtype": dtype}
        relative["attention_bias"] = make_bias(config.num_heads, **own)(x)
    x = keras.layers.Dropout(config.dropout, name=f"{name}_dropout", dtype=dtype)(x)
    for index in range(getattr(config, f"{name}_layers")):
        x = block(**options, name=f"{name}_{index}")(x, *memory, **relative)
    if not config.norm_first:
        return x
    kind, use_bias = config.normalization, config.use_bias
    return make_normalization(kind, 1e-5, use_bias, name=f"{name}_norm", dtype=dtype)(x)
