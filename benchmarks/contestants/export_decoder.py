"""Our SavedModel, called through a Session as the server calls it."""

from pathlib import Path
from typing import Any

import keras_transformer as kt


class Decoder:
    def __init__(self, path: Path, search: dict[str, Any]) -> None:
        self._exported = kt.ExportedModel(path)
        own = {name: self._exported.card["decoding"][name] for name in search}
        if own != search:
            raise SystemExit(f"{path} was exported with {own}. The benchmark needs {search}.")

    def translate(self, batches: list[list[str]]) -> list[list[str]]:
        answers = (self._exported(text=batch)["text"] for batch in batches)
        return [[text.decode(errors="replace") for text in batch] for batch in answers]
