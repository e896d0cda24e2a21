"""What every form of file shares: the file itself, the user's choices, and the reader's shape."""

import contextlib
import os
import re
import reprlib
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from keras_transformer.data.corpus.lines import LONGEST_LINE, plain_chunks, split_lines
from keras_transformer.errors import InputError, cause

Pair = tuple[str, str]
Column = str | int
"""A name, or a number that counts from 1."""
Skip = Callable[[int], None]
"""Is called with the line number of each row that holds no pair."""

COMPRESSED = re.compile(r"\.(gz|xz|bz2|zst)$")
SAMPLE_SIZE = 1000
_SAMPLE_CHARACTERS = 8 * LONGEST_LINE
_HEAD_SIZE = 1 << 16
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Choices:
    """What the user said of a file: see `read_pairs`. What is None is worked out.

    `like` holds the names of an earlier file's source and target, which this file follows.
    """

    columns: Sequence[Column] | None = None
    header: bool | None = None
    file_format: str | None = None
    quoting: bool | None = None
    like: Sequence[str] = ()

    @property
    def has_names(self) -> bool:
        return any(isinstance(column, str) for column in self.columns or ())


class Reader(NamedTuple):
    """A file of pairs whose layout has been worked out.

    Attributes:
        pairs: Reads the file from the top.
        expected: What the rows that are skipped fail to be, and the cure.
        columns: The name or number of the source's and the target's. Aligned files have none.
    """

    pairs: Callable[[Skip], Iterator[Pair]]
    expected: str
    columns: tuple[Column, Column] | None


@dataclass(frozen=True)
class File:
    """A local file, or a `member` of a local zip archive, that can be read any number of times."""

    name: str
    path: Path
    encoding: str | None
    member: str | None = None

    @classmethod
    def find(cls, path: str | os.PathLike[str], encoding: str | None = None) -> "File":
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"expected the path of a file, got {quote(path)}")
        name = os.fspath(path)
        if re.match(r"[A-Za-z][\w+.-]+://", name):
            raise InputError(f"{name} is a URL; copy the file to a local disk and give its path")
        return cls(name, Path(name).expanduser().absolute(), encoding)

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        """In lower case, and without that of its compression."""
        return Path(COMPRESSED.sub("", self.name.lower())).suffix

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            if self.path.is_dir():
                raise InputError(f"{self} is a folder; give the path of a file in it")
            if self.path.exists() and not self.path.is_file():
                raise InputError(f"{self} is a pipe, which cannot be read twice; save it to a file")
            with self.path.open("rb") as stream:
                yield stream
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}; check the path") from error

    @contextlib.contextmanager
    def reading(self, form: str) -> Iterator[BinaryIO]:
        """The file for a library that seeks in it. What the library raises becomes our error."""
        with self._open() as stream:
            if self.member or stream.read(4) != self.head()[:4]:
                raise InputError(f"{self} is a {form} that is compressed again; unpack it")
            stream.seek(0)
            with _blaming(self, form):
                yield stream

    def chunks(self) -> Iterator[bytes]:
        """Its bytes, uncompressed."""
        with self._open() as stream:
            if self.member is None:
                yield from plain_chunks(stream, self.name)
                return
            with _blaming(self, "zip archive"), zipfile.ZipFile(stream) as archive:
                # `zipfile` inflates the other methods with no bound on memory.
                if archive.getinfo(self.member).compress_type > zipfile.ZIP_DEFLATED:
                    raise InputError(f"{self} is not packed with Deflate; unpack it")
                yield from plain_chunks(archive.open(self.member), self.name)

    def head(self) -> bytes:
        """Its first bytes, by which its form is known."""
        head = b""
        for chunk in self.chunks():
            if len(head := head + chunk) >= _HEAD_SIZE:
                break
        return head

    def lines(self) -> Iterator[str]:
        """Not yet in NFC, which would turn a Greek question mark into a CSV separator."""
        return split_lines(self.chunks(), self.name, self.encoding)


@contextlib.contextmanager
def _blaming(file: File, form: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:  # On a damaged file, these libraries raise errors of many kinds.
        raise InputError(
            f"{file} cannot be read as a {form} ({cause(error)}); save or fetch it again"
        ) from error


def sample(items: Iterable[_Item], size: Callable[[Any], int] = len) -> list[_Item]:
    """The first lines or rows, from which a layout is worked out: fewer, if they are huge."""
    taken, characters = [], 0
    for item in islice(items, SAMPLE_SIZE):
        taken.append(item)
        if (characters := characters + size(item)) > _SAMPLE_CHARACTERS:
            break
    return taken


def quote(value: Any) -> str:
    """A value's `repr`, short and on one line."""
    return " ".join(reprlib.repr(value).split())
