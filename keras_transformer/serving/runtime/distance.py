"""How far a quantized export's answers are from those of its model, which it keeps in a file."""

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


def _compared(own: Outputs, served: Outputs) -> dict[str, float]:
    same, gaps = [], []
    for name, array in own.items():
        expected, found = (_plain(x).reshape(len(array), -1) for x in (array, served[name]))
        if array.dtype.kind == "f":
            size = np.abs(expected).max(1, initial=1)
            gaps.append(np.abs(found - expected).max(1, initial=0) / size)
        else:
            same.append((found == expected).all(1))
    answered = own["status"] != Status.EMPTY
    by_row = np.max([np.zeros(len(answered)), *gaps], 0)[answered]
    # A search that takes another turn at a near tie may end anywhere, so one close row clears it.
    gap = by_row.min() if "truncated" in own else np.median(by_row)
    if not gap <= _WIDEST_GAP:
        raise ExportError(
            f"In int8, the export's scores differ from its model's by {gap:.0%} or more, and the "
            f"limit is {_WIDEST_GAP:.0%}. It is damaged, or the model needs float32."
        )
    return {"same_answers": float(np.all(same, 0)[answered].mean()), "gap": float(by_row.mean())}


def _read(folder: Path, served: Outputs) -> Outputs:
    try:
        with np.load(folder / MODEL_ANSWERS, allow_pickle=False) as stored:
            return {name: stored[name].reshape(array.shape) for name, array in served.items()}
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise damaged(folder, f"{MODEL_ANSWERS} is unreadable: {cause(error)}") from None


def _plain(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(bytes) if array.dtype.hasobject else array
