"""Pairs from records whose texts have names: JSON Lines, Parquet, and translators' units."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from keras_transformer.data.corpus.columns import (
    MOST_COLUMNS,
    ROLES,
    choose_columns,
    describe,
    find,
)
from keras_transformer.data.corpus.lines import LONGEST_LINE
from keras_transformer.data.corpus.reader import Choices, Column, File, Pair, Reader, Skip, sample
from keras_transformer.errors import InputError, import_extra

Keys = tuple[str | int, ...]
"""The way to a value through nested objects and arrays."""
Records = Iterator[tuple[int, Any]]
"""Each record with its line number. One that cannot be parsed is None."""
Units = Iterator[tuple[int, dict[str, str] | None]]
"""Each unit's texts by language, with its line number. One that must not be used is None."""

_DEEPEST = 100
_PARQUET_BATCH = 128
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
    keys = _choose_keys(file, islice(_json_records(file), len(first)), choices)
    return _reader(partial(_json_records, file), *keys)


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


def read_parquet(file: File, choices: Choices) -> Reader:
    first = sample(_parquet_records(file), lambda record: len(str(record)))
    if not first:
        raise InputError(f"{file} is empty; give a file with sentence pairs")
    source, target = _choose_keys(file, iter(first), choices)
    return _reader(partial(_parquet_records, file, list({source[0], target[0]})), source, target)


def _parquet_records(file: File, columns: list[str | int] | None = None) -> Records:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{file} is a Parquet file, which")
    with file.reading("Parquet file") as stream:
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > 16 * LONGEST_LINE * max(group.num_rows, 1):
                raise InputError(f"{file} has rows of over 16 MiB, the limit; keep only the text")
        batches = table.iter_batches(_PARQUET_BATCH, columns=columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in _parquet_rows(batch)), 1)


def _parquet_rows(batch: Any) -> list[dict[str, Any]]:
    import pyarrow

    for i, field in enumerate(batch.schema):
        if pyarrow.types.is_temporal(field.type):  # Python cannot hold pandas's nanoseconds.
            batch = batch.set_column(i, field.name, pyarrow.nulls(len(batch)))
    return batch.to_pylist(maps_as_pydicts="lossy")


def _choose_keys(file: File, first: Records, choices: Choices) -> tuple[Keys, Keys]:
    records = []
    keys: dict[Keys, None] = {}
    for number, record in first:
        if isinstance(record, dict | list) and len(keys) <= MOST_COLUMNS:
            try:
                records.append(dict(islice(_texts(record, ()), MOST_COLUMNS + 1)))
            except RecursionError:
                raise _too_deep(file, number) from None
            keys |= dict.fromkeys(records[-1])
    rows = [[record.get(key, "") for key in keys] for record in records]
    source, target = choose_columns([_dotted(key) for key in keys], rows, choices, file)
    return list(keys)[source], list(keys)[target]


def _reader(read: Callable[[], Records], source: Keys, target: Keys) -> Reader:
    names = _dotted(source), _dotted(target)
    cure = "mend them, or choose other keys with --columns A B"
    # The items of arrays are numbered, not named.
    a, b = (int(name) if name.isdecimal() else name for name in names)
    return Reader(partial(_pairs, read, source, target), f"text at {a!r} and {b!r}; {cure}", (a, b))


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
    elif not isinstance(value, bool):
        yield keys, str(value) if isinstance(value, str | int) else ""


def _text_at(value: Any, keys: Keys) -> str:
    for key in keys:
        if isinstance(value, str):
            raise TypeError("a string can be indexed, but is no array")
        value = value[key]
    text = "" if value is None else str(value) if type(value) is int else value
    str.encode(
        text
    )  # Fails on what is no text, and on half a surrogate pair, which JSON can spell.
    return text


def _dotted(keys: Keys) -> str:
    return ".".join(key if isinstance(key, str) else str(key + 1) for key in keys)


def read_units(file: File, read: Callable[[], Units], choices: Choices, rule: str = "") -> Reader:
    """A side whose language is not stated is called "source" or "target". `rule` is for warnings.

    Languages are looked up in each unit, so "en" takes en-GB here and en-US there, and finds a
    language that only later units have.
    """
    units = (texts for _, texts in read() if texts)
    first = sample(units, lambda texts: sum(map(len, texts.values())))
    if not (names := list(dict.fromkeys(name for texts in first for name in texts))):
        raise InputError(f"{file} has no entry with a translation{rule}")
    if choices.columns and all(isinstance(column, str) for column in choices.columns):
        a, b = _with_unstated(list(choices.columns), names)
    else:
        a, b = (names[position] for position in choose_columns(names, [], choices, file))
    expected = f"text in {a!r} and {b!r}{rule}; the first entries have {describe(names)}"
    return Reader(partial(_unit_pairs, read, a, b), expected, (a, b))


def _with_unstated(columns: list[Column], names: list[str]) -> list[Column]:
    """If the file states one of the two languages, the side that it does not state is the other."""
    unstated = [name for name in names if name in ROLES]
    if len(unstated) == 1 and any(find(column, names) for column in columns):
        return [column if find(column, names) else unstated[0] for column in columns]
    return columns


def _unit_pairs(read: Callable[[], Units], a: Column, b: Column, skip: Skip) -> Iterator[Pair]:
    find_once = lru_cache(maxsize=1024)(find)
    for number, texts in read():
        names = tuple(texts or ())
        found = dict.fromkeys([*find_once(a, names)[:1], *find_once(b, names)[:1]])
        if texts and len(found) == 2:
            source, target = (texts[names[position]] for position in found)
            yield source, target
        else:
            skip(number)
