"""What every form of file shares: the file itself, the user's choices, and the reader's shape."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from keras_transformer.errors import InputError
from keras_transformer.text.corpus.lines import LONGEST_LINE, plain_chunks, split_lines

Pair = tuple[str, str]
Column = str | int
"""A name, or a number that counts from 1."""
Skip = Callable[[int], None]
"""Is called with the line number of each row that holds no pair."""

SAMPLE_SIZE = 1000
_SAMPLE_CHARACTERS = 8 * LONGEST_LINE
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Choices:
    """What the user said of a file: see `read_pairs`. What is None is worked out."""

    columns: Sequence[Column] | None = None
    header: bool | None = None
    file_format: str | None = None
    quoting: bool | None = None


class Reader(NamedTuple):
    """A file of pairs whose layout has been worked out.

    Attributes:
        pairs: Reads the file from the top.
        expected: What the rows that are skipped fail to be, and the cure.
    """

    pairs: Callable[[Skip], Iterator[Pair]]
    expected: str


@dataclass(frozen=True)
class File:
    """A local file that can be read any number of times."""

    name: str
    path: Path
    encoding: str | None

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
        return Path(self.name.lower().removesuffix(".gz")).suffix

    def chunks(self) -> Iterator[bytes]:
        """Its bytes, uncompressed."""
        try:
            if self.path.is_dir():
                raise InputError(f"{self} is a folder; give the path of a file in it")
            if self.path.exists() and not self.path.is_file():
                raise InputError(f"{self} is a pipe, which cannot be read twice; save it to a file")
            with self.path.open("rb") as stream:
                yield from plain_chunks(stream, self.name)
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}; check the path") from error

    def lines(self) -> Iterator[str]:
        """Not yet in NFC, which would turn a Greek question mark into a CSV separator."""
        return split_lines(self.chunks(), self.name, self.encoding)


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
