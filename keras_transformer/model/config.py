"""The shape of a ready-made Transformer."""

import dataclasses
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.layers.base import check_choice, check_positive, check_rates
from keras_transformer.layers.feed_forward import resolve_activation
from keras_transformer.layers.residual import NORMALIZATIONS

__all__ = ["TransformerConfig"]

POSITIONS = ("sinusoidal", "learned", "rotary", "alibi", "relative")

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "encoder_layers": 4,
        "decoder_layers": 4,
        "d_model": 128,
        "num_heads": 4,
        "ff_dim": 256,
        "dropout": 0.15,
        "norm_first": True,
    },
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
        """`"tiny"`, `"small"`, `"base"` or `"big"`, with any attributes changed."""
        check_choice("preset", name, PRESETS)
        return cls(**{**PRESETS[name], **changes})
