"""A run's folder: who may use it, and with which settings."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.paths import PARTIAL, replacing
from keras_transformer.training.recipe import BUDGETS, CHOICES, PRESETS

FORMAT_VERSION = 2

_CONFIG, _LOCK = "config.json", ".lock"
_FREE_TO_CHANGE = ("checkpoint_steps", "keep_checkpoints", "patience", *BUDGETS)
_SECTIONS: dict[str, Any] = {
    "format_version": int,
    "model": dict | None,
    "recipe": dict,
    "data": dict,
}

_UNRECORDED = {"lora_rank": None, "subword_dropout": 0.0, "r_drop": 0.0, "clean": False}
_UNRECORDED |= dict.fromkeys(CHOICES, False)
# Format 1's `tiny` recipe was another, so the command that began such a run now asks for other
# settings than the run has.
_UNRECORDED_IN_1 = {"algorithm": "adam"}
_TINY_IN_1 = {
    **_UNRECORDED_IN_1,
    "batch_tokens": 1536,
    "learning_rate": 4e-3,
    "warmup_steps": 400,
    "weight_decay": None,
}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder for this run. The system lets go of the lock however the process ends."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for the run.")
    folder.mkdir(parents=True, exist_ok=True)
    others = [child.name for child in folder.iterdir() if not child.name.startswith(".")]
    if set(others) - {"lost+found"} and _read(folder) is None:
        raise InputError(
            f"{folder} holds other files ({others[0]}), and no run's {_CONFIG}. "
            "Choose a new or empty folder."
        )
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


def record_for(
    folder: Path, settings: dict[str, Any], chosen: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Refuses a folder that holds the work of a different run.

    Args:
        chosen: What a new run would choose where the recipe is open. A resumed one has chosen.

    Returns:
        What its `config.json` should hold; and what to change in the recipe, to go on with the
        run of an earlier release.
    """
    stored, record = _read(folder), {"format_version": FORMAT_VERSION, **settings}
    if stored is None or not _has_results(folder):  # An attempt that left nothing binds nobody.
        return record | {"recipe": settings["recipe"] | (chosen or {})}, {}
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer release: upgrade keras_transformer.")
    kept = _earlier_defaults(stored, settings["recipe"])
    left_open = [name for name in CHOICES if not isinstance(settings["recipe"][name], bool)]
    recipe = settings["recipe"] | kept | {name: stored["recipe"][name] for name in left_open}
    record |= {"format_version": stored["format_version"], "recipe": recipe}
    if differences := list(_differences(stored, record)):
        raise InputError(
            f"{folder} holds a different run ({'; '.join(differences[:4])}). Repeat its settings "
            "to resume, or choose another folder; --init starts a new run from its model."
        )
    return record, kept


def write_record(folder: Path, record: dict[str, Any]) -> None:
    if _read(folder) == record:
        return
    for vocabulary in () if _has_results(folder) else folder.glob("vocabulary-*.model"):
        vocabulary.unlink()
    with replacing(folder / _CONFIG) as partial:
        partial.write_text(json.dumps(record, indent=2) + "\n")


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A run's `config.json`, with the settings that its release had no name for."""
    if "format_version" not in record or not isinstance(record.get("recipe"), dict):
        return record
    in_1 = _UNRECORDED_IN_1 if record["format_version"] == 1 else {}
    return {**record, "recipe": {**_UNRECORDED, **in_1, **record["recipe"]}}


def _earlier_defaults(stored: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The settings left at `tiny`'s default, both by that run and in the recipe `asked`."""
    earlier = _TINY_IN_1 if stored["format_version"] == 1 else {}
    return {
        name: value
        for name, value in earlier.items()
        if stored["recipe"].get(name) == value and asked[name] == PRESETS["tiny"][name]
    }


def _has_results(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*")) or any(folder.glob("*.keras"))


def _read(folder: Path) -> dict[str, Any] | None:
    """The folder's record; None if it has none, or a `config.json` that is not a run's."""
    path = folder / _CONFIG
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        fault = (
            f"not valid JSON ({error})" if isinstance(error, ValueError) else "nested too deeply"
        )
        raise InputError(f"{path} is {fault}. Restore it, or choose another folder.") from None
    is_ours = isinstance(stored, dict) and all(
        isinstance(stored.get(name), kind) for name, kind in _SECTIONS.items()
    )
    return completed(stored) if is_ours else None


def _differences(stored: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    for name, words in {"train": "training", "dev": "dev"}.items():
        if stored["data"].get(name) != settings["data"][name]:
            yield f"other {words} data"
    if stored["data"].get("synthetic") != settings["data"].get("synthetic"):
        yield "another teacher, reverse model or text for them"
    if stored.get("init") != settings["init"]:
        yield "another model to start from"
    for section in ("model", "recipe"):
        old, new = stored.get(section) or {}, settings[section] or {}
        for key in old:
            if key in new and old[key] != new[key] and key not in _FREE_TO_CHANGE:
                yield f"{key} was {old[key]}, not {new[key]}"
    for unit in BUDGETS:  # A budget may grow, since that takes nothing away.
        old, new = stored["recipe"].get(unit), settings["recipe"][unit]
        if old and (new or 0) < old:
            yield f"its budget is {old:g} {unit}, which can only grow"
