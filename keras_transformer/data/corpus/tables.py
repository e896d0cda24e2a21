"""Rows of cells, from a text file or a workbook, to pairs: the header, and the rows that fit."""

import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

from keras_transformer.data.corpus.columns import NOT_TEXT, choose_columns, find, meaning
from keras_transformer.data.corpus.reader import Choices, File, Pair, Reader, Skip, sample
from keras_transformer.errors import DataWarning, InputError, import_extra

_TERM = re.compile(r"(?i)(?<![^\W_])terms?\b")  # A glossary's "Term" or "Spanish term".
_CLASS = re.compile(r"(?i)^(?:label|category|intent)$")  # Beside "text", it shows a header.
_ROWS_TO_SEARCH_FOR_HEADER = 10
_MOST_ROWS_IN_A_SHEET = 1 << 20  # As in Excel.
_MOST_INFLATION = 200  # Of a workbook, whose texts are all held in memory.


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str = ""  # As it stands in a text file.


def read_table(
    file: File, read: Callable[[], Iterator[Row]], choices: Choices, cure: str
) -> Reader:
    """Each call of `read` gives the rows from the top. `cure` is for rows that do not fit."""
    rows = sample(read())
    if choices.header is False or (at := _find_header(rows, choices)) is None:
        top = int(bool(rows) and rows[0].cells == ["sep=", ""])  # A hint for Excel.
        widths = Counter(len(_without_credit(row.cells)) for row in rows if row.cells[1:])
        names = [""] * max(widths, key=lambda width: (widths[width], width), default=2)
        rows, quiet = [row for row in rows[top:] if len(row.cells) <= len(names)], {top}
    else:
        top, names = rows[at].line, [name.strip() for name in rows[at].cells]
        rows, quiet = rows[at + 1 :], {top, *(row.line for row in rows[:at] if _is_title(row))}
    a, b = choose_columns(names, [row.cells for row in rows], choices, file)
    expected = f"{len(names)} cells{' below the header' * (top > 1)}; {cure}"
    pairs = partial(_pairs, read, a, b, names, top, quiet)
    return Reader(pairs, expected, (names[a] or a + 1, names[b] or b + 1))


def _pairs(
    read: Any, a: int, b: int, names: list[str], top: int, quiet: set[int], skip: Skip
) -> Iterator[Pair]:
    """Those below the line `top`. The `quiet` lines, of the header and titles, are not missed."""
    last, width, labels = max(a, b), len(names), (names[a], names[b])
    for line, cells, _ in read():
        if line > top and last < len(cells) and len(_without_credit(cells)) <= width:
            # Files that were joined repeat their header.
            if (pair := (cells[a], cells[b])) != labels and "".join(pair).strip():
                yield pair
        elif line not in quiet:
            skip(line)


def _without_credit(cells: list[str]) -> list[str]:
    """Tatoeba's newer downloads name the authors in a third column."""
    return cells[:2] if len(cells) == 3 and cells[2].startswith("CC-BY") else cells


def _find_header(rows: list[Row], choices: Choices) -> int | None:
    if (labelled := labelled_row(rows, choices)) is not None:
        return labelled
    if (at := next((i for i, row in enumerate(rows) if not _is_title(row)), None)) is None:
        return None
    first, *rest = (row.cells for row in rows[at:])
    # Names that stand in the second row as well are the values of columns of language codes.
    is_named = choices.names and not any(_are_labels(cells, choices) for cells in rest[:1])
    are_numbered = rest and all(cells[0].isdecimal() for cells in rest) and first[0].isalpha()
    heads_ids = (
        NOT_TEXT.fullmatch(first[0]) and rest and all(x[0] and " " not in x[0] for x in rest)
    )
    return at if choices.header or is_named or (first[2:] and (are_numbered or heads_ids)) else None


def labelled_row(rows: list[Row], choices: Choices) -> int | None:
    """The index of a header with known names, below any title."""
    below_pairs = False
    for at, (row, below) in enumerate(pairwise([*rows, Row(0, [""])])):
        # A label that the next row repeats is a value, as in a column of language codes.
        labels = [cell for i, cell in enumerate(row.cells) if below.cells[i : i + 1] != [cell]]
        if below_pairs and not choices.names:  # There, "It, Es" is one more pair.
            labels = [label for label in labels if len(label.strip()) > 3]
        # "qu, ay" is a header above two sentences, but "to, zu" is none above words.
        rare = len(row.cells) == 2 and all(len(cell.split()) > 3 for cell in below.cells)
        if _are_labels(labels, choices, rare and not below_pairs):
            return at
        if at + 1 == _ROWS_TO_SEARCH_FOR_HEADER:
            break
        below_pairs |= not _is_title(row)
    return None


def _are_labels(cells: list[str], choices: Choices, rare: bool = False) -> bool:
    if choices.like and set(choices.like) <= set(map(str.strip, cells)):
        return True
    if choices.names:
        return all(find(name, cells) for name in choices.names)
    # Two different meanings, because "German, Deutsch" is a translation.
    labels = (_CLASS.sub("target", _TERM.sub("text", cell)) for cell in cells)
    return len({meaning(label, rare) for label in labels} - {None}) >= 2


def _is_title(row: Row) -> bool:
    filled = [cell for cell in row.cells if cell.strip()]
    return len(filled) < 2 or filled[0].startswith("# ")


def read_workbook(file: File, choices: Choices) -> Reader:
    """The first visible sheet that has two columns or more."""
    with file.open("a workbook", seeks=True) as stream:
        sheets = [s for s in _open_workbook(file, stream).worksheets if s.sheet_state == "visible"]
        widths = {s.title: max([0, *(len(r.cells) for r in sample(_rows(s)))]) for s in sheets}
    if (title := next((title for title, width in widths.items() if width > 1), None)) is None:
        raise InputError(f"{file} has no sheet with two columns; give one with sentence pairs")
    if others := [other for other, width in widths.items() if width and other != title]:
        message = f"{file}: only the sheet {title!r} is read, not {', '.join(map(repr, others))}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return read_table(file, partial(_sheet, file, title, widths[title]), choices, "delete them")


def _open_workbook(file: File, stream: Any) -> Any:
    openpyxl = import_extra("openpyxl", "xlsx", f"{file} is a workbook, which")
    parts = zipfile.ZipFile(stream).infolist()
    if any(part.file_size > max(2**24, _MOST_INFLATION * part.compress_size) for part in parts):
        raise InputError(f"{file} inflates over {_MOST_INFLATION} times, the limit; save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # They are about styles.
        return openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)


def _sheet(file: File, title: str, width: int) -> Iterator[Row]:
    """No cell of a sheet can slip into the next column, so all rows are made to fit."""
    with file.open("a workbook", seeks=True) as stream:
        for line, cells, _ in _rows(_open_workbook(file, stream)[title]):
            yield Row(line, (cells + [""] * width)[:width])


def _rows(sheet: Any) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs state them wrongly.
    for line, row in enumerate(islice(sheet.iter_rows(), _MOST_ROWS_IN_A_SHEET), 1):
        # The type "e" is that of an error, such as #N/A.
        cells = ["" if c.value is None or c.data_type == "e" else str(c.value) for c in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield Row(line, list(map(unescape, cells)))
