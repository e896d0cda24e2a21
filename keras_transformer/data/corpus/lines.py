"""Bytes to lines of text: the one reader behind corpus files and standard input."""

import bz2
import codecs
import lzma
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, BinaryIO

from keras_transformer.errors import InputError, cause, import_extra

LONGEST_LINE = 1 << 20
"""In characters: 16 for each of the most tokens that a source may have."""

_LONGEST_WITH_MARKS = LONGEST_LINE + 3  # A byte-order mark and two CRs are no part of the line.
_CHUNK_SIZE = 1 << 16
_BOM = "\ufeff"
_ZIP = b"PK\x03\x04"
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"P*M\x18": "zstd",  # As pzstd begins it.
    **{b"BZh%d" % level: "bzip2" for level in range(1, 10)},
}
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    _BOM.encode(codec): codec
    for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
}

nfc = partial(unicodedata.normalize, "NFC")


class CutLine(str):
    """The start of a line that was longer than `LONGEST_LINE`."""


def read_lines(
    stream: BinaryIO, name: str, encoding: str | None = None, *, cut: bool = False
) -> Iterator[str]:
    """Yield each line of a plain or compressed stream, in NFC, as soon as it has arrived.

    Only LF and CRLF end a line, except in a file that has CRs and no LF. The text is UTF-8 unless
    a byte-order mark or, failing that, `encoding` says otherwise. `name` is for error messages.
    An over-long line is an error or, with `cut`, a `CutLine`.
    """
    head, chunks = _peek(plain_chunks(stream, name), _ZIP)
    if head.startswith(_ZIP):
        raise InputError(f"{name} is a zip archive or a workbook; unpack it, or save it as CSV")
    for line in split_lines(chunks, name, encoding, live=not stream.seekable(), cut=cut):
        yield type(line)(nfc(line))


def split_lines(
    chunks: Iterator[bytes], name: str, encoding: str | None, live: bool = False, cut: bool = False
) -> Iterator[str]:
    """`read_lines` of uncompressed bytes, without NFC. It never reads ahead in a `live` pipe."""
    declared, texts = decoded(chunks, encoding)
    number = 1
    try:
        for line in _split(texts if live else _with_lf_endings(texts)):
            if isinstance(line, CutLine) and not cut:
                raise InputError(
                    f"{name}, line {number} is longer than the limit of {LONGEST_LINE:,} "
                    "characters; put each sentence or record on a line of its own"
                )
            if number <= 2 and not declared and _betrays_utf16(line, number):
                raise UnicodeError
            yield line
            number += 1
    except UnicodeError:
        raise not_text(name, number, declared) from None


def decoded(chunks: Iterator[bytes], encoding: str | None) -> tuple[str | None, Iterator[str]]:
    """The encoding that a mark or the user names, and the text up to any `UnicodeError`."""
    _check_encoding(encoding)
    head, chunks = _peek(chunks, *_MARKS)
    declared = marked_encoding(head) or encoding
    return declared, _decode(chunks, declared or "utf-8")


def not_text(name: str, line: int, encoding: str | None) -> InputError:
    return InputError(
        f"{name}, line {line}: not {(encoding or 'utf-8').upper()} text; name the encoding with "
        "--encoding, such as cp1252 or utf-16-le"
    )


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names."""
    return next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), None)


def _check_encoding(encoding: str | None) -> None:
    try:
        "\n".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"unknown encoding {encoding!r}; give --encoding a name such as cp1252 or utf-16-le"
        ) from None


def _betrays_utf16(line: str, number: int) -> bool:
    """Unmarked UTF-16 can pass for UTF-8, but has a NUL before or just after its first LF."""
    return "\0" in line if number == 1 else line.startswith("\0")


def plain_chunks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """A stream's bytes, uncompressed, a little at a time."""
    # On a pipe, a buffered `read` waits for a whole chunk; `read1` returns what is there.
    read = getattr(stream, "read1", stream.read)
    head, chunks = _peek(iter(partial(read, _CHUNK_SIZE), b""), *_COMPRESSIONS)
    kind = next((kind for mark, kind in _COMPRESSIONS.items() if head.startswith(mark)), None)
    return _decompress(chunks, kind, name) if kind else chunks


