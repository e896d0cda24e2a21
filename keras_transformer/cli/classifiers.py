"""The `export` command's flags for a classifier, a tagger or an encoder, and their files."""

import argparse
import zipfile
from typing import Any

from keras_transformer.cli.arguments import given
from keras_transformer.cli.startup import library
from keras_transformer.errors import InputError
from keras_transformer.paths import local_path

FLAGS = ("tokenizer", "labels", "multi_label")


def add_classifier(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a classifier, a tagger or an encoder")
    group.add_argument(
        "--tokenizer",
        metavar="F",
        help="a SentencePiece model, a .keras file that holds a tokenizer, or a translator",
    )
    group.add_argument(
        "--labels", nargs="+", metavar="NAME", help="in the order of the model's outputs"
    )
    group.add_argument(
        "--multi-label", action="store_true", default=None, help="a text may have several labels"
    )


def open_classifier(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The model, and the arguments of `export` that those flags stand for."""
    if arguments.tokenizer is None:
        raise InputError("--labels and --multi-label need --tokenizer.")
    if arguments.others:
        raise InputError("Classifiers cannot be joined in an ensemble. Give one.")
    tokenizer = _open_tokenizer(arguments.tokenizer)
    from keras_transformer.model.saving import load_keras_file, stored_loss

    file = local_path(arguments.model)
    model = load_keras_file(file)
    model.loss = stored_loss(file)  # It shows whether the labels of logits exclude each other.
    return model, given(arguments, FLAGS) | {"tokenizer": tokenizer}


def _open_tokenizer(name: str) -> Any:
    path, kt = local_path(name), library()
    from keras_transformer.model.saving import load_keras_file

    if path.is_dir():
        holder = kt.load_model(path)
    elif zipfile.is_zipfile(path):
        holder = load_keras_file(path)
    else:
        return kt.Tokenizer.from_file(path)
    found = holder.source_tokenizer if isinstance(holder, kt.Seq2Seq) else holder
    if found is None or hasattr(found, "fit"):
        raise InputError(
            f"{path} holds a model, and no tokenizer. Write one with "
            "`keras.saving.save_model(tokenizer, path)`."
        )
    return found
