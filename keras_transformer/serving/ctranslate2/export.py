"""Writes a model as a folder that CTranslate2 loads. Importing this file does not import it."""

import contextlib
import errno
import importlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_transformer.errors import InputError, check_choice
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import PARTIAL, local_path, sync
from keras_transformer.serving.ctranslate2.layout import Layout, read_layout
from keras_transformer.serving.ctranslate2.limits import check_limits
from keras_transformer.serving.ctranslate2.vocabularies import Vocabularies, write_text_files

QUANTIZATIONS = (
    *("int8", "int8_float32", "int8_float16", "int8_bfloat16"),
    *("int16", "float16", "bfloat16", "float32"),
)


def export_ctranslate2(
    model: keras.Model, path: str | Path, quantization: str | None = None
) -> Path:
    """Writes the model, with its tokenizers' files, for the CTranslate2 engine.

    The engine runs plain encoder-decoder stacks. A layer or option that it lacks is refused by
    name. The folder appears only once the engine's scores have matched the model's.

    Args:
        model: A `Seq2Seq`, or a plain model with `source` and `target` inputs.
        path: A folder that is new or empty.
        quantization: How the weights are stored, such as `"int8"` or `"float16"`.

    Returns:
        The folder.
    """
    check_choice("quantization", quantization, (None, *QUANTIZATIONS))
    _require_engine()
    model = model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    layout = read_layout(model)
    check_limits(layout)
    folder = local_path(path)
    with _publishing(folder) as staged:
        _write(model, layout, quantization, staged)
    return folder


def _require_engine() -> None:
    try:
        importlib.import_module("ctranslate2")
    except ImportError as error:
        raise InputError(
            f"This needs CTranslate2, which cannot be imported ({error}). In a clone of this "
            'project, run `pip install ".[ctranslate2]"`.'
        ) from error


def _write(model: Seq2Seq, layout: Layout, quantization: str | None, folder: Path) -> None:
    from keras_transformer.serving.ctranslate2.verify import Trial
    from keras_transformer.serving.ctranslate2.weights import transformer_spec

    vocabularies = Vocabularies.of(model, layout)
    trial = Trial(model, layout, vocabularies)
    # Float32 goes first in any case: rounding could hide a small fault in the conversion.
    for stored in dict.fromkeys(["float32", quantization or "float32"]):
        spec = transformer_spec(layout)
        vocabularies.register(spec, model)
        spec.validate()
        spec.optimize(stored)
        spec.save(str(folder))
        trial.check(folder, quantized=stored != "float32")
    write_text_files(folder, model, vocabularies)


@contextlib.contextmanager
def _publishing(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the name `folder` in one step."""
    taken = InputError(f"{folder} already exists. Give a folder that is new or empty.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise taken
    final = folder.resolve()
    staged = final.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    staged.mkdir(parents=True)
    try:
        yield staged
        for written in (*staged.rglob("*"), staged):
            sync(written)
        staged.rename(final)  # This replaces an empty folder, and no other.
        sync(final.parent)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise taken from error
        raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
