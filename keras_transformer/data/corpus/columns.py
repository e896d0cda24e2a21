"""What column names mean, and which two columns of a table hold the source and the target."""

import re
from collections.abc import Sequence
from functools import cache

from keras_transformer.data.corpus.lines import nfc
from keras_transformer.data.corpus.reader import Choices, Column, File
from keras_transformer.errors import InputError

MOST_COLUMNS = 16_384  # As in Excel.
ROLES = ("source", "target")

# Each group lists the labels that mean the same as its first. Babel knows the other languages.
_SYNONYMS = """
    source src input original question prompt text, target tgt trg output translation reference
    answer response completion summary, bn bengali, de deutsch, es español, fr français,
    it italiano, ja jp, nl nederlands, no nb nob, pt português
"""
# Other languages' codes are more often words or abbreviations: "to", "my", "mt", "new".
_COMMON = """
    ar bg bn ca cs da de el en eo es et fa fi fr he hi hr hu id is it ja ko lt lv nl no pl pt ro
    ru sk sl sr sv sw ta th tr uk ur vi zh source target
"""
# A label as in "en", "en-US", "eng_Latn", "text_en", "Source text" or "translation.en".
_LABEL = re.compile(
    r"(?:\w+\.|(?:text|sentence)[ _])?(?P<label>[^\W_]+)"
    r"(?:[-_](?P<variant>[a-z]{2}|\d{3}|[a-z]{4}(?:[-_][a-z]{2})?))?"
    r"(?:[ _/](?:text|sentence|word)s?)*"
)
_TERM = re.compile(r"(?i)(?<![^\W_])terms?\b")
_ID = re.compile(r"(?=.*\d)[\w.:/#+-]+|(?:\w+://|www\.)\S+", re.ASCII)


@cache
def _meanings(rare: bool) -> dict[str, str]:
    from babel.core import Locale, get_global

    names = {code: name.casefold() for code, name in Locale("en").languages.items()}
    known = {name: code for code, name in names.items()} | {code: code for code in names}
    known |= {old: new for old, new in get_global("language_aliases").items() if len(old) == 3}
    known |= {label: group.split()[0] for group in _SYNONYMS.split(",") for label in group.split()}
    common = _COMMON.split()
    return {word: code for word, code in known.items() if rare or len(word) > 3 or code in common}


def meaning(name: str, rare: bool = True) -> str | None:
    """The role or the language code that a name stands for. Without `rare`, "mt" is not Maltese."""
    match = _LABEL.fullmatch(_fold(name))
    return _meanings(rare).get(match["label"]) if match else None


def parse_columns(columns: Sequence[Column]) -> list[Column]:
    """Check the user's choice of columns, and turn digit strings into numbers."""
    given = list(columns) if isinstance(columns, list | tuple) else []
    parsed = [int(c) if isinstance(c, str) and c.isdecimal() else c for c in given]
    if len(parsed) != 2 or not all(
        isinstance(column, str) or (isinstance(column, int) and column > 0) for column in parsed
    ):
        raise InputError(f"--columns takes two names, or two numbers from 1 up, not {columns!r}")
    return parsed


def is_header(cells: Sequence[str], columns: Sequence[Column] | None, rare: bool = False) -> bool:
    """Whether a row holds the names in `columns` or, if there are none, two known labels."""
    if names := [column for column in columns or () if isinstance(column, str)]:
        return all(find(name, cells) for name in names)
    cells = [_TERM.sub("text", cell) for cell in cells]  # A glossary's "Term" or "Spanish term".
    # Two different meanings, because "German, Deutsch" is a translation.
    return len({meaning(cell, rare) for cell in cells} - {None}) >= 2


def is_id(cell: str) -> bool:
    """Whether a cell is a number, an address, or a code such as "doc-17"."""
    return bool(_ID.fullmatch(cell.strip()))


def find(column: Column, names: Sequence[str]) -> list[int]:
    """Where a column is. Failing its very name, "en" finds "English" and "translation.en-GB"."""
    if isinstance(column, int):
        return [column - 1] if column <= len(names) else []
    exact = [i for i, name in enumerate(names) if _fold(name) == _fold(column)]
    if exact or meaning(column) in (None, *ROLES):
        return exact
    language, variant = meaning(column), _variant(column)
    alike = [i for i, name in enumerate(names) if meaning(name) == language]
    return [i for i in alike if not variant or _variant(names[i]) in (None, variant)]


