"""An adapter's file: a NumPy archive of numbered arrays, and `about`, which says what they are."""

import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.errors import InputError, cause
from keras_transformer.layers.projection import as_array, from_array
from keras_transformer.paths import replacing


class Adapter(NamedTuple):
    layout: list[Any]  # For each of a model's projections in turn, `[rank, alpha]` or None.
    base: str  # The `digest` of the frozen kernels that it was trained on.
    factors: list[np.ndarray]  # Each A and B in turn.
    others: dict[int, np.ndarray]  # Weights that trained with it, by their place in the model.

    def write(self, path: Path) -> None:
        about = {"layout": self.layout, "base": self.base, "others": list(self.others)}
        if path.is_file() and path.stat().st_size and not _may_be_an_adapter(path):
            raise InputError(f"{path} is another kind of file than an adapter. Choose a new name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, *self.factors, *self.others.values(), about=as_array(about))

    @classmethod
    def read(cls, path: Path, most_bytes: int) -> "Adapter":
        try:
            with zipfile.ZipFile(path) as zipped:
                if sum(member.file_size for member in zipped.infolist()) > most_bytes:
                    raise ValueError("it is larger than any adapter of this model")
            with np.load(path, allow_pickle=False) as archive:
                return cls._unpacked(archive)
        except Exception as error:  # Damage surfaces as almost any kind of error.
            raise InputError(
                f"Cannot read {path} as a file from `save_lora_weights`: {cause(error)}"
            ) from error

    @classmethod
    def _unpacked(cls, archive: Any) -> "Adapter":
        about = from_array(archive["about"])
        layout = [entry and [int(entry[0]), float(entry[1])] for entry in about["layout"]]
        count = 2 * sum(map(bool, layout))
        factors = [archive[f"arr_{at}"].astype("float32") for at in range(count)]
        places = enumerate(map(int, about.get("others", [])), count)
        others = {place: archive[f"arr_{at}"].astype("float64") for at, place in places}
        return cls(layout, about["base"], factors, others)


def digest(arrays: Iterable[np.ndarray]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        found.update(array.tobytes())
    return found.hexdigest()


def _may_be_an_adapter(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "about.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return path.suffix == ".npz"  # A damaged one.
