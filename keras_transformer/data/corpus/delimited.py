"""TSV and CSV: which character divides the cells, and whether quotes are text.

The `csv` module does not serve here: it drops quotes that are text, lets an unbalanced one swallow
the rows below, and fails on a stray CR.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from keras_transformer.data.corpus.lines import LONGEST_LINE
from keras_transformer.data.corpus.reader import Choices, File, Reader, sample
from keras_transformer.data.corpus.tables import Row, labelled_row, read_table
from keras_transformer.errors import InputError

_SEPARATORS = {"tsv": "\t", "csv": ";,"}
_MOST_LINES_IN_A_ROW = 100
_CELLS_TO_SAMPLE = 2000
_QUOTED = r' *"((?:[^"]++|"")*+)" *'


def read_delimited(file: File, choices: Choices) -> Reader:
    """Work out the separator, then the quoting, then the table."""
    first = sample(filter(str.strip, file.lines()))
    separator = _find_separator(file, first, choices)
    quoting = choices.quoting
    if quoting is None:
        quoting = _detect_quoting(_Dialect(file, separator, first, quoting=True))
    rows = _Dialect(file, separator, first, quoting).rows
    return read_table(file, rows, choices, f"remove or quote any {separator!r} in a sentence")


class _Dialect:
    """How the lines of a file that begins with the lines `first` divide into cells.

    With `quoting=None`, quoting is undone unless that would merge lines that are rows of their own.
    One that is `on_trial` may be the wrong one for the file, and so refuses nothing.
    """

    on_trial = False

    def __init__(
        self, file: File, separator: str, first: Sequence[str], quoting: bool | None
    ) -> None:
        self.file = file
        self.separator = separator
        self._quoting = quoting
        self._cell = re.compile(rf"{separator}(?:{_QUOTED}(?={separator}|\Z)|([^{separator}]*))")
        self._well_formed = re.compile(rf'(?:{separator}(?>{_QUOTED}|[^"\n{separator}]*))+')
        counts = Counter(filter(None, map(self.count_boundaries, first)))
        self._usual_boundaries = max(counts, key=lambda n: (counts[n], n), default=1)

    def rows(self, lines: Iterable[str] | None = None) -> Iterator[Row]:
        """Yield the rows that are not wholly empty: those of `lines`, or of the whole file."""
        for number, text in self.row_texts(lines or self.file.lines()):
            if self._quoting is False or '"' not in text:
                cells = text.split(self.separator)
            else:
                cells = [bare or quoted.replace('""', '"') for quoted, bare in self.scan(text)]
            if any(map(str.strip, cells)):
                yield number, cells

    def row_texts(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Number the lines, and join those that a quoted cell runs across."""
        numbered = enumerate(lines, 1)
        ahead: deque[tuple[int, str]] = deque()
        while entry := ahead.popleft() if ahead else next(numbered, None):
            number, line = entry
            if self._quoting is not False and line.count('"') % 2 and self._is_open(line):
                rest = self._rest_of_row(number, line, _looking_ahead(ahead, numbered))
                line = "\n".join([line, *(ahead.popleft()[1] for _ in rest)])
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

    def _is_open(self, line: str) -> bool:
        """Whether a line ends inside a quoted cell."""
        return bool(self._well_formed.fullmatch(f'{self.separator}{line}"'))

    def _rest_of_row(self, number: int, first: str, following: Iterable[str]) -> list[str]:
        """The further lines of a row with an open quote: none, if that quote is a stray one."""
        rest, length = [], len(first)
        for line in islice(following, _MOST_LINES_IN_A_ROW - 1):
            rest.append(line)
            if (length := length + len(line)) > LONGEST_LINE:
                if self.separator == "\t" or self.on_trial:  # Most TSV files have no quoting.
                    break
                raise InputError(
                    f"{self.file}, line {number}: a quote is not closed within {LONGEST_LINE:,} "
                    "characters, the limit for a row; close it, or pass --no-quoting"
                )
            if line.count('"') % 2:
                return rest if self._is_one_row("\n".join([first, *rest])) else []
        return []

    def _is_one_row(self, text: str) -> bool:
        if not self._well_formed.fullmatch(self.separator + text):
            return False
        return self._quoting or not self.may_be_several_rows(text)


def _looking_ahead(
    ahead: deque[tuple[int, str]], numbered: Iterator[tuple[int, str]]
) -> Iterator[str]:
    """The lines to come. Those that it takes from `numbered` are kept in `ahead`."""
    yield from [line for _, line in ahead]
    for entry in numbered:
        ahead.append(entry)
        yield entry[1]


def _find_separator(file: File, first: Sequence[str], choices: Choices) -> str:
    """The character that best divides the first lines into cells; in a tie, the expected one.

    One that the file's name does not lead to expect must divide most rows, so that a file of
    plain sentences is not split at its commas.
    """
    expected = _SEPARATORS.get(choices.file_format or file.suffix[1:], "")
    scores = {}
    for separator in expected if choices.file_format else dict.fromkeys(expected + "\t;,"):
        if not any(separator in line for line in first):
            continue
        dialect = _Dialect(file, separator, first, quoting=None)
        dialect.on_trial = True
        texts = [text for _, text in dialect.row_texts(first) if text.strip()]
        divided = [text for text in texts if len(dialect.scan(text)) > 1]
        bounded = sum(dialect.count_boundaries(text) > 0 for text in divided)
        header = labelled_row(dialect.rows(first), choices) is not None
        if divided and (header or separator in expected or 2 * bounded >= len(texts)):
            scores[separator] = (header, bounded, len(divided))
    if not scores:
        raise InputError(
            f"{file} does not have two columns; give a second file with the target sentences, "
            "or name the format with --format"
        )
    return max(scores, key=scores.__getitem__)


def _detect_quoting(dialect: _Dialect) -> bool | None:
    """Whether a file's quotes are a spreadsheet's quoting, as the `quoting` of a `_Dialect`."""
    signs, first_quote = _count_signs(dialect)
    if signs["quoted of necessity"] > signs["bare quote"]:
        return True
    if dialect.separator != "\t":
        return None
    if signs["bare quote"] or not (signs["quoted"] or signs["quoted comma"]):
        return False
    if not (signs["bare"] or signs["bare comma"]):
        return True  # All text is quoted.
    if not (signs["quoted"] or signs["bare comma"]):
        raise InputError(
            f"{dialect.file}, line {first_quote}: the quotes may be text, or Excel's quoting of "
            "commas; pass --quoting to remove them or --no-quoting to keep them"
        )
    return False


def _count_signs(dialect: _Dialect) -> tuple[Counter[str], int]:
    """Count the cells of each `_sign`, and find the first line with a quote.

    This may read the whole file: in one that is sorted by length, the first quote comes late.
    """
    signs: Counter[str] = Counter()
    first_quote = 0
    for number, text in dialect.row_texts(dialect.file.lines()):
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
