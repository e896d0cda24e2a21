"""Marian (Junczys-Dowmunt et al., 2018): the paper's architecture, as in the OPUS-MT models."""

import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.positions import PositionEncoding
from keras_transformer.pretrained import post_norm
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable
from keras_transformer.pretrained.vocabularies import id_table
from keras_transformer.text.tokenizers.base import BaseTokenizer
from keras_transformer.text.tokenizers.marian import MarianTokenizer

ARCHITECTURES = ("MarianMTModel", "MarianModel")

_BFLOAT16_ROUNDING = 2**-8


def check(config: Settings) -> None:
    post_norm.check(config)
    config.require(normalize_embedding=False, static_position_embeddings=True)


def tokenizers(
    checkpoint: Checkpoint, generation: Generation, prefix: str
) -> dict[str, BaseTokenizer]:
    def tokenizer(model_file: str, table_file: str) -> MarianTokenizer:
        proto, vocabulary = (
            checkpoint.path(model_file).read_bytes(),
            id_table(checkpoint, table_file),
        )
        return MarianTokenizer(proto, vocabulary, **generation.special_ids)

    separate = checkpoint.optional_settings("tokenizer_config.json").get("separate_vocabs")
    source = tokenizer("source.spm", "vocab.json")
    target = tokenizer("target.spm", "target_vocab.json" if separate else "vocab.json")
    source.source_start = _prefix_ids(source, prefix)
    target.target_start = generation.target_start
    return {"tokenizer": target, "source_tokenizer": source}


def _prefix_ids(tokenizer: MarianTokenizer, prefix: str) -> tuple[int, ...]:
    (ids,) = tokenizer.encode([prefix])
    if tokenizer.unknown_id in ids:
        tags = ", ".join(tokenizer.language_tags) or "none, so it needs no prefix"
        raise InputError(f"The vocabulary lacks {prefix!r}. This model's language tags: {tags}.")
    return tuple(ids)


def logits(config: Settings, names: NameTable, source: Tensor, target: Tensor) -> Tensor:
    return post_norm.logits(config, names, source, target, _add_positions)


def _add_positions(config: Settings, names: NameTable, side: str, path: str, x: Tensor) -> Tensor:
    positions = PositionEncoding("sinusoidal_halves", name=f"{side}_positions")
    x = positions(x)
    # Older checkpoints store the fixed table. Any other table stays unplaced, and is refused.
    if (name := f"{path}.embed_positions.weight") in names.tensors:
        stored = names.tensors[name]()
        zeros = ops.zeros((1, config["max_position_embeddings"], config["d_model"]))
        computed = ops.convert_to_numpy(ops.cast(positions(zeros)[0], "float32"))
        if stored.shape == computed.shape and np.allclose(stored, computed, 0, _BFLOAT16_ROUNDING):
            names.add_redundant(name)
    return x
