"""Draws matrices of weights side by side. It touches none of matplotlib's global state."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from keras_transformer.errors import InputError
from keras_transformer.paths import local_path, replacing

_MOST_LABELS = 64  # On a longer axis only every n-th position has one, and the panel stops growing.
_LONGEST_LABEL = 32
_FONT_SIZE = 9
_BUNDLED = "DejaVu Sans"
_PLACEHOLDERS = "lastresort"  # Such a font has a box for every character.
# In inches:
_CELL, _LETTER, _GAP, _SMALLEST_PANEL, _ROW_WIDTH = 0.2, 0.085, 0.45, 1.2, 14


def draw(
    title: str, panels: dict[str, np.ndarray], rows: Sequence[str], columns: Sequence[str]
) -> Figure:
    """One panel for each `[rows, columns]` matrix, all on one scale from 0 to 1."""
    width = _extent(columns) + _label_room(rows)
    height = _extent(rows) + _label_room(columns)
    down, across = _grid(len(panels), width)
    figure = Figure((across * width + 0.8, down * height + 0.4), dpi=130, layout="constrained")
    for at, (name, weights) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, at)
        image = axes.imshow(weights, "Blues", vmin=0, vmax=1, interpolation="nearest")
        _annotate(axes, name, rows, columns)
    figure.colorbar(image, ax=figure.axes, shrink=0.7, aspect=20 * down, label="weight")
    figure.suptitle(title)
    return figure


def save(figure: Figure, path: str | Path) -> None:
    path, formats = local_path(path), figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"{path} names no picture format. End it in .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, bbox_inches="tight")


def _grid(count: int, panel_width: float) -> tuple[int, int]:
    """Rows and columns: as wide as a page allows, but never a tower, and with even rows."""
    across = max(int(_ROW_WIDTH // panel_width), math.isqrt(count))
    down = math.ceil(count / across)
    return down, math.ceil(count / down)


def _extent(pieces: Sequence[str]) -> float:
    return max(min(len(pieces), _MOST_LABELS) * _CELL, _SMALLEST_PANEL)


def _label_room(pieces: Sequence[str]) -> float:
    return max(len(_shortened(legible(piece).text)) for piece in pieces) * _LETTER + _GAP


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _annotate(axes: Axes, name: str, rows: Sequence[str], columns: Sequence[str]) -> None:
    axes.set_title(name, fontsize=_FONT_SIZE + 1)
    axes.set_aspect("auto")
    axes.set_box_aspect(_extent(rows) / _extent(columns))
    axes.grid(False)
    axes.tick_params(length=0)
    _label(axes.yaxis, rows, rotation=0)
    _label(axes.xaxis, columns, rotation=90)


def _label(axis: Axis, pieces: Sequence[str], rotation: int) -> None:
    positions = range(0, len(pieces), math.ceil(len(pieces) / _MOST_LABELS))
    labels = [legible(pieces[at]) for at in positions]
    texts = [_shortened(label.text) for label in labels]
    # Text stays text: neither `$...$` nor a backslash is markup here.
    axis.set_ticks(positions, texts, parse_math=False, usetex=False)
    for drawn, label in zip(axis.get_ticklabels(), labels, strict=True):
        drawn.set(fontfamily=label.families, fontsize=_FONT_SIZE, rotation=rotation)


# Fonts: matplotlib draws a box, and warns, for a character that its own font lacks.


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
