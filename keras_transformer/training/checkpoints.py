"""Checkpoints: one `.npz` file each, written whole or not at all, and checked when read."""

import dataclasses
import errno
import io
import json
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_transformer.errors import TrainingError
from keras_transformer.paths import replacing

log = logging.getLogger("keras_transformer")


@dataclasses.dataclass
class Progress:
    """Where a run stands. The step also fixes the position in the data."""

    step: int = 0
    seconds: float = 0.0
    best: float | None = None  # The best dev score so far, signed so that higher is better.
    stale: int = 0  # Evaluations since then.
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)


def _variables(model: keras.Model) -> list[keras.Variable]:
    """Weights, the seeds of dropout, and the optimizer's state."""
    return [*model.variables, *model.optimizer.variables]


def snapshot(model: keras.Model) -> list[np.ndarray]:
    return [ops.convert_to_numpy(variable) for variable in _variables(model)]


def restore(model: keras.Model, data: bytes) -> Progress:
    variables = _variables(model)
    with np.load(io.BytesIO(data), allow_pickle=False) as stored:
        arrays = [stored[f"arr_{index}"] for index in range(len(stored.files) - 1)]
        progress = Progress(**json.loads(stored["progress"].tobytes()))
    if [array.shape for array in arrays] != [tuple(variable.shape) for variable in variables]:
        raise TrainingError(
            "The checkpoint does not fit this model and optimizer. Resume on the Keras backend "
            "that wrote it, or start a new run from its model with --init."
        )
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
    return progress


class Checkpoints:
    """The folder of a run's checkpoints."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.npz"))

    def save(self, arrays: list[np.ndarray], progress: Progress) -> None:
        self._folder.mkdir(exist_ok=True)
        record = np.frombuffer(json.dumps(dataclasses.asdict(progress)).encode(), "uint8")
        with replacing(self._folder / f"step-{progress.step:09d}.npz") as partial:
            np.savez(partial, *arrays, progress=record)
        for old in self._files()[: -self._keep]:
            old.unlink()

    def making_room(self, write: Callable[[], None]) -> None:
        """Calls `write`; while the disk is full, gives up older checkpoints, never the newest."""
        while True:
            try:
                return write()
            except OSError as error:
                older = self._files()[:-1]
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not older:
                    raise
                log.warning("The disk is full, so %s makes room.", older[0])
                older[0].unlink()

    def newest(self) -> bytes | None:
        """The newest checkpoint that is whole. Damaged ones are reported and set aside."""
        for file in reversed(self._files()):
            data = file.read_bytes()
            if _is_whole(data):
                return data
            log.warning("Checkpoint %s is damaged, so the run goes back to the one before.", file)
            file.replace(file.with_suffix(".damaged"))
        return None


def _is_whole(data: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return archive.testzip() is None and "progress.npy" in archive.namelist()
    except Exception:  # Damage surfaces as almost any kind of error.
        return False
