"""What column names mean, and which two columns hold the source and the target.

Names decide, and where they do not, the user is asked. Every rule that told sentences from times,
keys or scores by their looks has misread some table in silence.
"""

import re
from collections.abc import Sequence
from functools import cache

from keras_transformer.data.corpus.lines import nfc
from keras_transformer.data.corpus.reader import Choices, Column, File
from keras_transformer.errors import InputError

MOST_COLUMNS = 16_384  # As in Excel.
ROLES = ("source", "target")
NOT_TEXT = re.compile(r"(?i)|#|no\.?|idx|index|key|score|url|unnamed: 0|(?:.*[_. ])?id")

# Each group lists the labels that mean the same as its first. Babel knows the other languages.
_SYNONYMS = """
    source src input original question prompt text sentence, target tgt trg output translation
    reference answer response completion summary, bn bengali, de deutsch, es español, fr français,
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
    r"(?:[-_](?!lang$|name$)(?P<variant>[a-z]{2}|\d{3}|[a-z]{4}(?:[-_][a-z]{2})?))?"
    r"(?:[ _/](?:text|sentence|word)s?)*"
)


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
    if [isinstance(c, str) or (isinstance(c, int) and c > 0) for c in parsed] != [True, True]:
        raise InputError(f"--columns takes two names, or two numbers from 1 up, not {columns!r}")
    return parsed


def find(column: Column, names: Sequence[str]) -> list[int]:
    """Where a column is. Failing its very name, "en" finds "English" and "translation.en-GB"."""
    if isinstance(column, int):
        return [column - 1] if column <= len(names) else []
    exact = [i for i, name in enumerate(names) if _fold(name) == _fold(column)]
    if exact or meaning(column) in (None, *ROLES):
        return exact
    language, variant = meaning(column), _variant(column)
    alike = [i for i, name in enumerate(names) if meaning(name) == language]
    return [i for i in alike if not variant or _variant(names[i]) in ("", variant)]


def choose_columns(
    names: Sequence[str], rows: Sequence[Sequence[str]], choices: Choices, file: File
) -> tuple[int, int]:
    """The positions of source and target. Without a header, `names` are empty strings."""
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{file} has over {MOST_COLUMNS:,} columns; check how it was written")
    chosen = [] if choices.names else _like(choices.like, names)
    for column in () if chosen else choices.columns or ():
        if len(matches := find(column, names)) != 1:
            raise InputError(
                f"{file}: {'more than one' if matches else 'no'} column {column!r} among "
                f"{describe(names, rows)}; give --columns other names or numbers"
            )
        chosen += matches
    chosen = chosen or _turned_like(choices.like, names, _candidates(names, rows))
    if len(chosen) != 2:
        raise undecided(file, names, rows)
    return chosen[0], chosen[1]


def undecided(file: File, names: Sequence[str], rows: Sequence[Sequence[str]] = ()) -> InputError:
    among = describe(names, rows)
    return InputError(
        f"{file}: cannot tell source and target among {among}; choose them with --columns A B"
    )


def describe(names: Sequence[str], rows: Sequence[Sequence[str]] = ()) -> str:
    """Columns that have no names are shown by their numbers and their first cells."""
    if any(names):
        return "the columns " + ", ".join(repr(name[:60]) for name in names[:200])
    first = next((row for row in rows if len(row) == len(names)), ())
    cells = ", ".join(f"{number}: {cell[:40]!r}" for number, cell in enumerate(first[:200], 1))
    return f"{len(names)} columns with no header ({cells})"


def _candidates(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """The columns that may be source and target. More or fewer than two leave it to the user."""
    cells = [[row[i].strip() for row in rows if row[i:]] for i in range(len(names))]
    if not any(names):
        return [0, 1] if len(names) == 2 else [i for i, column in enumerate(cells) if any(column)]
    texts = list(range(len(names)))
    if rows and (len(names) > 2 or _fold(names[0]) == "id"):
        # Above sentences, "id" is Indonesian and "no" Norwegian.
        texts = [i for i in texts if not NOT_TEXT.fullmatch(names[i]) or " " in "".join(cells[i])]
    meanings = {i: meaning(names[i], rare=False) for i in texts}
    roles = [i for role in ROLES for i in texts if meanings[i] == role]
    languages = [i for i in texts if meanings[i] not in (None, *ROLES)]
    if [meanings[i] for i in roles] == list(ROLES) and not languages:
        # Beside other columns, a "source" of a few values may say where each row came from.
        sources = cells[roles[0]]
        are_few = len(sources) > 3 and len(set(sources)) <= min(len(sources) / 2, 100)
        return texts if are_few and len(texts) > 2 else roles
    if len(languages) == 1 and not roles and len(names) > 2:  # Its partner may be a note.
        return languages
    return languages if len(languages) > 1 and len(roles) < 2 else texts


def _like(earlier: Sequence[str], names: Sequence[str]) -> list[int]:
    """The two columns that have an earlier file's names, if this file has both."""
    if sum(name in ROLES for name in earlier) == 1:  # It stands for a language that was not stated.
        return []
    positions = [found[0] for name in earlier if len(found := find(name, names)) == 1]
    return positions if len(set(positions)) == 2 else []


def _turned_like(earlier: Sequence[str], names: Sequence[str], positions: list[int]) -> list[int]:
    """A language or role that an earlier file had on one side stays on that side."""
    before, now = map(meaning, earlier), [meaning(names[position]) for position in positions]
    is_turned = any(a and a == b for a, b in zip(before, reversed(now), strict=False))
    return positions[::-1] if is_turned and len(set(now)) == 2 else positions


def _variant(name: str) -> str:
    match = _LABEL.fullmatch(_fold(name))
    return (match["variant"] or "").replace("_", "-") if match else ""


def _fold(name: str) -> str:
    return nfc(name).strip().casefold()
