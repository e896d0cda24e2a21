"""Fills in the untranslated entries of a PO or XLIFF file, but never with a broken translation."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from keras_transformer.data.corpus.lines import nfc
from keras_transformer.data.corpus.reader import File
from keras_transformer.errors import InputError
from keras_transformer.status import REMARKS, Reply, Status

Edit = tuple[int, int, str]
"""The start and the end of a stretch of the file's text, and what takes its place."""

_LARGEST_FILE = 64 * 2**20
_BATCH = 1024
_PRINTF = r"[-+#0']*+(?:\d+|\*)?(?:\.(?:\d+|\*))?(?:<PRI\w+>|[hlLqjzt]{0,2}[A-Za-z@%])"
# What a program puts its values in, or reads as markup. One that has a name or a number may move.
_PLACEHOLDER = re.compile(
    rf"""(?P<movable>
        %(?:\(\w+\)|\d+\$){_PRINTF} | %L?\d++(?![\w.]*[a-z]) | %\w{{3,}}%(?![\w%])  # %1$s %1
        | \{{\{{[^{{}}]*\}}\}} | [$%]?\{{\w[^{{}}]*\}} | \$\w+             # {{{{n}}}} {{0}} $n
        | <\w[^<>]*/> | &\#?\w+; | https?://[^\s<>"]*[\w/]
    ) | %{_PRINTF} | </?\w[^<>]*> | \{{[^{{}}]*\}} | [{{}}] | [\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]
    """,
    re.VERBOSE,
)
_EDGES_AND_BREAKS = re.compile(r"(\A\s+|(?<!\s)\s+\Z|(?<!\s)[^\S\n\t]*[\n\t]\s*)")


class Entry(NamedTuple):
    """An untranslated entry.

    Attributes:
        line: Where it stands in its file.
        sources: Its texts: one, or one for each plural form or segment.
        edits: From their translations to the changes in the file.
    """

    line: int
    sources: list[str]
    edits: Callable[[list[str]], list[Edit]]


class Document(Protocol):
    """A file's whole text, in which only the entries that are filled will change."""

    text: str
    entries: list[Entry]

    def encode(self, text: str) -> bytes: ...


def whole(file: File) -> bytes:
    data = bytearray()
    for chunk in file.chunks():
        data += chunk
        if len(data) > _LARGEST_FILE:
            raise InputError(f"{file} is over the limit of {_LARGEST_FILE >> 20} MiB; split it")
    return bytes(data)


def fill(
    document: Document, translate: Callable[[list[str]], Sequence[Reply]]
) -> tuple[bytes, list[tuple[int, str]]]:
    """The new file, and the line and the reason of each entry that was left untranslated."""
    sources = (source for entry in document.entries for source in entry.sources)
    lines = list(
        dict.fromkeys(part for text in sources for part in _parts(text) if _has_words(part))
    )
    found: dict[str, Reply] = {}
    for start in range(0, len(lines), _BATCH):
        batch = lines[start : start + _BATCH]
        found |= zip(batch, translate([nfc(line) for line in batch]), strict=True)
    edits, left = [], []
    for entry in document.entries:
        try:
            edits += entry.edits([_translation(source, found) for source in entry.sources])
        except _Broken as reason:
            left.append((entry.line, str(reason)))
    pieces, done = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [document.text[done:start], text]
        done = end
    return document.encode("".join(pieces) + document.text[done:]), left


class _Broken(Exception):
    """A translation must not be used."""


def _parts(text: str) -> list[str]:
    """Each line is translated alone, so that line breaks, tabs and indents stay as they are."""
    return _EDGES_AND_BREAKS.split(text)


def _has_words(text: str) -> bool:
    return any(map(str.isalpha, _PLACEHOLDER.sub("", text)))


def _translation(source: str, found: dict[str, Reply]) -> str:
    target = "".join(_whole_text(found[part]) if part in found else part for part in _parts(source))
    if (expected := _placeholders(source)) != (got := _placeholders(target)):
        raise _Broken(f"{_listed(expected)} became {_listed(got)}")
    return target


def _whole_text(reply: Reply) -> str:
    best = reply.translations[0]
    if reply.status in REMARKS:
        raise _Broken(f"it was {REMARKS[reply.status]}")
    if not best.text.strip():
        raise _Broken("the translation is empty")
    if reply.status != Status.OK or best.truncated:
        raise _Broken("the translation is cut short")
    return " ".join(best.text.strip().splitlines())


def _placeholders(text: str) -> list[str]:
    """In an order that a right translation keeps."""
    matches = list(_PLACEHOLDER.finditer(text))
    fixed = [match[0] for match in matches if not match["movable"]]
    return fixed + sorted(match[0] for match in matches if match["movable"])


def _listed(placeholders: list[str]) -> str:
    return repr(" ".join(placeholders)[:100]) if placeholders else "no placeholder or tag"
