"""Llama (Touvron et al., 2023): rotary positions, grouped queries, SwiGLU and RMS normalization."""

import warnings
from typing import Any

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.blocks import DecoderBlock
from keras_transformer.layers.residual import RMSNormalization
from keras_transformer.pretrained.byte_pairs import read_byte_pairs
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable, TokenTables
from keras_transformer.pretrained.vocabularies import Tokenizers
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
        self._checkpoint = checkpoint
        super().__init__(checkpoint)

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        return options | {
            "beam_size": self._settings.get("num_beams", 1),
            "min_length": self._length("min"),
            "max_source_length": min(options["max_source_length"], _LONGEST_PROMPT),
        }

    def _length(self, bound: str) -> int:
        return self._settings.get(f"{bound}_new_tokens", 0)

    def _token(self, name: str) -> Any:
        given = {**self._config, **self._settings}
        if name == "decoder_start_token_id":
            return given.get("bos_token_id")
        if name == "pad_token_id":
            return given.get(name)
        if name == "eos_token_id" and isinstance(ends := given.get(name), list) and len(ends) > 1:
            return self._chosen_end(ends)
        return super()._token(name)

    def _chosen_end(self, ends: list[int]) -> int:
        """Of several, the tokenizer's own, which closes a chat model's turn."""
        read = self._checkpoint.optional_settings
        word = read("tokenizer_config.json").get("eos_token")
        word = word.get("content") if isinstance(word, dict) else word
        own = [
            x["id"] for x in read("tokenizer.json").get("added_tokens", []) if x["content"] == word
        ]
        if not own or own[0] not in ends:
            raise InputError(
                f"eos_token_id={ends} is not supported: it must be a single token, or hold the "
                "`eos_token` of tokenizer_config.json."
            )
        warnings.warn(f"Of eos_token_id={ends}, only {word} ends an output.", stacklevel=6)
        return own[0]


def tokenizers(checkpoint: Checkpoint, generation: Generation, prefix: str) -> Tokenizers:
    """A prompt opens with the start token only if tokenizer.json puts one there."""
    if prefix:
        raise InputError("Llama has no task prefixes or language tags: leave the prefix out.")
    if checkpoint.has("tokenizer.model") and not checkpoint.has("tokenizer.json"):
        raise InputError(
            "tokenizer.model is not supported: Llama needs a byte-level tokenizer.json."
        )
    pad_id, start_id, end_id = generation.special_ids.values()
    pairs = BytePairs(checkpoint.path("tokenizer.json").read_bytes())
    before, after = pairs.template
    if len(before) > 1 or after:
        raise InputError(
            "tokenizer.json has a post_processor that is not supported: it may put one token "
            "before a text, and none after it."
        )
    start_id = next(token for token in (*before, start_id, end_id) if token is not None)
    pad_id = pad_id if pad_id in pairs.special - {start_id} else None  # It can never be written.
    ids = {"pad_id": pad_id, "start_id": start_id, "end_id": end_id}
    return {"tokenizer": read_byte_pairs(checkpoint, **ids, adds_start=bool(before))}
