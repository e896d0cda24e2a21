"""A checkpoint's files and settings, in a folder or on the Hugging Face Hub."""

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError

_SMALL_FILES = ["*.json", "*.model", "*.spm", "merges.txt"]


def from_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"Importing a pretrained model needs {module}: install this package's `pretrained` "
            f"extra, or run `pip install {module}`."
        ) from None


class Settings(dict[str, Any]):
    """A JSON file's object, less its nulls. A missing entry is an `InputError`."""

    def __init__(self, file: str, values: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in values.items() if value is not None})
        self.file = file

    def __missing__(self, name: str) -> Any:
        raise InputError(f"{self.file} has no `{name}`. Save the checkpoint again, whole.")

    def unsupported(self, name: str, cure: str) -> InputError:
        return InputError(
            f"{self.file} sets {name}={self[name]!r:.80}, which is not supported: {cure}."
        )

    def choice(self, name: str, meanings: Mapping[str, Any]) -> Any:
        """What the entry's value means here."""
        if not isinstance(self[name], str) or self[name] not in meanings:
            raise self.unsupported(name, f"it must be one of {', '.join(meanings)}")
        return meanings[self[name]]

    def require(self, **expected: Any) -> None:
        """Each of these entries is absent, or has the one value that is supported."""
        for name, value in expected.items():
            if self.get(name, value) != value:
                raise self.unsupported(name, f"it must be {'unset' if value is None else value}")


class Checkpoint:
    """Weights are downloaded only when asked for, so a refusal does not cost gigabytes."""

    def __init__(self, name_or_folder: str | Path) -> None:
        self.name = str(name_or_folder)
        self._folder = Path(name_or_folder).expanduser()
        self._on_hub = not self._folder.is_dir()
        if self._on_hub:
            if not isinstance(name_or_folder, str) or self._folder.exists():
                raise InputError(f"{self.name} is not a folder. Give the one with config.json.")
            self._folder = self._download(_SMALL_FILES, revision=None)
        self.config = self.settings("config.json")

    def has(self, file: str) -> bool:
        return (self._folder / file).is_file()

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise InputError(f"{self.name} has no {file}. Save the model and its tokenizer there.")
        return self._folder / file

    def settings(self, file: str) -> Settings:
        path = self.path(file)
        try:
            return Settings(file, json.loads(path.read_bytes()))
        except (ValueError, AttributeError):
            raise InputError(f"{path} is not a JSON object. Download or save it again.") from None

    def optional_settings(self, file: str) -> Settings:
        return self.settings(file) if self.has(file) else Settings(file, {})

    def fetch(self, files: list[str]) -> None:
        """Downloads those of the files that the hub has, from the config's own commit."""
        if self._on_hub and not all(map(self.has, files)):
            # The config is listed so that the client does not warn when nothing else matches.
            self._download([*files, "config.json"], revision=self._folder.name)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        hub = from_extra("huggingface_hub")
        try:
            return Path(
                hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns)
            )
        except hub.errors.HFValidationError:
            raise InputError(
                f"{self.name} is neither a folder nor a hub name such as google-t5/t5-small."
            ) from None
        except (OSError, hub.errors.HTTPError) as error:
            raise InputError(
                f"{self.name} is not a folder, and the hub did not supply it "
                f"({first_line(error)}). Check the name and the connection."
            ) from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200] or type(error).__name__
