"""How far an export's answers are from its model's. One in int8 keeps those in a file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.errors import ExportError, cause
from keras_transformer.paths import CARD
from keras_transformer.serving.files import MODEL_ANSWERS, damaged
from keras_transformer.status import Status

Outputs = dict[str, np.ndarray]

_WIDEST_GAP = 0.25


def write_model_answers(folder: Path, outputs: Outputs) -> None:
    arrays = {name: _plain(x) for name, x in outputs.items()}
    np.savez(folder / MODEL_ANSWERS, allow_pickle=False, **arrays)


def distance(folder: Path, card: dict[str, Any], served: Outputs) -> dict[str, float]:
    """See `Verification`. It raises if the export is broken."""
    stated = card["quantization"]
    if not isinstance(stated, dict):
        raise damaged(folder, f"`quantization` in {CARD} must be an object.")
    measures = {name: value for name, value in stated.items() if isinstance(value, float)}
    if stated.get("answers") is None:  # It samples without a seed.
        return measures
    return _compared(_read(folder, served), served) | measures


def gaps(expected: np.ndarray, found: np.ndarray, least_size: float = 1.0) -> np.ndarray:
    """For each row of an output: the relative difference of floats, or else whether it differs."""
    expected, found = (_plain(x).reshape(len(expected), -1) for x in (expected, found))
    if expected.dtype.kind != "f":
        return (found != expected).any(1)
    return np.abs(found - expected).max(1, initial=0) / np.abs(expected).max(1, initial=least_size)


def _compared(own: Outputs, served: Outputs) -> dict[str, float]:
    each = [gaps(array, served[name]) for name, array in own.items()]
    answered = own["status"] != Status.EMPTY
    by_row = np.max([x * (x.dtype != bool) for x in each], 0)[answered]
    differs = np.any([x for x in each if x.dtype == bool], 0)[answered]
    # A search that takes another turn at a near tie may end anywhere, so one close row clears it.
    gap = by_row.min() if "truncated" in own else np.median(by_row)
    if not gap <= _WIDEST_GAP:
        raise ExportError(
            f"In int8, the export's scores differ from its model's by {gap:.0%} or more, and the "
            f"limit is {_WIDEST_GAP:.0%}. It is damaged, or the model needs float32."
        )
    return {"same_answers": float(1 - differs.mean()), "gap": float(by_row.mean())}


def _read(folder: Path, served: Outputs) -> Outputs:
    try:
        with np.load(folder / MODEL_ANSWERS, allow_pickle=False) as stored:
            return {name: stored[name].reshape(array.shape) for name, array in served.items()}
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise damaged(folder, f"{MODEL_ANSWERS} is unreadable: {cause(error)}") from None


def _plain(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(bytes) if array.dtype.hasobject else array
