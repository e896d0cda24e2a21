"""A preset's weights as a transformers checkpoint: Marian's, or if pre-norm its twin Pegasus's."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import keras_transformer as kt
from keras_transformer.serving.ctranslate2.layout import Layout, Stack, read_layout
from keras_transformer.serving.ctranslate2.weights import position_table

_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}


def write(model: kt.Seq2Seq, folder: Path) -> None:
    layout = read_layout(model)
    _check(layout)
    table = layout.decoder.embedding.embeddings.numpy()
    tensors = {"model.shared.weight": table, "final_logits_bias": np.zeros_like(table[:, :1].T)}
    for side, stack in {"encoder": layout.encoder, "decoder": layout.decoder}.items():
        tensors |= {f"model.{side}.{name}": value for name, value in _tensors(stack).items()}
    contiguous = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_config(model, layout)))


def _check(layout: Layout) -> None:
    stack, block = layout.decoder, layout.decoder.blocks[0]
    options = (block.normalization, block.activation, block.use_bias, block.num_key_value_heads)
    tied = layout.encoder.embedding is stack.embedding is layout.projection
    plain = stack.positions is not None and stack.first_norm is None and layout.logit_bias is None
    if options != ("layer", "relu", True, None) or not (tied and plain):
        raise SystemExit("Only a preset can be put in transformers. Name the model's --original.")


def _config(model: kt.Seq2Seq, layout: Layout) -> dict[str, Any]:
    config = {
        "model_type": "pegasus" if layout.decoder.blocks[0].norm_first else "marian",
        "vocab_size": layout.decoder.embedding.vocab_size,
        "d_model": layout.decoder.embedding.d_model,
        "max_position_embeddings": len(position_table(layout.decoder)),
        "activation_function": "relu",
        "scale_embedding": True,
        "pad_token_id": model.pad_id,
        "decoder_start_token_id": model.start_id,
        "eos_token_id": model.end_id,
        "forced_eos_token_id": None,
    }
    for side, stack in {"encoder": layout.encoder, "decoder": layout.decoder}.items():
        config[f"{side}_layers"] = len(stack.blocks)
        config[f"{side}_attention_heads"] = stack.blocks[0].num_heads
        config[f"{side}_ffn_dim"] = stack.blocks[0].ff_dim
    return config


def _tensors(stack: Stack) -> dict[str, np.ndarray]:
    layers = {} if stack.last_norm is None else {"layer_norm": stack.last_norm}
    for at, block in enumerate(stack.blocks):
        layers |= {f"layers.{at}.{name}": layer for name, layer in _parts(block).items()}
    tensors = {"embed_positions.weight": position_table(stack)}
    for name, layer in layers.items():
        weight, bias = layer.get_weights()
        tensors |= {f"{name}.weight": weight.T, f"{name}.bias": bias}
    return tensors


def _parts(block: Any) -> dict[str, Any]:
    parts = {
        "fc1": block.feed_forward.inner_dense,
        "fc2": block.feed_forward.output_dense,
        "final_layer_norm": block.feed_forward_residual.norm,
    }
    for theirs, ours in {"self_attn": "self_attention", "encoder_attn": "cross_attention"}.items():
        if (attention := getattr(block, ours, None)) is not None:
            parts[f"{theirs}_layer_norm"] = getattr(block, f"{ours}_residual").norm
            for stored, name in _PROJECTIONS.items():
                parts[f"{theirs}.{stored}"] = getattr(attention, f"{name}_dense")
    return parts
