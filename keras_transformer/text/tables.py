"""Pairs from a TSV or CSV file, whose layout is worked out from its first rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from keras_transformer.text.columns import Column, choose_columns, is_header, is_id
from keras_transformer.text.lines import nfc
from keras_transformer.text.rows import Dialect, Row, detect_quoting

__all__: list[str] = []

SAMPLE_SIZE = 1000
_ROWS_TO_SEARCH_FOR_HEADER = 10
# The share of rows that must have some number of cells for it to be the table's width.
_COMMON = 0.2


@dataclass(frozen=True)
class Table:
    """The layout of a TSV or CSV file."""

    dialect: Dialect
    width: int
    source: int
    target: int
    header_line: int
    title_lines: frozenset[int]

    @property
    def expectation(self) -> str:
        """What the rows that are skipped fail to be, and the cure."""
        place = " below the header" if self.header_line > 1 else ""
        separator = self.dialect.separator
        return f"{self.width} cells{place}; remove or quote any {separator!r} in a sentence"

    def pairs(self, lines: Iterable[str], skip: Callable[[int], None]) -> Iterator[tuple[str, str]]:
        """Yield the pairs, and call `skip` with the line number of each row that does not fit."""
        fewest = max(self.source, self.target) + 1
        for number, cells in self.dialect.rows(lines):
            fits = fewest <= len(cells) <= self.width or (fewest <= 2 and _has_credit(cells))
            if fits and number > self.header_line:
                yield nfc(cells[self.source]), nfc(cells[self.target])
            elif number != self.header_line and number not in self.title_lines:
                skip(number)


def find_separator(
    sample: Sequence[str], candidates: str, columns: Sequence[Column] | None, *, expected: str
) -> str | None:
    """The candidate that best divides the sample into cells, the earliest in a tie.

    One that the file's name does not lead to expect must divide most rows, so that a file of
    plain sentences is not split at its commas.
    """
    scores = {}
    for separator in candidates:
        dialect = Dialect(separator, sample)
        texts = [text for _, text in dialect.row_texts(sample) if text.strip()]
        divided = [text for text in texts if len(dialect.scan(text)) > 1]
        bounded = sum(dialect.count_boundaries(text) > 0 for text in divided)
        header = _labelled_row(list(dialect.rows(sample)), columns) is not None
        if divided and (header or separator in expected or 2 * bounded >= len(texts)):
            scores[separator] = (header, bounded, len(divided))
    return max(scores, key=scores.__getitem__, default=None)


def inspect_table(
    read: Callable[[], Iterator[str]],
    sample: Sequence[str],
    file: str,
    separator: str,
    *,
    columns: Sequence[Column] | None,
    header: bool | None,
    quoting: bool | None,
) -> Table:
    """Work out the layout of a table. Each call of `read` gives its lines from the top."""
    if quoting is None:
        quoting = detect_quoting(read(), separator, sample, file)
    dialect = Dialect(separator, sample, quoting)
    rows = list(islice(dialect.rows(read()), SAMPLE_SIZE))
    index = None if header is False else _find_header(rows, columns, required=bool(header))
    if index is None:
        # Excel takes a first line such as "sep=;" as a hint.
        header_line = int(rows[:1] == [(1, ["sep=", ""])])
        titles, names = frozenset[int](), [""] * _usual_width(rows)
    else:
        titles = frozenset(number for number, cells in rows[:index] if _is_title(cells))
        (header_line, names), *rows = rows[index:]
    source, target = choose_columns(names, [cells for _, cells in rows], columns, file)
    return Table(dialect, len(names), source, target, header_line, titles)


def _find_header(rows: list[Row], columns: Sequence[Column] | None, required: bool) -> int | None:
    if (labelled := _labelled_row(rows, columns)) is not None:
        return labelled
    first = next((i for i, (_, cells) in enumerate(rows) if not _is_title(cells)), None)
    if first is None:
        return None
    return first if required or _has_names(columns) or _heads_ids(rows[first:]) else None


def _labelled_row(rows: list[Row], columns: Sequence[Column] | None) -> int | None:
    """The index of a header with known names, below any title."""
    above = 0
    for index, (_, cells) in enumerate(rows[:_ROWS_TO_SEARCH_FOR_HEADER]):
        # A label that the next row repeats is a value, as in a column of language codes.
        below = rows[index + 1][1] if index + 1 < len(rows) else []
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
