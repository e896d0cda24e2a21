"""Local paths, and files that appear whole or not at all."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from keras_transformer.errors import InputError

__all__: list[str] = []

PARTIAL = ".partial-"


def local_path(path: str | Path) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(path)):
        raise InputError(
            f"{path} is not a local path. Runs and exports rely on atomic renames, which object "
            "stores lack: use a local or mounted folder, and copy the result."
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
