"""Writes a large model's `.keras` file in little memory."""

import tempfile
import zipfile
from pathlib import Path

import keras

from keras_transformer.paths import PARTIAL, replacing

__all__: list[str] = []


def save_through_disk(model: keras.Model, path: Path) -> None:
    """The file that `model.save` writes, but atomically, and without building it in memory."""
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as name:
        folder = Path(name).resolve()  # Keras drops the assets of a relative folder.
        model.save(folder, zipped=False)
        with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            for part in sorted(filter(Path.is_file, folder.rglob("*"))):
                archive.write(part, part.relative_to(folder))
