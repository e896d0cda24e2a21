"""Pairs from a JSON Lines file, whose keys are worked out from its first records."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.text.corpus.columns import Column, choose_columns
from keras_transformer.text.corpus.lines import nfc

Keys = tuple[str | int, ...]
"""The way to a value through nested objects and arrays."""

# A sentence such as 42 is often written as a number.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).decode


@dataclass(frozen=True)
class JsonLines:
    """Where the records of a JSON Lines file keep their two sentences."""

    source: Keys
    target: Keys

    @property
    def expectation(self) -> str:
        """What the lines that are skipped fail to be, and the cure."""
        keys = f"{_dotted(self.source)!r} and {_dotted(self.target)!r}"
        return f"JSON with text at {keys}; mend them, or choose other keys with --columns A B"

    def pairs(self, lines: Iterable[str], skip: Callable[[int], None]) -> Iterator[tuple[str, str]]:
        """Yield the pairs, and call `skip` with the number of each line that holds none."""
        for number, line in enumerate(lines, 1):
            try:
                record = _decode(line)
                source, target = _text_at(record, self.source), _text_at(record, self.target)
            except (ValueError, LookupError, TypeError):
                if line.strip():
                    skip(number)
                continue
            if source.strip() or target.strip():
                yield source, target


def looks_like_json(sample: Sequence[str]) -> bool:
    """Whether most lines are JSON records, or the first opens an indented JSON document."""
    lines = [line.strip() for line in sample if line.strip()]
    return lines[:1] in (["["], ["{"]) or 2 * len(_records(lines)) > len(lines)


def inspect_json_lines(
    sample: Sequence[str], file: str, columns: Sequence[Column] | None
) -> JsonLines:
    """Work out the keys of source and target from a file's first lines."""
    records = _records(sample)
    if not records or _is_one_document(sample):
        raise InputError(
            f"{file} is not JSON Lines; write one JSON object on each line, or name another "
            "format with --format"
        )
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [[record.get(key, "") for key in keys] for record in records]
    source, target = choose_columns([_dotted(key) for key in keys], rows, columns, file)
    return JsonLines(keys[source], keys[target])


def _is_one_document(sample: Sequence[str]) -> bool:
    first = next(filter(str.strip, sample)).strip()
    return first in ("[", "{") or first.startswith(("[{", "[["))


def _records(lines: Iterable[str]) -> list[dict[Keys, str]]:
    """The texts of each line that is a JSON object or array."""
    records = []
    for line in lines:
        try:
            record = _decode(line)
        except ValueError:
            continue
        if isinstance(record, dict | list):
            records.append(dict(_texts(record, ())))
    return records


def _texts(value: Any, keys: Keys) -> Iterator[tuple[Keys, str]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(child, (*keys, key))
    elif isinstance(value, str | None):
        yield keys, value or ""


def _text_at(value: Any, keys: Keys) -> str:
    for key in keys:
        if isinstance(value, str):
            raise TypeError("a string can be indexed, but is no array")
        value = value[key]
    text = "" if value is None else nfc(value)
    text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
    return text


def _dotted(keys: Keys) -> str:
    return ".".join(key if isinstance(key, str) else str(key + 1) for key in keys)
