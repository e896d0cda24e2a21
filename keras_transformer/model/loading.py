"""Opens a model that this package saved."""

import zipfile
from pathlib import Path

import keras

from keras_transformer.errors import InputError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import local_path

__all__ = ["load_model"]

MODEL_FILE = "model.keras"


def load_model(path: str | Path) -> Seq2Seq:
    """Loads a `.keras` file, or a run folder's model, uncompiled and without running its code."""
    path = local_path(path)
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no model at {file}. Give a `.keras` file or a run folder.")
    if file.suffix != ".keras" or not zipfile.is_zipfile(file):
        raise InputError(f"{file} is not a `.keras` file, or it is incomplete.")
    try:
        model = keras.saving.load_model(file, compile=False, safe_mode=True)
    except Exception as error:  # Damage surfaces as almost any kind of error.
        raise InputError(f"Cannot load {file}: {_root_cause(error)}") from error
    if not isinstance(model, Seq2Seq):
        raise InputError(f"{file} holds no Seq2Seq. Wrap it with `Seq2Seq.from_model`, and save.")
    return model


def _root_cause(error: BaseException) -> str:
    """Keras wraps the cause in errors that quote the model's whole config."""
    while error.__context__ is not None and not isinstance(error, InputError):
        if "could not be deserialized properly" not in str(error):
            break
        error = error.__context__
    return " ".join(str(error).split("Full object config")[0].split())[:400]