def choose_columns(
    names: Sequence[str], rows: Sequence[Sequence[str]], choices: Choices, file: File
) -> tuple[int, int]:
    """Return the positions of source and target.

    Without a header, `names` are empty strings. Without `rows`, every column counts as text.
    """
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{file} has over {MOST_COLUMNS:,} columns; check how it was written")
    positions = [] if choices.has_names else _like(choices.like, names)
    positions = positions or [_position(column, names, file) for column in choices.columns or ()]
    positions = positions or _turned_like(choices.like, names, _default_positions(names, rows))
    if len(positions) != 2:
        raise InputError(
            f"{file}: cannot tell source and target among {describe(names)}; "
            "choose them with --columns A B"
        )
    return positions[0], positions[1]


def describe(names: Sequence[str]) -> str:
    if not any(names):
        return f"{len(names)} columns with no header"
    listed = ", ".join(repr(name[:60]) for name in names[:200])
    return f"the columns {listed}{', ...' if len(names) > 200 else ''}"


def _position(column: Column, names: Sequence[str], file: File) -> int:
    if len(matches := find(column, names)) != 1:
        raise InputError(
            f"{file}: {'more than one' if matches else 'no'} column {column!r} among "
            f"{describe(names)}; give --columns other names or numbers"
        )
    return matches[0]


def _like(earlier: Sequence[str], names: Sequence[str]) -> list[int]:
    """The two columns that have an earlier file's names, if this file has both."""
    if sum(name in ROLES for name in earlier) == 1:  # It stands for a language that was not stated.
        return []
    found = [find(name, names) for name in earlier]
    positions = [matches[0] for matches in found if len(matches) == 1]
    return positions if len(set(positions)) == 2 else []


def _turned_like(earlier: Sequence[str], names: Sequence[str], positions: list[int]) -> list[int]:
    """A language or role that an earlier file had on one side stays on that side."""
    before, now = map(meaning, earlier), [meaning(names[position]) for position in positions]
    is_turned = any(a and a == b for a, b in zip(before, reversed(now), strict=False))
    return positions[::-1] if is_turned and len(set(now)) == 2 else positions


def _default_positions(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """The columns that may be source and target. More or fewer than two leave it to the user."""
    meanings = [meaning(name, rare=False) for name in names]
    roles = [meanings.index(role) for role in ROLES if meanings.count(role) == 1]
    if not rows or (len(names) == 2 and _fold(names[0]) != "id"):
        return roles if len(roles) == len(names) == 2 else list(range(len(names)))
    cells = [[row[i] for row in rows if row[i:] and row[i].strip()] for i in range(len(names))]
    texts = [i for i, column in enumerate(cells) if _holds_text(column)]
    languages = [i for i in texts if meanings[i] not in (None, *ROLES)]
    if len(roles) == 2 and set(roles) <= set(texts):
        chosen = roles
    elif len(languages) >= 2:
        return languages
    else:
        chosen = [0, 1] if texts[:2] == [0, 1] and not any(names) else texts
    rivals = [(cells[i], i in languages) for i in texts if i not in chosen]
    in_doubt = any(_may_be_labels([cells[i] for i in chosen], *rival) for rival in rivals)
    return [] if in_doubt else chosen


def _holds_text(cells: Sequence[str]) -> bool:
    """Whether a column is mostly sentences, rather than ids, scores or language codes."""
    return 2 * sum(is_id(cell) or cell in _meanings(False) for cell in cells) < len(cells)


def _may_be_labels(chosen: list[list[str]], rival: list[str], is_a_language: bool) -> bool:
    """Whether one of two columns may only label the rows, while a rival has the text.

    Labels have no full stops and come again and again. So do a dictionary's words, but those stand
    beside other short words that differ.
    """
    short, long = sorted(chosen, key=lambda cells: (_has_stops(cells), _mean_length(cells)))
    repeat = [len(set(cells)) <= min(len(set(rival)) / 2, 100) for cells in (short, long)]
    are_unlike = _has_stops(long) or 3 * _mean_length(short) < _mean_length(long)
    return not _has_stops(short) and (all(repeat) or (are_unlike and (repeat[0] or is_a_language)))


def _has_stops(cells: list[str]) -> bool:
    return any(cell.rstrip()[-1] in ".!?。！？" for cell in cells)


def _mean_length(cells: list[str]) -> float:
    return sum(map(len, cells)) / len(cells)


def _variant(name: str) -> str | None:
    match = _LABEL.fullmatch(_fold(name))
    return match["variant"].replace("_", "-") if match and match["variant"] else None


def _fold(name: str) -> str:
    return nfc(name).strip().casefold()
