"""Bytes to lines of text: the one reader behind corpus files and standard input."""

import codecs
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from keras_transformer.errors import InputError

_CHUNK_SIZE = 1 << 16
_LONGEST_FIRST_LINE = 1 << 20
_BOM = "\ufeff"
_GZIP = b"\x1f\x8b"
_ZIP = b"PK\x03\x04"
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    _BOM.encode(codec): codec
    for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
}

nfc = partial(unicodedata.normalize, "NFC")


def read_lines(stream: BinaryIO, name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield each line of a plain or gzipped stream, in NFC, as soon as it has arrived.

    Only LF and CRLF end a line, except in a file that has CRs and no LF. The text is UTF-8 unless
    a byte-order mark or, failing that, `encoding` says otherwise. `name` is for error messages.
    """
    return map(nfc, read_raw_lines(stream, name, encoding))


def read_raw_lines(stream: BinaryIO, name: str, encoding: str | None = None) -> Iterator[str]:
    """`read_lines` without NFC, which would turn a Greek question mark into a CSV separator."""
    _check_encoding(encoding)
    head, chunks = _peek(_plain_chunks(stream, name), *_MARKS)
    declared = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), encoding)
    codec = declared or "utf-8"
    texts = _decode(chunks, codec)
    number = 1
    try:
        for line in _split(_with_lf_endings(texts) if stream.seekable() else texts):
            if number <= 2 and not declared and _betrays_utf16(line, number):
                raise UnicodeError
            yield line
            number += 1
    except UnicodeError:
        raise InputError(
            f"{name}, line {number}: not {codec.upper()} text; name the encoding with --encoding, "
            "such as cp1252 or utf-16-le"
        ) from None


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


def _plain_chunks(stream: BinaryIO, name: str) -> Iterator[bytes]:
    # On a pipe, a buffered `read` waits for a whole chunk; `read1` returns what is there.
    read = getattr(stream, "read1", stream.read)
    head, chunks = _peek(iter(partial(read, _CHUNK_SIZE), b""), _GZIP, _ZIP)
    if head.startswith(_ZIP):
        raise InputError(f"{name} is a zip archive or a workbook; unpack it, or save it as CSV")
    return _gunzip(chunks, name) if head.startswith(_GZIP) else chunks


def _peek(chunks: Iterator[bytes], *signatures: bytes) -> tuple[bytes, Iterator[bytes]]:
    """Return the first bytes and all the chunks, waiting only while a signature may yet match."""
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(signature.startswith(head) for signature in signatures):
            break
    return head, chain([head], chunks)


def _gunzip(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Inflate chunks as they arrive, which `gzip.GzipFile` does not do on a pipe."""
    new_member = partial(zlib.decompressobj, wbits=zlib.MAX_WBITS | 16)
    member = new_member()
    try:
        for chunk in chunks:
            # Another member, or zero padding, may follow the end of a member.
            while chunk := chunk.lstrip(b"\0") if member.eof else chunk:
                member = new_member() if member.eof else member
                yield member.decompress(chunk, _CHUNK_SIZE)
                chunk = member.unused_data if member.eof else member.unconsumed_tail
        if not member.eof:
            raise zlib.error
    except zlib.error:
        raise InputError(f"{name} is a truncated or damaged gzip file; fetch it again") from None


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
        if "\n" in text or len(head) > _LONGEST_FIRST_LINE:
            break
    texts = chain([head], texts)
    return texts if "\n" in head else (text.replace("\r", "\n") for text in texts)


def _split(texts: Iterator[str]) -> Iterator[str]:
    unfinished = ""
    for text in texts:
        *lines, unfinished = (unfinished + text).split("\n")
        for line in lines:
            # Files joined with `cat` have a byte-order mark at each seam.
            yield line.lstrip(_BOM).rstrip("\r")
    if last := unfinished.lstrip(_BOM):
        yield last.rstrip("\r")
