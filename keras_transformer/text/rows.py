"""Lines to rows of cells, in files whose quotes may or may not be quoting.

The `csv` module does not serve here: it drops quotes that are text, lets an unbalanced one swallow
the rows below, and fails on a stray CR.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from keras_transformer.errors import InputError

__all__: list[str] = []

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
