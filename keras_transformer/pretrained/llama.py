"""Llama (Touvron et al., 2023): rotary positions, grouped queries, SwiGLU and RMS normalization."""

from typing import Any

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.blocks import DecoderBlock
from keras_transformer.layers.residual import RMSNormalization
from keras_transformer.pretrained.chat_template import read_chat_format
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable, TokenTables
from keras_transformer.pretrained.vocabularies import Tokenizers, read_byte_pairs, refuse_prefix
from keras_transformer.tokenizers.tokenizer_json import BytePairs

# From a tensor's name within a block to our block's attribute.
_BLOCK = {
    "input_layernorm": "self_attention_residual.norm",
    "self_attn.q_proj": "self_attention.query_dense",
    "self_attn.k_proj": "self_attention.key_dense",
    "self_attn.v_proj": "self_attention.value_dense",
    "self_attn.o_proj": "self_attention.output_dense",
    "post_attention_layernorm": "feed_forward_residual.norm",
    "mlp.gate_proj": "feed_forward.gate_dense",
    "mlp.up_proj": "feed_forward.inner_dense",
    "mlp.down_proj": "feed_forward.output_dense",
}
_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "relu": "reglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
}
_LONGEST_PROMPT = 8192  # By default. Attention's memory grows with the square of it.


def check(config: Settings) -> None:
    DecoderBlock(**_block_options(config))


def logits(config: Settings, names: NameTable, target: Tensor) -> Tensor:
    tables = TokenTables(_table_settings(config), names, only="model.embed_tokens.weight")
    options, x = _block_options(config), tables.target(target)
    for index in range(config["num_hidden_layers"]):
        block = DecoderBlock(**options, name=f"decoder_{index}")
        x = block(x)
        names.add_block(f"model.layers.{index}", block, _BLOCK)
        names.add_redundant(f"model.layers.{index}.self_attn.rotary_emb.inv_freq")
    norm = RMSNormalization(options["norm_epsilon"], name="decoder_norm")
    x = norm(x)
    names.add_layer("model.norm", norm)
    return tables.logits(x, surely_tied=False)


def _table_settings(config: Settings) -> Settings:
    settings = Settings(config.file, {"tie_word_embeddings": False, **config})
    # Causal attention never reaches the padding behind a row, so no id is masked within one.
    settings.update(d_model=config["hidden_size"], pad_token_id=None)
    return settings


def _block_options(config: Settings) -> dict[str, Any]:
    config.setdefault("hidden_act", "silu")
    if config.setdefault("mlp_bias", False) != config.get("attention_bias", False):
        raise config.unsupported("mlp_bias", "it must be the same as attention_bias")
    heads = config["num_attention_heads"]
    key_dim = config.get("head_dim", config["hidden_size"] // heads)
    return {
        "num_heads": heads,
        "num_key_value_heads": config.get("num_key_value_heads"),
        "key_dim": key_dim,
        "ff_dim": config["intermediate_size"],
        "activation": config.choice("hidden_act", _ACTIVATIONS),
        "dropout": 0.0,
        "attention_dropout": config.get("attention_dropout", 0.0),
        "norm_first": True,
        "normalization": "rms",
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "use_bias": config["mlp_bias"],
        **_rotary(config, key_dim),
    }


def _rotary(config: Settings, key_dim: int) -> dict[str, Any]:
    """transformers 5 keeps as `rope_parameters` what was `rope_theta` and `rope_scaling`."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(config.get(name, {}), dict):
        raise config.unsupported(name, "it must be an object")
    rope = Settings(f"`{name}` in {config.file}", config.get(name, {}))
    for settings in (config, rope):
        settings.require(partial_rotary_factor=1, rope_interleaved=False)
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.require(rope_type="default")
    return {"rotary_base": float(rope.get("rope_theta", config.get("rope_theta", 10_000)))}


class PromptGeneration(Generation):
    """A decoder-only model's settings. `max_length` counts its prompt, and so is not read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.chat_format = read_chat_format(checkpoint)
        # The tokenizer's own end token closes a turn, which some chat models' lists forget.
        word = checkpoint.named_tokens().get("eos_token")
        added = checkpoint.optional_settings("tokenizer.json").get("added_tokens", [])
        for own in (token["id"] for token in added if token["content"] == word):
            if self.chat_format or own in self.end_ids:
                self.end_ids = list(dict.fromkeys([own, *self.end_ids]))

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        return options | {
            "beam_size": self.settings.get("num_beams", 1),
            "min_length": self._length("min"),
            "max_source_length": min(options["max_source_length"], _LONGEST_PROMPT),
        }

    def _length(self, bound: str) -> int:
        return self.settings.get(f"{bound}_new_tokens", 0)


def tokenizers(checkpoint: Checkpoint, generation: PromptGeneration, prefix: str) -> Tokenizers:
    """A prompt opens with the start token only if tokenizer.json puts one there."""
    refuse_prefix("Llama", prefix)
    if checkpoint.has("tokenizer.model") and not checkpoint.has("tokenizer.json"):
        raise InputError(
            "tokenizer.model is not supported: Llama needs a byte-level tokenizer.json."
        )
    pairs = BytePairs(checkpoint.path("tokenizer.json").read_bytes())
    before, after = pairs.template
    if len(before) > 1 or after:
        raise InputError(
            "tokenizer.json has a post_processor that is not supported: it may put one token "
            "before a text, and none after it."
        )
    given, ends = checkpoint.config | generation.settings, generation.end_ids
    start_id = before[0] if before else given.get("bos_token_id", ends[0])
    pad_id = given.get("pad_token_id")
    if pad_id not in pairs.special - {start_id, *ends}:  # It can never be written.
        pad_id = pairs.spare_id(start_id, *ends)
    tokenizer = read_byte_pairs(
        checkpoint,
        pad_id=pad_id,
        start_id=start_id,
        end_id=ends[0],
        adds_start=bool(before),
        chat_format=generation.chat_format and generation.chat_format.get_config(),
    )
    return {"tokenizer": tokenizer}
