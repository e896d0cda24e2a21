"""Calls an export through a Session, which is how TF Serving calls it.

`tf.saved_model.load` would hide faults that only the server's loader meets.
"""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.paths import local_path
from keras_transformer.serving.status import Status

__all__ = ["ExportedModel"]

FORMAT_VERSION = 1
CARD = Path("assets.extra") / "model_card.json"

_BATCH_SIZE = 32


def versions(base: Path) -> list[Path]:
    """The numbered folders in `base`, oldest first."""
    children = base.iterdir() if base.is_dir() else ()
    numbered = [c for c in children if c.name.isascii() and c.name.isdigit() and c.is_dir()]
    return sorted(numbered, key=lambda child: int(child.name))


def find_export(path: Path) -> Path | None:
    """`path` if it is an export, or else its newest version, if it has one."""
    return next((p for p in [path, *versions(path)[-1:]] if (p / "saved_model.pb").is_file()), None)


class ExportedModel:
    """An export, loaded as TF Serving loads it.

    Args:
        path: A version's folder, or the folder of versions, for the newest.

    Attributes:
        path: The version's folder.
        card: Its `model_card.json`: format version, decoding options and library versions.
    """

    def __init__(self, path: str | Path) -> None:
        import tensorflow as tf
        import tensorflow_text  # noqa: F401  (It registers the tokenizers' ops.)

        from keras_transformer.serving.graph_ops import refuse_unsafe_ops

        found = find_export(local_path(path))
        if found is None:
            raise InputError(f"There is no export at {path}: it holds no saved_model.pb.")
        self.path = found
        self.card = _read_card(found)
        refuse_unsafe_ops(found)
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        load = inspect.unwrap(tf.compat.v1.saved_model.load)  # Less its advice to use the other.
        try:
            with self._session.graph.as_default():
                loaded = load(self._session, ["serve"], str(found))
        except (tf.errors.OpError, RuntimeError, ValueError) as error:
            cause = " ".join(str(getattr(error, "message", error)).split())[-300:]
            raise InputError(f"The export at {found} is damaged: {cause}") from error
        self._signature = loaded.signature_def["serving_default"]

    def __call__(self, **inputs: Any) -> dict[str, np.ndarray]:
        """One request to `serving_default`, such as `exported(text=["A dog runs."])`."""
        wanted, outputs = self._signature.inputs, self._signature.outputs
        if set(inputs) != set(wanted):
            raise InputError(f"This export takes {sorted(wanted)}. Received: {sorted(inputs)}")
        feeds = {wanted[name].name: _feed(value) for name, value in inputs.items()}
        return self._session.run({name: outputs[name].name for name in outputs}, feeds)

    def translate(self, texts: Sequence[str]) -> list[str]:
        """The output for each text, in order."""
        return [answer["text"] for answer in self.answers(texts)]

    def answers(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Each text's `text`, `score`, `truncated` and `status`, in requests of like lengths."""
        if isinstance(texts, str) or "text" not in self._signature.outputs:
            raise InputError("`translate` takes a list of strings, and an export with a tokenizer.")
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
        answers: dict[int, dict[str, Any]] = {}
        for start in range(0, len(order), _BATCH_SIZE):
            batch = order[start : start + _BATCH_SIZE]
            outputs = self(text=[texts[at] for at in batch])
            answers.update({at: _row(outputs, row) for row, at in enumerate(batch)})
        return [answers[at] for at in range(len(texts))]


def _feed(value: Any) -> Any:
    # NumPy's own string type would drop trailing NULs.
    is_text = isinstance(value, list | tuple) and all(isinstance(x, str | bytes) for x in value)
    return np.array(value, object) if is_text else value


def _row(outputs: dict[str, np.ndarray], row: int) -> dict[str, Any]:
    return {
        "text": outputs["text"][row].decode(errors="replace"),
        "score": float(outputs["score"][row]),
        "truncated": bool(outputs["truncated"][row]),
        "status": Status(outputs["status"][row]),
    }


def _read_card(folder: Path) -> dict[str, Any]:
    try:
        card = json.loads((folder / CARD).read_bytes())
        version = int(card["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} was not written by `export`: it has no readable {CARD}."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}: upgrade keras_transformer.")
    return card
