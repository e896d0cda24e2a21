"""Pairs from a TSV or CSV file, whose layout is worked out from its first rows.

The `csv` module does not serve here: it drops quotes that are text, lets an unbalanced one swallow
the rows below, and fails on a stray CR.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from keras_transformer.errors import InputError
from keras_transformer.text.corpus.columns import Column, choose_columns, is_header, is_id
from keras_transformer.text.corpus.lines import nfc

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_MOST_LINES_IN_A_ROW = 100
_CELLS_TO_SAMPLE = 2000
_QUOTED = r' *"((?:[^"]++|"")*+)" *'


class Dialect:
    """How the lines of a file that begins with `sample` divide into cells.

    With `quoting=None`, quoting is undone unless that would merge lines that are rows of their own.
    """

    def __init__(self, separator: str, sample: Sequence[str], quoting: bool | None = None) -> None:
        self.separator = separator
        self._quoting = quoting
        self._cell = re.compile(rf"{separator}(?:{_QUOTED}(?={separator}|\Z)|([^{separator}]*))")
        self._well_formed = re.compile(rf'(?:{separator}(?>{_QUOTED}|[^"\n{separator}]*))+')
        counts = Counter(filter(None, map(self.count_boundaries, sample)))
        self._usual_boundaries = max(counts, key=lambda n: (counts[n], n), default=1)

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Yield the rows that are not wholly empty."""
        for number, text in self.row_texts(lines):
            if self._quoting is False or '"' not in text:
                cells = text.split(self.separator)
            else:
                cells = [bare or quoted.replace('""', '"') for quoted, bare in self.scan(text)]
            if any(map(str.strip, cells)):
                yield number, cells

    def row_texts(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Number the lines, and join those that a quoted cell runs across."""
        numbered = enumerate(lines, 1)
        ahead: list[tuple[int, str]] = []
        while entry := ahead.pop(0) if ahead else next(numbered, None):
            number, line = entry
            if self._quoting is not False and line.count('"') % 2:
                ahead += islice(numbered, _MOST_LINES_IN_A_ROW - 1 - len(ahead))
                rest = self._rest_of_row(line, (later for _, later in ahead))
                del ahead[: len(rest)]
                line = "\n".join([line, *rest])
            yield number, line

    def scan(self, text: str) -> list[tuple[str, str]]:
        """Each cell of a row as `(text between its quotes, "")` or as `("", bare text)`."""
        return self._cell.findall(self.separator + text)

    def count_boundaries(self, line: str) -> int:
        """Count separators, except commas and semicolons that a space follows, as in prose."""
        in_prose = 0 if self.separator == "\t" else line.count(self.separator + " ")
        return line.count(self.separator) - in_prose

    def may_be_several_rows(self, text: str) -> bool:
        """Whether a text has several lines, each of which would do as a row."""
        counts = map(self.count_boundaries, filter(str.strip, text.split("\n")))
        return "\n" in text and min(counts) >= self._usual_boundaries

    def _rest_of_row(self, first: str, following: Iterable[str]) -> list[str]:
        """The further lines of a row with an open quote: none, if that quote is a stray one."""
        rest = []
        for line in following:
            rest.append(line)
            if line.count('"') % 2:
                return rest if self._is_one_row("\n".join([first, *rest])) else []
        return []

    def _is_one_row(self, text: str) -> bool:
        if not self._well_formed.fullmatch(self.separator + text):
            return False
        return self._quoting or not self.may_be_several_rows(text)


def detect_quoting(
    lines: Iterable[str], separator: str, sample: Sequence[str], file: str
) -> bool | None:
    """Whether a file's quotes are a spreadsheet's quoting, as the `quoting` of a `Dialect`."""
    signs, first_quote = _count_signs(lines, Dialect(separator, sample, quoting=True))
    if signs["quoted of necessity"] > signs["bare quote"]:
        return True
    if separator != "\t":
        return None
    if signs["bare quote"] or not (signs["quoted"] or signs["quoted comma"]):
        return False
    if not (signs["bare"] or signs["bare comma"]):
        return True  # All text is quoted.
    if not (signs["quoted"] or signs["bare comma"]):
        raise InputError(
            f"{file}, line {first_quote}: the quotes may be text, or Excel's quoting of commas; "
            "pass --quoting to remove them or --no-quoting to keep them"
        )
    return False


def _count_signs(lines: Iterable[str], dialect: Dialect) -> tuple[Counter[str], int]:
    """Count the cells of each `_sign`, and find the first line with a quote.

    This may read the whole file: in one that is sorted by length, the first quote comes late.
    """
    signs: Counter[str] = Counter()
    first_quote = 0
    for number, text in dialect.row_texts(lines):
        if '"' not in text:
            if dialect.separator in text.strip():
                signs["bare comma" if "," in text else "bare"] = 1
            continue
        first_quote = first_quote or number
        cells = dialect.scan(text)
        # One cell alone is a title, or else two cells with a stray quote at either end.
        if len(cells) > 1 and not dialect.may_be_several_rows(text):
            signs.update(_sign(*cell) for cell in cells if any(cell))
        if signs.total() > _CELLS_TO_SAMPLE:
            break
    return signs, first_quote


def _sign(quoted: str, bare: str) -> str:
    """What a cell tells about the program that wrote it."""
    if bare.isdecimal():
        return "number"  # Programs that quote all text leave numbers bare.
    if bare:
        return "bare quote" if '"' in bare else "bare comma" if "," in bare else "bare"
    if any(character in quoted for character in '"\t\r\n'):
        return "quoted of necessity"
    return "quoted comma" if "," in quoted else "quoted"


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
