"""From a checkpoint in transformers' format to a `Seq2Seq`."""

from pathlib import Path
from typing import Any

import keras

from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.pretrained import bart, marian, t5
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings
from keras_transformer.pretrained.generation import Generation
from keras_transformer.pretrained.name_table import NameTable
from keras_transformer.pretrained.tensors import open_tensors
from keras_transformer.pretrained.vocabularies import refuse_added_tokens

# Each module has `ARCHITECTURES`, `check`, `tokenizers` and `logits`.
_FAMILIES = {"t5": t5, "bart": bart, "marian": marian}


def import_pretrained(name_or_folder: str | Path, *, prefix: str | None = None) -> Seq2Seq:
    """A pretrained T5, BART or Marian model, with its tokenizer and generation settings.

    The result is built from this package's layers, and fine-tunes, saves and exports like any
    other. No code from the checkpoint is run.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder that transformers saved.
        prefix: Stored in the model and put before every source: a T5 task such as
            `"translate English to German: "`, or a Marian language tag such as `">>fra<<"`.

    Raises:
        InputError: For an unsupported architecture or option, and for any tensor that is
            missing, left over or of the wrong shape.
    """
    checkpoint = Checkpoint(name_or_folder)
    config, family = checkpoint.config, _family(checkpoint.config)
    generation = Generation(checkpoint)
    decoding = generation.options()
    refuse_added_tokens(checkpoint)
    tokenizers = family.tokenizers(checkpoint, generation, (prefix or "").strip())

    names = NameTable(open_tensors(checkpoint))
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("source", "target")}
    logits = family.logits(config, names, **inputs)
    model = Seq2Seq(inputs, logits, name=config["model_type"], decoding=decoding, **tokenizers)
    names.assign(model)
    return model


def _family(config: Settings) -> Any:
    family = config.choice("model_type", _FAMILIES)
    if not set(config.get("architectures", [])) <= set(family.ARCHITECTURES):
        raise config.unsupported("architectures", f"it must be {family.ARCHITECTURES[0]}")
    config.require(quantization_config=None, auto_map=None)
    family.check(config)
    return family
