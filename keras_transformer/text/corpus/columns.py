"""What column names mean, and which two columns of a table hold the source and the target."""

import re
from collections.abc import Sequence

from keras_transformer.errors import InputError
from keras_transformer.text.corpus.lines import nfc
from keras_transformer.text.corpus.reader import Column, File

MOST_COLUMNS = 16_384  # As in Excel.

# Each group lists the labels that mean the same as its first.
_SYNONYMS = """
    source src input original question prompt text, target tgt trg output translation reference
    answer response completion summary, ar ara arabic, bg bul bulgarian, bn ben bengali,
    ca cat catalan, cs ces czech, da dan danish, de deu ger german deutsch, el ell greek,
    en eng english, eo epo esperanto, es spa spanish español, et est estonian, fa fas pes persian,
    fi fin finnish, fr fra fre french français, he heb hebrew, hi hin hindi, hr hrv croatian,
    hu hun hungarian, id ind indonesian, is isl icelandic, it ita italian italiano,
    ja jp jpn japanese, ko kor korean, lt lit lithuanian, lv lav latvian, nl nld dutch nederlands,
    no nb nob norwegian, pl pol polish, pt por portuguese português, ro ron romanian,
    ru rus russian, sk slk slovak, sl slv slovenian, sr srp serbian, sv swe swedish,
    sw swa swahili, ta tam tamil, th tha thai, tr tur turkish, uk ukr ukrainian, ur urd urdu,
    vi vie vietnamese, zh zho cmn chinese
"""
_MEANINGS = {label: group.split()[0] for group in _SYNONYMS.split(",") for label in group.split()}
_ROLES = ("source", "target")
# A label as in "en", "en-US", "eng_Latn", "text_en", "Source text" or "translation.en".
_LABEL = re.compile(
    r"(?:\w+\.|(?:text|sentence)[ _])?(?P<label>[^\W_]+)"
    r"(?:[-_](?:[a-z]{2}|[a-z]{4}))?(?:[ _/](?:text|sentence|word)s?)*"
)
_ID = re.compile(r"(?=.*\d)[\w.:/#+-]+", re.ASCII)


def parse_columns(columns: Sequence[Column]) -> list[Column]:
    """Check the user's choice of columns, and turn digit strings into numbers."""
    given = list(columns) if isinstance(columns, list | tuple) else []
    parsed = [int(c) if isinstance(c, str) and c.isdecimal() else c for c in given]
    if len(parsed) != 2 or not all(
        isinstance(column, str) or (isinstance(column, int) and column > 0) for column in parsed
    ):
        raise InputError(f"--columns takes two names, or two numbers from 1 up, not {columns!r}")
    return parsed


def is_header(cells: Sequence[str], columns: Sequence[Column] | None) -> bool:
    """Whether a row holds the names in `columns` or, if there are none, two known labels."""
    if names := {_fold(column) for column in columns or () if isinstance(column, str)}:
        return names <= set(map(_fold, cells))
    # Two different meanings, because "German, Deutsch" is a translation.
    return len(set(map(_meaning, cells)) - {None}) >= 2


def is_id(cell: str) -> bool:
    """Whether a cell is a number or a code such as "doc-17"."""
    return bool(_ID.fullmatch(cell.strip()))


def choose_columns(
    names: Sequence[str],
    rows: Sequence[Sequence[str]],
    columns: Sequence[Column] | None,
    file: File,
) -> tuple[int, int]:
    """Return the positions of source and target. Without a header, `names` are empty strings."""
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{file} has over {MOST_COLUMNS:,} columns; check how it was written")
    if columns:
        positions = [_position(column, names, file) for column in columns]
    else:
        positions = _default_positions(names, rows)
    if len(positions) != 2:
        raise InputError(
            f"{file}: cannot tell source and target among {_describe(names)}; "
            "choose them with --columns A B"
        )
    return positions[0], positions[1]


def _position(column: Column, names: Sequence[str], file: File) -> int:
    if isinstance(column, int):
        matches = [column - 1] if column <= len(names) else []
    else:
        matches = [i for i, name in enumerate(names) if _fold(name) == _fold(column)]
    if len(matches) != 1:
        raise InputError(
            f"{file}: {'more than one' if matches else 'no'} column {column!r} among "
            f"{_describe(names)}; give --columns other names or numbers"
        )
    return matches[0]


def _default_positions(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """The columns that may be source and target. More or fewer than two leave it to the user."""
    meanings = [_meaning(name) for name in names]
    if all(meanings.count(role) == 1 for role in _ROLES):
        roles = [meanings.index(role) for role in _ROLES]
        # In a wider table, "source" and "target" may hold language codes.
        if len(names) == 2 or all(_holds_text(rows, position) for position in roles):
            return roles
    if len(names) == 2 and _fold(names[0]) != "id":
        return [0, 1]
    texts = [position for position in range(len(names)) if _holds_text(rows, position)]
    languages = [position for position in texts if meanings[position] not in (None, *_ROLES)]
    if len(languages) >= 2:
        return languages
    return [0, 1] if texts[:2] == [0, 1] and not any(names) else texts


def _holds_text(rows: Sequence[Sequence[str]], position: int) -> bool:
    """Whether a column is mostly sentences, rather than ids, scores or language codes."""
    cells = [row[position] for row in rows if position < len(row) and row[position].strip()]
    return 2 * sum(is_id(cell) or cell in _MEANINGS for cell in cells) < len(cells)


def _meaning(name: str) -> str | None:
    match = _LABEL.fullmatch(_fold(name))
    return _MEANINGS.get(match["label"]) if match else None


def _fold(name: str) -> str:
    return nfc(name).strip().casefold()


def _describe(names: Sequence[str]) -> str:
    if any(names):
        return "the columns " + ", ".join(map(repr, names))
    return f"{len(names)} columns with no header"
