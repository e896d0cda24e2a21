"""Lets a run folder of format 1 resume under the command that began it.

Its `tiny` recipe was another, so the same command now asks for other settings.
"""

from typing import Any

from keras_transformer.training.recipe import PRESETS

_UNRECORDED = {"algorithm": "adam"}
_TINY = {
    **_UNRECORDED,
    "batch_tokens": 1536,
    "learning_rate": 4e-3,
    "warmup_steps": 400,
    "weight_decay": None,
}


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A run's `config.json`, with the settings that its release had no name for."""
    if record.get("format_version") != 1 or not isinstance(record.get("recipe"), dict):
        return record
    return {**record, "recipe": {**_UNRECORDED, **record["recipe"]}}


def earlier_defaults(record: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The settings left at `tiny`'s default, both by that run and in the recipe `asked`."""
    if record["format_version"] != 1:
        return {}
    return {
        name: value
        for name, value in _TINY.items()
        if record["recipe"][name] == value and asked[name] == PRESETS["tiny"][name]
    }
