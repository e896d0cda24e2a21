"""Calls an export through a Session, which is how TF Serving calls it.

`tf.saved_model.load` would hide faults that only the server's loader meets. Nothing here imports
Keras or TensorFlow's Python, so the command line starts quickly.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.errors import InputError, cause
from keras_transformer.paths import find_export, local_path
from keras_transformer.serving.files import CARD, DEFAULT, FORMAT_VERSION
from keras_transformer.serving.runtime.saved_graph import (
    read_signatures,
    refuse_unsafe_ops,
    without,
)
from keras_transformer.serving.runtime.session import ONE_GRAPPLER_PASS, Session, SessionError
from keras_transformer.status import Status

_BATCH_SIZE = 256


class ExportedModel:
    """An export, loaded as TF Serving loads it. Any number of threads may call it at once.

    Args:
        path: A version's folder, or the folder of versions, for the newest.
        signatures: Those to load, by default all. One loads in a third of the time.
        quick_start: Optimizes the graph once, where the server does so twice. The first answer
            comes seconds sooner.

    Attributes:
        path: The version's folder.
        card: Its `model_card.json`.
        signatures: The names of each signature's inputs.
    """

    def __init__(
        self,
        path: str | Path,
        signatures: Sequence[str] | None = None,
        *,
        quick_start: bool = False,
    ) -> None:
        self.path, self.card = open_export(path)
        held = read_signatures(self.path)
        if isinstance(signatures, str) or not set(signatures or ()) <= held.keys():
            raise InputError(
                f"`signatures` must be a list among {sorted(held)}. Received: {signatures!r}"
            )
        self._signatures = {name: held[name] for name in signatures or held}
        self.signatures = {name: sorted(own.inputs) for name, own in self._signatures.items()}
        try:
            with without(held.keys() - self._signatures.keys(), self.path) as folder:
                self._session = Session(folder, ONE_GRAPPLER_PASS if quick_start else b"")
        except SessionError as error:
            raise InputError(f"The export at {self.path} is damaged: {cause(error)}") from error

    def __call__(self, signature: str = DEFAULT, /, **inputs: Any) -> dict[str, np.ndarray]:
        """One request, such as `exported(text=["A dog runs."])` or `exported("n_best", ...)`."""
        if not isinstance(signature, str) or signature not in self._signatures:
            raise InputError(
                f"This export has the signatures {sorted(self._signatures)}, and takes its inputs "
                f"by name. Received: {signature!r:.60}"
            )
        called = self._signatures[signature]
        arrays = self._session.run(called.feeds(inputs), list(called.outputs.values()))
        return dict(zip(called.outputs, arrays, strict=True))

    def translate(self, texts: Sequence[str]) -> list[str]:
        """The output for each text, in order."""
        return [answer["text"] for answer in self.answers(texts)]

    def answers(
        self, texts: Sequence[str], signature: str = DEFAULT, **options: Any
    ) -> list[dict[str, Any]]:
        """Each text's outputs as plain Python, from as many requests as the limits call for.

        Args:
            texts: Any number of strings.
            signature: The one to call.
            **options: Its other inputs, each one value for all the texts.
        """
        called = self._signatures.get(signature)
        if isinstance(texts, str) or (called and "text" not in called.outputs):
            raise InputError("`translate` takes a list of strings, and an export with a tokenizer.")
        waiting = sorted(range(len(texts)), key=lambda at: len(texts[at]))
        answers: dict[int, dict[str, Any]] = {}
        while batch := waiting[:_BATCH_SIZE]:
            columns = {name: [value] * len(batch) for name, value in options.items()}
            outputs = self(signature, text=[texts[at] for at in batch], **columns)
            answers.update({at: _row(outputs, row) for row, at in enumerate(batch)})
            # A request's first row is always within its limits.
            again = [at for at in batch[1:] if answers[at]["status"] == Status.OVER_LIMIT]
            waiting[:_BATCH_SIZE] = again
        return [answers[at] for at in range(len(texts))]


def open_export(path: str | Path) -> tuple[Path, dict[str, Any]]:
    """The folder and the card of an export that is safe to load."""
    folder = find_export(local_path(path))
    if folder is None:
        raise InputError(f"There is no export at {path}: it holds no saved_model.pb.")
    card = read_card(folder)
    refuse_unsafe_ops(folder, xla=card.get("xla") is True)
    return folder, card


def _row(outputs: dict[str, np.ndarray], row: int) -> dict[str, Any]:
    answer = {name: _plain(array[row]) for name, array in outputs.items()}
    return {**answer, "status": Status(answer["status"])}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return [_plain(item) for item in value] if value.ndim else value.item()


def read_card(folder: Path) -> dict[str, Any]:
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
