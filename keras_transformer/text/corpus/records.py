"""Pairs from nested records, whose keys are worked out from the first ones."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.text.corpus.columns import MOST_COLUMNS, choose_columns
from keras_transformer.text.corpus.reader import Choices, File, Pair, Reader, Skip, sample

Keys = tuple[str | int, ...]
"""The way to a value through nested objects and arrays."""
Records = Iterator[tuple[int, Any]]
"""Each record with its line number. One that cannot be parsed is None."""

_DEEPEST = 100
_ITEMS_TO_SAMPLE = 100  # A longer array holds ids or an embedding, not columns.
# The first line of an indented document, or of an array of all the records.
_ONE_DOCUMENT = re.compile(r"[\[{]$|\[\{|\[\[(?!\[)")
# A sentence such as 42 is often written as a number.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).decode


def looks_like_json(first: Sequence[str]) -> bool:
    """Whether most lines are JSON records, or the first opens an indented JSON document."""
    return first[0].strip() in ("[", "{") or 2 * sum(map(_is_record, first)) > len(first)


def read_json_lines(file: File, choices: Choices) -> Reader:
    first = sample(filter(str.strip, file.lines()))
    if _ONE_DOCUMENT.match(first[0].strip()) or not any(map(_is_record, first)):
        raise InputError(
            f"{file} is not JSON Lines; write one JSON object on each line, or name another "
            "format with --format"
        )
    return _read_records(file, partial(_json_records, file), len(first), choices)


def _is_record(line: str) -> bool:
    try:
        return isinstance(_decode(line), dict | list)
    except (ValueError, RecursionError) as error:
        return isinstance(error, RecursionError)


def _json_records(file: File) -> Records:
    for number, line in enumerate(file.lines(), 1):
        try:
            if line.strip():
                yield number, _decode(line)
        except ValueError:
            yield number, None
        except RecursionError:
            raise _too_deep(file, number) from None


def _too_deep(file: File, number: int) -> InputError:
    return InputError(
        f"{file}, line {number}: the record is nested more than {_DEEPEST} levels deep; "
        "keep the two sentences near its top"
    )


def _read_records(file: File, read: Callable[[], Records], count: int, choices: Choices) -> Reader:
    """The keys of source and target are chosen among those of the first `count` records."""
    records = []
    keys: dict[Keys, None] = {}
    for number, record in islice(read(), count):
        if isinstance(record, dict | list) and len(keys) <= MOST_COLUMNS:
            try:
                records.append(dict(islice(_texts(record, ()), MOST_COLUMNS + 1)))
            except RecursionError:
                raise _too_deep(file, number) from None
            keys |= dict.fromkeys(records[-1])
    paths, names = list(keys), [_dotted(key) for key in keys]
    rows = [[record.get(key, "") for key in keys] for record in records]
    source, target = choose_columns(names, rows, choices.columns, file)
    return Reader(
        partial(_pairs, read, paths[source], paths[target]),
        f"text at {names[source]!r} and {names[target]!r}; mend them, or choose other keys with "
        "--columns A B",
    )


def _pairs(read: Callable[[], Records], source: Keys, target: Keys, skip: Skip) -> Iterator[Pair]:
    for number, record in read():
        try:
            pair = _text_at(record, source), _text_at(record, target)
        except (ValueError, LookupError, TypeError):
            skip(number)
            continue
        if any(map(str.strip, pair)):
            yield pair


def _texts(value: Any, keys: Keys) -> Iterator[tuple[Keys, str]]:
    if len(keys) > _DEEPEST:
        raise RecursionError
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value[:_ITEMS_TO_SAMPLE])
        for key, child in children:
            yield from _texts(child, (*keys, key))
    elif isinstance(value, str | None):
        yield keys, value or ""


def _text_at(value: Any, keys: Keys) -> str:
    for key in keys:
        if isinstance(value, str):
            raise TypeError("a string can be indexed, but is no array")
        value = value[key]
    text = "" if value is None else value
    str.encode(
        text
    )  # Fails on what is no text, and on half a surrogate pair, which JSON can spell.
    return text


def _dotted(keys: Keys) -> str:
    return ".".join(key if isinstance(key, str) else str(key + 1) for key in keys)
