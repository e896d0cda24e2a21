"""Bytes to lines of text: the one reader behind corpus files and standard input."""

import contextlib
import io
import sys
import unicodedata
from collections.abc import Iterator
from functools import partial
from typing import Any

from keras_transformer.errors import InputError, cause, import_extra

LONGEST_LINE = 1 << 20  # In characters: 16 for each of the most tokens that a source may have.
HEAD_SIZE = 1 << 16  # In bytes: as much as one can peek at.
BOM = "\ufeff"

_COMPRESSIONS = {
    "gzip": (b"\x1f\x8b",),
    "lzma": (b"\xfd7zXZ",),
    "bz2": tuple(b"BZh%d" % level for level in range(1, 10)),
    f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd": (
        b"\x28\xb5\x2f\xfd",
        b"P*M\x18",  # As pzstd begins it.
    ),
}
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")

nfc = partial(unicodedata.normalize, "NFC")


class CutLine(str):
    """The start of a line that was longer than `LONGEST_LINE`."""


def read_lines(
    stream: Any, name: str, encoding: str | None = None, *, cut: bool = False
) -> Iterator[str]:
    """Each line of a plain or compressed stream, in NFC, as soon as it has arrived."""
    with unpacked(stream, name) as plain:
        if plain.peek().startswith(b"PK\x03\x04"):
            raise InputError(f"{name} is a zip archive or a workbook; unpack it, or save it as CSV")
        yield from (type(line)(nfc(line)) for line in split_lines(plain, name, encoding, cut))


def split_lines(stream: Any, name: str, encoding: str | None, cut: bool = False) -> Iterator[str]:
    """An over-long line is an error or, with `cut`, a `CutLine`."""
    head = stream.peek() if stream.seekable() else b""
    # CR alone ends lines only in a file with no LF, such as older Excel for Mac writes.
    text = as_text(stream, encoding, "\r" if b"\r" in head and b"\n" not in head else "\n")
    read, number = partial(text.readline, LONGEST_LINE + 4), 1  # With room for a mark and CR CR LF.
    try:
        while (raw := read()) not in ("", BOM):
            line = raw.lstrip(BOM).rstrip("\r\n")  # Files joined with `cat` have a mark at a seam.
            line.encode()  # Fails where a byte did not decode.
            if (number == 1 and "\0" in line) or (number == 2 and line.startswith("\0")):
                raise UnicodeError  # UTF-16 without a mark can pass for UTF-8.
            if len(line) > LONGEST_LINE and not cut:
                raise InputError(
                    f"{name}, line {number} is longer than the limit of {LONGEST_LINE:,} "
                    "characters; put each sentence or record on a line of its own"
                )
            yield line if len(line) <= LONGEST_LINE else CutLine(line[:LONGEST_LINE])
            while len(raw) == LONGEST_LINE + 4 and not raw.endswith("\n"):
                raw = read()
            number += 1
    except UnicodeError:
        raise not_text(name, number, text.encoding) from None
    finally:
        text.close()


def as_text(stream: Any, encoding: str | None, newline: str | None) -> io.TextIOWrapper:
    """A byte that does not decode becomes a lone surrogate, so that an error can give its line."""
    encoding = marked_encoding(stream.peek()) or encoding or "utf-8"
    try:
        return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}; give one such as cp1252") from None


def marked_encoding(head: bytes) -> str | None:
    return next((codec for codec in _MARKED if head.startswith(BOM.encode(codec))), None)


def not_text(name: str, line: int, encoding: str) -> InputError:
    return InputError(
        f"{name}, line {line}: not {encoding.upper()} text; name the encoding with --encoding, "
        "such as cp1252 or utf-16-le"
    )


@contextlib.contextmanager
def unpacked(stream: Any, name: str) -> Iterator[io.BufferedReader]:
    """The stream without any compression."""
    buffered = io.BufferedReader(stream, HEAD_SIZE)
    head = buffered.peek()
    for module, signatures in _COMPRESSIONS.items():
        if head.startswith(signatures):
            library = import_extra(module, "zstd", f"{name} is compressed, and")
            with blaming(name, "a compressed file"), library.open(buffered) as plain:
                # lzma and bz2 would end in silence at a later stream that they cannot read.
                plain._buffer.raw._trailing_error = ()
                yield io.BufferedReader(plain, HEAD_SIZE)
            return
    # At its end, a terminal would wait for another Ctrl-D with each read.
    yield buffered if head else io.BufferedReader(io.BytesIO())


@contextlib.contextmanager
def blaming(name: str, form: str) -> Iterator[None]:
    """On a damaged file, libraries raise errors of many kinds. Each becomes ours."""
    try:
        yield
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:
        advice = "it may be truncated or damaged, so save or fetch it again"
        raise InputError(f"{name} cannot be read as {form} ({cause(error)}); {advice}") from error
