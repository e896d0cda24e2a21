"""Translates a file's entries, but never writes a translation that is cut or has lost a tag."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_transformer.data.corpus.lines import nfc
from keras_transformer.status import REMARKS, Reply, Status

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
    """An untranslated entry."""

    line: int
    sources: list[str]  # One, or one for each plural form or segment.
    write: Callable[[list[str]], None]  # Puts their translations in the document.


def fill(
    entries: list[Entry], translate: Callable[[list[str]], Sequence[Reply]]
) -> list[tuple[int, str]]:
    """Returns the line and the reason of each entry that was left untranslated."""
    parts = (part for entry in entries for source in entry.sources for part in _parts(source))
    lines = list(dict.fromkeys(filter(_has_words, parts)))
    found: dict[str, Reply] = {}
    for start in range(0, len(lines), _BATCH):
        batch = lines[start : start + _BATCH]
        found |= zip(batch, translate([nfc(line) for line in batch]), strict=True)
    left = []
    for entry in entries:
        try:
            entry.write([_translation(source, found) for source in entry.sources])
        except _Broken as reason:
            left.append((entry.line, str(reason)))
    return left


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
