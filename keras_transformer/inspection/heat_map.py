"""Draws matrices of weights side by side. It touches none of matplotlib's global state."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from keras_transformer.errors import InputError
from keras_transformer.inspection.fonts import legible
from keras_transformer.paths import local_path, replacing

__all__: list[str] = []

_MOST_LABELS = 64  # On a longer axis only every n-th position has one, and the panel stops growing.
_LONGEST_LABEL = 32
_FONT_SIZE = 9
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
