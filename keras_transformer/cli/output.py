"""Where `translate` writes. It never writes over what it reads, or over a file of another kind."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

from keras_transformer.data.corpus.forms import form_of
from keras_transformer.data.corpus.reader import COMPRESSED, File
from keras_transformer.errors import InputError
from keras_transformer.paths import replacing

_NOT_LINES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".toml")


def is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


@contextlib.contextmanager
def writing(output: File | None, form: str, inputs: Iterable[File | None]) -> Iterator[BinaryIO]:
    """Opens the output for a file of this form. None stands for a standard stream."""
    written = _identity(output.path if output else sys.stdout)
    for file in inputs if written else ():
        if written == _identity(file.path if file else sys.stdin):
            raise InputError(
                f"The output would replace the text of {file or 'standard input'}. "
                "Choose another file."
            )
    if output is None:
        yield sys.stdout.buffer
    elif is_stream(output.path) or output.path.parent in (Path("/dev"), Path("/dev/fd")):
        with output.path.open("ab") as stream:
            yield stream
    else:
        _check(output, form)
        with replacing(output.path) as partial, partial.open("wb") as stream:
            yield stream


def _identity(file: Path | IO[Any]) -> tuple[int, int] | None:
    """The same for all of a regular file's names, links and open streams."""
    try:
        found = os.stat(file if isinstance(file, Path) else file.fileno())  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def _check(output: File, form: str) -> None:
    path = output.path
    if path.is_dir() or not path.parent.is_dir() or COMPRESSED.search(output.name):
        raise InputError(
            f"--output takes an uncompressed file in a folder that exists, not {output}."
        )
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{output} is read-only. Choose another file.")
    if path.exists() and path.stat().st_size and not _has_form(output, form):
        kind = "lines of text" if form == "text" else f"a {form.upper()} file"
        raise InputError(
            f"--output would replace {output}, which is another kind of file, with {kind}. "
            "Choose another file, or delete that one first."
        )


def _has_form(output: File, form: str) -> bool:
    """Whether an earlier run of the command may have written this file."""
    try:
        found = form_of(output)
    except InputError:  # A PDF, a database or the like.
        return False
    if found != "text" or form != "text":
        return found == form
    with output.path.open("rb") as stream:
        head = stream.read(2**16)
    return b"\0" not in head and (output.suffix not in _NOT_LINES or b'"n_best": ' in head)
