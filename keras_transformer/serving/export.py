"""Writes a model as the next numbered SavedModel in a folder that TF Serving watches."""

import contextlib
import dataclasses
import errno
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_transformer._version import __version__
from keras_transformer.backend.tensors import NAME
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.errors import InputError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import PARTIAL, local_path, sync
from keras_transformer.serving.exported import CARD, FORMAT_VERSION, versions
from keras_transformer.serving.verify import verify

__all__ = ["export"]


def export(model: keras.Model, path: str | Path, **options: Any) -> Path:
    """Publishes the model, with its tokenizer and search, as `path/N` for the next free N.

    The export is first loaded through a Session, as the server loads it, and its answers are
    compared with the model's. Only then does it get its number.

    Args:
        model: A `Seq2Seq`, or a plain model with `source` and `target` inputs.
        path: The folder of versions, such as `saved_models/en_de`.
        **options: See `DecodingOptions`. They are fixed in the export.

    Returns:
        The new version's folder.
    """
    if NAME != "tensorflow":
        raise InputError(
            f"Exporting needs the TensorFlow backend, not {NAME}. Save the model, "
            "and export it with KERAS_BACKEND=tensorflow."
        )
    model = model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    settings = model._translator.options(options)
    model._translator.generator.check(settings)
    if settings.n_best != 1:
        raise InputError(f"An export gives one answer per row. Received: n_best={settings.n_best}")
    with _staging(local_path(path)) as staged:
        _write(model, settings, staged)
        verify(staged, model, settings)
        return _publish(staged)


@contextlib.contextmanager
def _staging(base: Path) -> Iterator[Path]:
    """A folder beside the versions. The server ignores it, as its name is not a number."""
    if (base / "saved_model.pb").exists():
        raise InputError(f"{base} is itself a SavedModel. Give the folder that holds the versions.")
    if base.exists() and not base.is_dir():
        raise InputError(f"{base} is a file. Give a folder to hold the export's versions.")
    staged = base / f"{PARTIAL}{uuid.uuid4().hex}"
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _write(model: Seq2Seq, options: DecodingOptions, folder: Path) -> None:
    import tensorflow as tf

    from keras_transformer.serving.signatures import Server

    module, signature = Server(model, options).module()
    no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), {"serving_default": signature}, no_gradients)
    limit = model._translator.source_limit(options)
    card = {
        "format_version": FORMAT_VERSION,
        "decoding": dataclasses.asdict(options.replace(max_source_length=limit)),
        "versions": {
            "keras_transformer": __version__,
            "keras": keras.__version__,
            "tensorflow": tf.__version__,
        },
    }
    (folder / CARD).parent.mkdir()
    (folder / CARD).write_text(json.dumps(card, indent=2, default=lambda x: x.item()) + "\n")


def _publish(staged: Path) -> Path:
    for written in (*staged.rglob("*"), staged):
        sync(written)
    number = max((int(version.name) for version in versions(staged.parent)), default=0) + 1
    while True:
        try:
            return staged.rename(staged.with_name(str(number)))
        except OSError as error:  # Another export took the number first.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            number += 1
