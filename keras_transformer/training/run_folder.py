"""A run's folder: who may use it, and with which settings."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.paths import PARTIAL, replacing
from keras_transformer.training import format_1
from keras_transformer.training.recipe import BUDGETS

FORMAT_VERSION = 2

_CONFIG, _LOCK = "config.json", ".lock"
_FREE_TO_CHANGE = ("checkpoint_steps", "keep_checkpoints", "patience", *BUDGETS)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder for this run. The system lets go of the lock however the process ends."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for the run.")
    folder.mkdir(parents=True, exist_ok=True)
    others = [child.name for child in folder.iterdir() if not child.name.startswith(".")]
    if set(others) - {"lost+found"} and _read(folder) is None:
        raise InputError(f"{folder} holds other files ({others[0]}). Choose a new or empty folder.")
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder} is in use by another run. Wait for it, or choose another folder."
            ) from None
        for leftover in (*folder.glob(f"{PARTIAL}*"), *folder.glob(f"*/{PARTIAL}*")):
            if leftover.is_file():  # A folder of that name is an export's.
                leftover.unlink()
        yield


def claim(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Records the run's settings, unless the folder holds the work of a different run.

    Returns:
        What to change in the recipe, to go on with the run of an earlier release.
    """
    stored, record = _read(folder), {"format_version": FORMAT_VERSION, **settings}
    kept = {}
    if stored is not None and _has_results(folder):
        kept = format_1.earlier_defaults(stored, settings["recipe"])
        record |= {"format_version": stored["format_version"], "recipe": settings["recipe"] | kept}
        _check_same_run(folder, stored, record)
    elif stored != record:  # An attempt that failed before its first checkpoint binds nobody.
        for vocabulary in folder.glob("vocabulary-*.model"):
            vocabulary.unlink()
    if stored != record:
        with replacing(folder / _CONFIG) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")
    return kept


def _has_results(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*")) or any(folder.glob("*.keras"))


def _check_same_run(folder: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer release: upgrade keras_transformer.")
    if differences := list(_differences(stored, settings)):
        raise InputError(
            f"{folder} holds a different run ({'; '.join(differences[:4])}). Repeat its settings "
            "to resume, or choose another folder; --init starts a new run from its model."
        )


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads((folder / _CONFIG).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    is_ours = isinstance(stored, dict) and {"format_version", "recipe", "data"} <= stored.keys()
    return format_1.completed(stored) if is_ours else None


def _differences(stored: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    for name, words in {"train": "training", "dev": "dev"}.items():
        if stored["data"][name] != settings["data"][name]:
            yield f"other {words} data"
    if stored["init"] != settings["init"]:
        yield "another model to start from"
    for section in ("model", "recipe"):
        old, new = stored[section] or {}, settings[section] or {}
        for key in old:
            if key in new and old[key] != new[key] and key not in _FREE_TO_CHANGE:
                yield f"{key} was {old[key]}, not {new[key]}"
    for unit in BUDGETS:  # A budget may grow, since that takes nothing away.
        old, new = stored["recipe"][unit], settings["recipe"][unit]
        if old and (new or 0) < old:
            yield f"its budget is {old:g} {unit}, which can only grow"