def _peek(chunks: Iterator[bytes], *signatures: bytes) -> tuple[bytes, Iterator[bytes]]:
    """Return the first bytes and all the chunks, waiting only while a signature may yet match."""
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(signature.startswith(head) for signature in signatures):
            break
    return head, chain([head], chunks)


def _decompress(chunks: Iterator[bytes], kind: str, name: str) -> Iterator[bytes]:
    """Inflate chunks as they arrive, which the libraries' file objects do not do on a pipe."""
    new_member, failure = _decompressor(kind, name)
    member = new_member()
    damaged = f"{name} is a truncated or damaged {kind} file"
    for chunk in chunks:
        data = b""
        # Another member, or zero padding, may follow the end of a member.
        while (chunk := chunk.lstrip(b"\0")) if member.eof else (chunk or data):
            member = new_member() if member.eof else member
            try:
                data = member.decompress(chunk, _CHUNK_SIZE)
            except failure as error:
                raise InputError(f"{damaged} ({cause(error)}); fetch it again") from None
            yield data
            # zlib hands back the input that it has not come to. The others keep it.
            chunk = member.unused_data if member.eof else getattr(member, "unconsumed_tail", b"")
    if not member.eof:
        raise InputError(f"{damaged}; fetch it again")


def _decompressor(kind: str, name: str) -> tuple[Callable[[], Any], type[Exception]]:
    """What makes one, and the error that it raises."""
    if kind == "gzip":
        return partial(zlib.decompressobj, wbits=zlib.MAX_WBITS | 16), zlib.error
    if kind == "xz":
        return lzma.LZMADecompressor, lzma.LZMAError
    if kind == "bzip2":
        return bz2.BZ2Decompressor, OSError
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    zstd = import_extra(f"{package}.zstd", "zstd", f"{name} is compressed with zstd, which")
    return zstd.ZstdDecompressor, zstd.ZstdError


def _decode(chunks: Iterator[bytes], codec: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(codec)()
    for chunk in chunks:
        state = decoder.getstate()
        try:
            yield decoder.decode(chunk)
        except UnicodeError:
            # Go over the chunk again, to hand on all the text before the bad byte.
            decoder.setstate(state)
            yield from (decoder.decode(bytes([byte])) for byte in chunk)
    yield decoder.decode(b"", final=True)


def _with_lf_endings(texts: Iterator[str]) -> Iterator[str]:
    """Turn CR into LF if the text has no LF, as in the CSV files of older Excel for Mac."""
    head = ""
    for text in texts:
        head += text
        if "\n" in text or len(head) > LONGEST_LINE:
            break
    texts = chain([head], texts)
    has_cr_alone = "\r" in head and "\n" not in head
    return (text.replace("\r", "\n") for text in texts) if has_cr_alone else texts


def _split(texts: Iterator[str]) -> Iterator[str]:
    """Of an over-long line, yield the start at once and pass over the rest."""
    begun: list[str] = []  # The pieces of a line whose end has not arrived.
    length = 0
    for text in texts:
        *lines, unfinished = text.split("\n")
        if lines:
            if length <= _LONGEST_WITH_MARKS:
                yield _trimmed("".join([*begun, lines[0]]))
            yield from map(_trimmed, lines[1:])
            begun, length = [], 0
        if length <= _LONGEST_WITH_MARKS:
            begun.append(unfinished)
            if (length := length + len(unfinished)) > _LONGEST_WITH_MARKS:
                yield CutLine(_trimmed("".join(begun)))
    if length <= _LONGEST_WITH_MARKS and (last := "".join(begun).lstrip(_BOM)):
        yield _trimmed(last)


def _trimmed(line: str) -> str:
    # Files joined with `cat` have a byte-order mark at each seam.
    line = line.lstrip(_BOM).rstrip("\r")
    return line if len(line) <= LONGEST_LINE else CutLine(line[:LONGEST_LINE])
