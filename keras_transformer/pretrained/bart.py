"""BART (Lewis et al., 2020): learned positions, and GPT-2's byte-pair vocabulary."""

import keras

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError
from keras_transformer.layers.positions import PositionEncoding
from keras_transformer.pretrained import post_norm
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable
from keras_transformer.pretrained.vocabularies import byte_pairs
from keras_transformer.text.tokenizers.base import BaseTokenizer
from keras_transformer.text.tokenizers.keras_nlp import KerasNLPTokenizer, import_keras_nlp

ARCHITECTURES = ("BartForConditionalGeneration", "BartModel")

_POSITION_OFFSET = 2  # Position 0 is stored in this row.


def check(config: Settings) -> None:
    post_norm.check(config)
    config.require(normalize_embedding=True, static_position_embeddings=False)


def tokenizers(
    checkpoint: Checkpoint, generation: Generation, prefix: str
) -> dict[str, BaseTokenizer]:
    if prefix:
        raise InputError("BART has no task prefixes or language tags: leave the prefix out.")
    checkpoint.optional_settings("tokenizer_config.json").require(add_prefix_space=False)
    tokenizer = KerasNLPTokenizer(
        import_keras_nlp().models.BartTokenizer(*byte_pairs(checkpoint)),
        source_start=(checkpoint.config["bos_token_id"],),
        target_start=generation.target_start,
        **generation.special_ids,
    )
    return {"tokenizer": tokenizer}


def logits(config: Settings, names: NameTable, source: Tensor, target: Tensor) -> Tensor:
    return post_norm.logits(config, names, source, target, _add_positions)


def _add_positions(config: Settings, names: NameTable, side: str, path: str, x: Tensor) -> Tensor:
    length = config["max_position_embeddings"]
    positions = PositionEncoding("learned", length, name=f"{side}_positions")
    norm = keras.layers.LayerNormalization(epsilon=1e-5, name=f"{side}_embedding_norm")
    x = norm(positions(x))
    names.add(f"{path}.embed_positions.weight", positions.table, unused_rows=_POSITION_OFFSET)
    names.add_norm(f"{path}.layernorm_embedding", norm)
    names.add_redundant(f"{path}.version")  # fairseq's format number
    return x
