"""The Keras model inside an export: a `.keras` file whose weights are the export's variables.

In place of `model.weights.h5` it holds `weights.json`, which says for each array of that file
which variable has its value. So the weights are stored once, and Keras's own loader does the rest.
"""

import contextlib
import hashlib
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from keras_transformer.backend.tf.checkpoint import variable_reader
from keras_transformer.errors import InputError, cause
from keras_transformer.paths import BLUEPRINT

WEIGHTS_FILE, _INDEX, _CONFIG = "model.weights.h5", "weights.json", "config.json"


def write_blueprint(model: keras.Model, export: Path) -> list[np.ndarray]:
    """The export must save the model's weights, and then the arrays that this returns."""
    with tempfile.TemporaryDirectory(dir=export) as name:
        folder = Path(name).resolve()  # Given a relative one, Keras silently loses the assets.
        model.save(folder, zipped=False)
        index, others = _index(folder / WEIGHTS_FILE, model)
        (folder / WEIGHTS_FILE).unlink()
        (folder / _INDEX).write_text(json.dumps(index))
        config = json.loads((folder / _CONFIG).read_bytes())
        config.pop("compile_config", None)
        for layer in config["config"].get("layers", ()):  # The card has what is left of it.
            layer["config"].pop("heritage", None)
        (folder / _CONFIG).write_text(json.dumps(config))
        zip_folder(folder, export / BLUEPRINT, zipfile.ZIP_DEFLATED)
    return others


def zip_folder(folder: Path, file: Path, compression: int) -> None:
    with zipfile.ZipFile(file, "w", compression) as archive:
        for part in sorted(filter(Path.is_file, folder.rglob("*"))):
            archive.write(part, part.relative_to(folder))


def _index(file: Path, model: keras.Model) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Matches by content: a layer may save what it does not hold, such as a merged LoRA kernel."""
    places = {_digest(weight.numpy()): place for place, weight in enumerate(model.weights)}
    index: dict[str, Any] = {"groups": [], "arrays": {}}
    others: list[np.ndarray] = []

    def visit(path: str, item: Any) -> None:
        if path.partition("/")[0] == "optimizer":
            return
        if isinstance(item, h5py.Group):
            index["groups"].append(path)
            return
        value = np.asarray(item[()])
        if (place := places.get(_digest(value))) is None:
            place = len(model.weights) + len(others)
            others.append(value.view(item.attrs.get("dtype", value.dtype)))
        index["arrays"][path] = place

    with h5py.File(file) as weights:
        weights.visititems(visit)
    return index, others


def _digest(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype.kind, hashlib.sha256(array.tobytes()).digest()


@contextlib.contextmanager
def unpacked(export: Path) -> Iterator[Path]:
    """A temporary folder that `keras.saving.load_model` reads."""
    if not (export / BLUEPRINT).is_file():
        raise InputError(
            f"The export at {export} holds no Keras model ({BLUEPRINT}); one in int8 never does. "
            "Give the run folder or `.keras` file behind it."
        )
    with tempfile.TemporaryDirectory() as name:
        try:
            with zipfile.ZipFile(export / BLUEPRINT) as archive:
                archive.extractall(name)
            _write_weights(Path(name), export)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # Damage surfaces as almost any kind of error.
            raise InputError(f"The export at {export} is damaged: {cause(error)}") from error
        yield Path(name)


def _write_weights(folder: Path, export: Path) -> None:
    index, read = json.loads((folder / _INDEX).read_bytes()), variable_reader(export)
    with h5py.File(folder / WEIGHTS_FILE, "w") as weights:
        for path in index["groups"]:
            weights.require_group(path)
        for path, place in index["arrays"].items():
            weights[path] = value = read(place)
            if value.dtype.name == "bfloat16":  # HDF5 lacks it, and this is how Keras marks it.
                weights[path].attrs["dtype"] = "bfloat16"
