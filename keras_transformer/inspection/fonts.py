"""Makes any text drawable: by an installed font that has its glyphs, or else as code points."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib import font_manager

__all__: list[str] = []

_BUNDLED = "DejaVu Sans"
_PLACEHOLDERS = "lastresort"  # Such a font has a box for every character.


class Label(NamedTuple):
    text: str
    families: list[str]


def legible(text: str) -> Label:
    """`text`, with "[U+4F60]" for what is invisible or in no font, and the fonts that it needs."""
    found = {character: _family_with(character) for character in text}
    shown = "".join(c if found[c] else f"[U+{ord(c):04X}]" for c in text)
    return Label(shown, list(dict.fromkeys([_BUNDLED, *filter(None, found.values())])))


def _family_with(character: str) -> str | None:
    if not character.isprintable():
        return None
    return next((family for family in _families() if ord(character) in _characters(family)), None)


def _families() -> Iterator[str]:
    yield _BUNDLED
    fonts = font_manager.fontManager.ttflist
    # Asked for a family that has no regular face, matplotlib would log a warning.
    regular = {f.name for f in fonts if f.style == "normal" and f.weight in (400, "normal")}
    yield from sorted(n for n in regular if _PLACEHOLDERS not in n.lower().replace(" ", ""))


@functools.cache
def _characters(family: str) -> frozenset[int]:
    face = font_manager.FontProperties(family=[family], style="normal", weight="normal")
    try:
        return frozenset(font_manager.get_font(font_manager.findfont(face)).get_charmap())
    except (OSError, RuntimeError):  # The file is damaged, or gone since it was listed.
        return frozenset()
