"""Local paths, where models lie, and files that appear whole or not at all."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from keras_transformer.errors import InputError

PARTIAL = ".partial-"
MODEL_FILE = "model.keras"  # in a run folder
CARD = Path("assets.extra") / "model_card.json"  # In every export.
BLUEPRINT = Path("assets.extra") / "keras_model.zip"  # In an export that loads back as a model.


def local_path(path: str | Path) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(path)):
        raise InputError(
            f"{path} is not a local path. Runs and exports rely on atomic renames, which object "
            "stores lack: use a local or mounted folder, and copy the result."
        )
    return Path(path).expanduser()


def versions(base: Path) -> list[Path]:
    """The numbered folders in `base`, oldest first."""
    children = base.iterdir() if base.is_dir() else ()
    numbered = [c for c in children if c.name.isascii() and c.name.isdigit() and c.is_dir()]
    return sorted(numbered, key=lambda child: int(child.name))


def find_export(path: Path) -> Path | None:
    """`path` if it is an export, or else its newest version, if it has one."""
    return next((p for p in [path, *versions(path)[-1:]] if (p / "saved_model.pb").is_file()), None)


def model_export(path: Path) -> Path | None:
    """As `find_export`, but a run folder stands for its model, even if it also holds exports."""
    return None if (path / MODEL_FILE).is_file() else find_export(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` once it is complete and on disk.

    Each writer has a path of its own, so the last to finish wins. A link stays a link, and a file
    keeps its permissions.
    """
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise InputError(f"{path} is a folder, a pipe or a device. Give the path of a file.")
    # Writers go by the end of a name, such as ".weights.h5".
    partial = real.with_name(f"{PARTIAL}{uuid.uuid4().hex}-{path.name[-32:]}")
    try:
        if real.exists():
            partial.touch(0o600)  # What it replaces may be private.
        yield partial
        sync(partial)
        with contextlib.suppress(OSError):  # There is no such file, or its disk has no permissions.
            shutil.copymode(real, partial)
        partial.replace(real)
        sync(real.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
