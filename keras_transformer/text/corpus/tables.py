"""Rows of cells to pairs: finds a table's header, its width, and the rows that do not fit."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from keras_transformer.text.corpus.columns import choose_columns, is_header, is_id
from keras_transformer.text.corpus.reader import Choices, Column, File, Pair, Reader, Skip, sample

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_ROWS_TO_SEARCH_FOR_HEADER = 10
# The share of rows that must have some number of cells for it to be the table's width.
_COMMON = 0.2


def read_table(
    file: File, read: Callable[[], Iterator[Row]], choices: Choices, cure: str
) -> Reader:
    """Each call of `read` gives the rows from the top. `cure` is for rows that do not fit."""
    rows = sample(read(), lambda row: len(row[1]) + sum(map(len, row[1])))
    index = None if choices.header is False else _find_header(rows, choices)
    if index is None:
        # Excel takes a first line such as "sep=;" as a hint.
        header_line = int(rows[:1] == [(1, ["sep=", ""])])
        titles, names = frozenset[int](), [""] * _usual_width(rows)
    else:
        titles = frozenset(number for number, cells in rows[:index] if _is_title(cells))
        (header_line, names), *rows = rows[index:]
    source, target = choose_columns(names, [cells for _, cells in rows], choices.columns, file)
    table = _Table(read, len(names), source, target, header_line, titles)
    place = " below the header" if header_line > 1 else ""
    return Reader(table.pairs, f"{len(names)} cells{place}; {cure}")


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
    if (labelled := labelled_row(rows, choices.columns)) is not None:
        return labelled
    first = next((i for i, (_, cells) in enumerate(rows) if not _is_title(cells)), None)
    if first is None:
        return None
    required = choices.header or _has_names(choices.columns)
    return first if required or _heads_ids(rows[first:]) else None


def labelled_row(rows: Iterable[Row], columns: Sequence[Column] | None) -> int | None:
    """The index of a header with known names, below any title."""
    above = 0
    top = [cells for _, cells in islice(rows, _ROWS_TO_SEARCH_FOR_HEADER + 1)]
    for index, (cells, below) in enumerate(pairwise([*top, []][: _ROWS_TO_SEARCH_FOR_HEADER + 1])):
        # A label that the next row repeats is a value, as in a column of language codes.
        labels = [cell for i, cell in enumerate(cells) if below[i : i + 1] != [cell]]
        if is_header(labels, columns) and (not above or _is_unmistakable(labels, columns)):
            return index
        above += not _is_title(cells)
    return None


def _is_unmistakable(header: list[str], columns: Sequence[Column] | None) -> bool:
    """Whether a header can be believed below rows that look like pairs. "It, Es" cannot."""
    return _has_names(columns) or is_header([c for c in header if len(c.strip()) > 3], None)


def _has_names(columns: Sequence[Column] | None) -> bool:
    return any(isinstance(column, str) for column in columns or ())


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
