"""A checkpoint's byte-level BPE tokenizer."""

from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.tokenizers.byte_pairs import BytePairTokenizer


def read_byte_pairs(checkpoint: Checkpoint, **arguments: Any) -> BytePairTokenizer:
    """From tokenizer.json. Takes the arguments of `BytePairTokenizer`."""
    tokenizer = BytePairTokenizer.from_file(checkpoint.path("tokenizer.json"), **arguments)
    settings = checkpoint.optional_settings("tokenizer_config.json")
    settings.require(add_prefix_space=False, split_special_tokens=False)
    for token, entry in settings.get("added_tokens_decoder", {}).items():
        if str(tokenizer.id_of(entry["content"])) != token:
            raise InputError(
                f"{settings.file} adds the token {entry['content']!r} as id {token}, and "
                "tokenizer.json does not. Load the tokenizer in transformers, and save it again."
            )
    return tokenizer
