"""TSV and CSV: which character divides the cells, and whether quotes are text."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, tee

from keras_transformer.data.corpus.lines import LONGEST_LINE
from keras_transformer.data.corpus.reader import Choices, File, Reader, sample
from keras_transformer.data.corpus.tables import Row, labelled_row, read_table
from keras_transformer.errors import InputError

_SEPARATORS = {"tsv": "\t", "csv": ";,"}
_MOST_LINES_IN_A_ROW = 100


def read_delimited(file: File, choices: Choices) -> Reader:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    separator = _find_separator(file, choices)
    quoting = _detect_quoting(file, separator) if choices.quoting is None else choices.quoting
    cure = f"remove or quote any {separator[0]!r} in a sentence"
    return read_table(file, partial(_rows, file, separator, quoting), choices, cure)


def _rows(file: File, separator: str, quoting: bool | None) -> Iterator[Row]:
    """The rows that are not empty. A `separator` may have a space after it, as people type it.

    Where `csv` meets a stray quote, that line's quotes are text and no later line is lost. With
    `quoting=None` they are also text if they would merge lines that each look like a whole row.
    """
    delimiter, space = separator[0], separator.endswith(" ")
    (lines,) = tee(enumerate(file.lines(), 1), 1)
    for number, text in lines:
        cells = text.replace(separator, delimiter).split(delimiter)
        if quoting is not False and '"' in text:
            ahead = chain([(number, text)], islice(tee(lines)[1], _MOST_LINES_IN_A_ROW - 1))
            texts = (f"{line}\n" for _, line in ahead)
            reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=space, strict=True)
            try:
                row = next(reader)
                whole = [text, *(line for _, line in islice(tee(lines)[1], reader.line_num - 1))]
                are_rows = all(_boundaries(x, delimiter) >= len(row) - 1 for x in whole if x)
                if quoting or len(whole) == 1 or not are_rows:
                    cells, text = row, "\n".join([text, *(next(lines)[1] for _ in whole[1:])])
            except csv.Error as error:
                if "field limit" in str(error) and (quoting or delimiter != "\t"):
                    raise InputError(
                        f"{file}, line {number}: a quote is not closed within {LONGEST_LINE:,} "
                        "characters, the limit for a cell; close it, or pass --no-quoting"
                    ) from None
        if "".join(cells).strip():
            yield Row(number, cells, text)


def _boundaries(line: str, delimiter: str) -> int:
    """Counts separators, except commas and semicolons that a space follows, as in prose."""
    return line.count(delimiter) - (delimiter != "\t") * line.count(f"{delimiter} ")


def _find_separator(file: File, choices: Choices) -> str:
    """The one that gives a header, or else divides the most rows; in a tie, the expected one."""
    expected, scores = _SEPARATORS.get(choices.file_format or file.suffix[1:], ""), {}
    first = sample(filter(str.strip, file.lines()))
    for mark in expected if choices.file_format else dict.fromkeys(expected + "\t;,"):
        if not (marked := [line for line in first if mark in line]):
            continue
        spaced = {f"{mark} " in line for line in marked if f"{mark} " in line or '"' not in line}
        separator = mark + " " * (mark != "\t" and spaced == {True})
        rows = sample(_rows(file, separator, choices.quoting))
        divided = [row for row in rows if len(row.cells) > 1]
        bounded = sum(_boundaries(row.text, mark) > 0 for row in divided)
        has_header = labelled_row(rows, choices) is not None
        # A file of plain sentences must not be split at its commas.
        if divided and (has_header or mark in expected or 2 * bounded >= len(rows)):
            scores[separator] = has_header, bounded, len(divided)
    if not scores:
        raise InputError(
            f"{file} does not have two columns; give a second file with the target sentences, "
            "or name the format with --file-format"
        )
    return max(scores, key=scores.__getitem__)


def _detect_quoting(file: File, separator: str) -> bool | None:
    """It may read the whole file: in one that is sorted by length, the first quote comes late."""
    signs: Counter[str] = Counter()
    first_quote = 0
    for number, cells, text in _rows(file, separator, None):
        if '"' in text:
            first_quote = first_quote or number
            signs.update(_signs(cells, text) if len(cells) > 1 else ())
        elif len(cells) > 1:
            signs["bare comma" if "," in text else "bare"] = 1
        if signs.total() > 2000:
            break
    if signs["quoted of necessity"] > signs["stray"]:
        return True
    if separator != "\t":
        return None
    if signs["stray"] or not (signs["quoted"] or signs["quoted comma"]):
        return False
    if signs["bare"] and not (signs["quoted"] or signs["bare comma"]):
        raise InputError(
            f"{file}, line {first_quote}: the quotes may be text, or Excel's quoting of commas; "
            "pass --quoting to remove them or --no-quoting to keep them"
        )
    return not (signs["bare"] or signs["bare comma"])  # All text is quoted.


def _signs(cells: Iterable[str], text: str) -> Iterator[str]:
    """What each cell of a row tells about the program that wrote it."""
    for cell in filter(None, cells):
        comma = " comma" * ("," in cell)
        if '"{}"'.format(cell.replace('"', '""')) in text:
            yield "quoted of necessity" if set(cell) & set('"\t\r\n') else f"quoted{comma}"
        elif not cell.isdecimal():  # Programs that quote all text leave numbers bare.
            yield "stray" if '"' in cell else f"bare{comma}"
