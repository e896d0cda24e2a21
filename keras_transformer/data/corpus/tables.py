"""Rows of cells, from a text file or a workbook, to pairs: the header, and the rows that fit."""

import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

from keras_transformer.data.corpus.columns import choose_columns, is_header, is_id
from keras_transformer.data.corpus.reader import Choices, File, Pair, Reader, Skip, sample
from keras_transformer.errors import DataWarning, InputError, import_extra

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_ROWS_TO_SEARCH_FOR_HEADER = 10
# The share of rows that must have some number of cells for it to be the table's width.
_COMMON = 0.2
_MOST_ROWS_IN_A_SHEET = 1 << 20  # As in Excel.
_MOST_INFLATION = 200  # Of a workbook, whose texts are all held in memory.


def read_table(
    file: File, read: Callable[[], Iterator[Row]], choices: Choices, cure: str
) -> Reader:
    """Each call of `read` gives the rows from the top. `cure` is for rows that do not fit."""
    rows = _sample(read())
    index = None if choices.header is False else _find_header(rows, choices)
    if index is None:
        # Excel takes a first line such as "sep=;" as a hint.
        header_line = int(rows[:1] == [(1, ["sep=", ""])])
        titles, names = frozenset[int](), [""] * _usual_width(rows)
    else:
        titles = frozenset(number for number, cells in rows[:index] if _is_title(cells))
        (header_line, names), *rows = rows[index:]
    source, target = choose_columns(names, [cells for _, cells in rows], choices, file)
    table = _Table(read, len(names), source, target, header_line, titles)
    place = " below the header" if header_line > 1 else ""
    columns = names[source].strip() or source + 1, names[target].strip() or target + 1
    return Reader(table.pairs, f"{len(names)} cells{place}; {cure}", columns)


@dataclass(frozen=True)
class _Table:
    read: Callable[[], Iterator[Row]]
    width: int
    source: int
    target: int
    header_line: int
    title_lines: frozenset[int]

    def pairs(self, skip: Skip) -> Iterator[Pair]:
        fewest = max(self.source, self.target) + 1
        for number, cells in self.read():
            fits = fewest <= len(cells) <= self.width or (fewest <= 2 and _has_credit(cells))
            if fits and number > self.header_line:
                yield cells[self.source], cells[self.target]
            elif number != self.header_line and number not in self.title_lines:
                skip(number)


def _find_header(rows: list[Row], choices: Choices) -> int | None:
    if (labelled := labelled_row(rows, choices)) is not None:
        return labelled
    first = next((i for i, (_, cells) in enumerate(rows) if not _is_title(cells)), None)
    if first is None:
        return None
    # Names that stand in the second row as well are the values of columns of language codes.
    below = rows[first + 1 : first + 2]
    named = choices.has_names and not any(is_header(cells, choices.columns) for _, cells in below)
    return first if choices.header or named or _heads_ids(rows[first:]) else None


def labelled_row(rows: Iterable[Row], choices: Choices) -> int | None:
    """The index of a header with known names, below any title."""
    top = [cells for _, cells in islice(rows, _ROWS_TO_SEARCH_FOR_HEADER + 1)]
    below_pairs = False
    for index, (cells, below) in enumerate(pairwise([*top, []][: _ROWS_TO_SEARCH_FOR_HEADER + 1])):
        # A label that the next row repeats is a value, as in a column of language codes.
        labels = [cell for i, cell in enumerate(cells) if below[i : i + 1] != [cell]]
        if below_pairs and not choices.has_names:  # There, "It, Es" is one more pair.
            labels = [label for label in labels if len(label.strip()) > 3]
        # "qu, ay" is a header above two sentences, but "to, zu" is none above words.
        rare = (
            not below_pairs and len(cells) == 2 and all(len(c.split()) > 3 for c in below or [""])
        )
        if is_header(labels, choices.columns, rare) or _has_both(labels, choices.like):
            return index
        below_pairs |= not _is_title(cells)
    return None


def _has_both(labels: list[str], names: Sequence[str]) -> bool:
    return bool(names) and set(names) <= set(map(str.strip, labels))


def _is_title(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    return len(filled) < 2 or filled[0].startswith("# ")


def _heads_ids(rows: list[Row]) -> bool:
    """Whether the first row alone has no id in front of its two or more other cells."""
    first, *rest = (cells for _, cells in rows)
    ids_below = bool(rest) and all(is_id(cells[0]) for cells in rest)
    return len(first) > 2 and ids_below and not is_id(first[0])


def _usual_width(rows: list[Row]) -> int:
    """The smallest common number of cells: a separator in a sentence can only add to it."""
    widths = Counter(len(cells) - _has_credit(cells) for _, cells in rows if len(cells) > 1)
    common = [width for width, count in widths.items() if count >= _COMMON * widths.total()]
    return min(common or widths, default=2)


def _has_credit(cells: list[str]) -> bool:
    """Whether a row is a pair and Tatoeba's attribution, which only newer downloads have."""
    return len(cells) == 3 and cells[2].startswith("CC-BY")


def read_workbook(file: File, choices: Choices) -> Reader:
    """The first visible sheet that has two columns or more."""
    with file.reading("workbook") as stream:
        sheets = [s for s in _open_workbook(file, stream).worksheets if s.sheet_state == "visible"]
        widths = {
            s.title: max((len(row) for _, row in _sample(_rows(s))), default=0) for s in sheets
        }
    title = next((title for title, width in widths.items() if width > 1), None)
    if title is None:
        raise InputError(f"{file} has no sheet with two columns; give one with sentence pairs")
    if others := [other for other, width in widths.items() if width and other != title]:
        message = f"{file}: only the sheet {title!r} is read, not {', '.join(map(repr, others))}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return read_table(file, partial(_sheet, file, title, widths[title]), choices, "delete them")


def _open_workbook(file: File, stream: Any) -> Any:
    openpyxl = import_extra("openpyxl", "xlsx", f"{file} is a workbook, which")
    for part in zipfile.ZipFile(stream).infolist():
        if part.file_size > max(2**24, _MOST_INFLATION * part.compress_size):
            raise InputError(
                f"{file} inflates over {_MOST_INFLATION} times, the limit; save it as CSV"
            )
    with warnings.catch_warnings(action="ignore"):  # They are about styles.
        return openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)


def _sheet(file: File, title: str, width: int) -> Iterator[Row]:
    """No cell of a sheet can slip into the next column, so all rows are made to fit."""
    with file.reading("workbook") as stream:
        for number, cells in _rows(_open_workbook(file, stream)[title]):
            yield number, (cells + [""] * width)[:width]


def _rows(sheet: Any) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs state them wrongly.
    for number, row in enumerate(islice(sheet.iter_rows(), _MOST_ROWS_IN_A_SHEET), 1):
        # The type "e" is that of an error, such as #N/A.
        cells = [
            "" if c.value is None or c.data_type == "e" else unescape(str(c.value)) for c in row
        ]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _sample(rows: Iterator[Row]) -> list[Row]:
    return sample(rows, lambda row: len(row[1]) + sum(map(len, row[1])))
