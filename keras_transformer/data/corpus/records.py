"""Pairs from records whose texts have names: JSON Lines, Parquet, and translators' units."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from keras_transformer.data.corpus import columns
from keras_transformer.data.corpus.lines import LONGEST_LINE
from keras_transformer.data.corpus.reader import Choices, File, Pair, Reader, Skip, sample
from keras_transformer.errors import InputError, import_extra

Records = Iterator[tuple[int, dict[str, str] | None]]
"""Each record's line number, and its texts by name: None if it is broken, or is a draft."""

_DEEPEST = 100
_ITEMS = 100  # A longer array holds ids or an embedding, not columns.
# The first line of an indented document, or of an array of all the records.
_ONE_DOCUMENT = re.compile(r"[\[{]$|\[\{|\[\[(?!\[)")
# A sentence such as 42 is often written as a number.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).decode


def read_records(
    file: File, read: Callable[[], Records], choices: Choices, rule: str = "", units: bool = False
) -> Reader:
    """`rule` is what else a record needs, for warnings.

    Of translators' `units`, a language that the user names may first come late in the file, and a
    side whose language is not stated is called "source" or "target".
    """
    first = sample(texts for _, texts in read() if texts)
    layouts = Counter(tuple(texts) for texts in first)
    usual_first = sorted(layouts, key=lambda layout: (len(layout) < 2, -layouts[layout]))
    if not (names := list(dict.fromkeys(name for layout in usual_first for name in layout))):
        raise InputError(f"{file} has no entry with a translation{rule}")
    if units and len(choices.names) == 2:
        a, b = _with_unstated(choices.names, names)
    else:
        rows = [[texts.get(name, "") for name in names[: columns.MOST_COLUMNS]] for texts in first]
        a, b = (names[i] for i in columns.choose_columns(names, rows, choices, file))
        orders = Counter(tuple(name for name in texts if name in (a, b)) for texts in first)
        is_by_order = not (choices.names or choices.like or columns.meaning(a) == "source")
        if is_by_order and 0 < orders[a, b] <= 2 * orders[b, a] <= 4 * orders[a, b]:
            raise columns.undecided(file, names)  # Neither order is clearly the usual one.
    expected = f"text in {a!r} and {b!r}{rule}; the first entries have {columns.describe(names)}"
    chosen = (int(a), int(b)) if (a + b).isdecimal() else (a, b)  # Arrays' items have no names.
    return Reader(partial(_pairs, read, (a, b), units), expected, chosen)


def _with_unstated(wanted: list[str], names: list[str]) -> list[str]:
    """If the file states one of the two languages, the side that it does not state is the other."""
    unstated = [name for name in names if name in columns.ROLES]
    if len(unstated) == 1 and any(columns.find(name, names) for name in wanted):
        return [name if columns.find(name, names) else unstated[0] for name in wanted]
    return wanted


def _pairs(read: Any, wanted: Sequence[str], units: bool, skip: Skip) -> Iterator[Pair]:
    for line, texts in read():
        keys = _languages(tuple(wanted), tuple(texts or ())) if units else wanted
        match [texts[key] for key in keys if key in (texts or ())]:
            case [source, target]:
                yield from [(source, target)] if (source + target).strip() else []
            case _:
                skip(line)


@lru_cache(maxsize=1024)
def _languages(wanted: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """They are looked up in each unit, so "en" takes en-GB here and en-US there."""
    return list({names[at]: None for name in wanted for at in columns.find(name, names)[:1]})


def _flat(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each text of nested objects and arrays, under a name such as "translation.en"."""
    if len(keys) > _DEEPEST:
        raise RecursionError
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value[:_ITEMS], 1)
        for key, child in islice(children, columns.MOST_COLUMNS + 1):
            yield from _flat(child, (*keys, str(key)))
    elif keys and not isinstance(value, bool):
        yield ".".join(keys), str(value) if isinstance(value, str | int) else ""


def looks_like_json(first: Sequence[str]) -> bool:
    """Whether most lines are JSON records, or the first opens an indented JSON document."""
    count = sum(bool(re.match(r'\s*(\{\s*".*\}|\[\s*["\d[{].*\])\s*$', line)) for line in first)
    return first[0].strip() in ("[", "{") or 2 * count > len(first)


def read_json_lines(file: File, choices: Choices) -> Reader:
    first, records = next(filter(str.strip, file.lines())), islice(_json_records(file), 1000)
    if _ONE_DOCUMENT.match(first.strip()) or not any(texts for _, texts in records):
        raise InputError(f"{file} is not JSON Lines; write an object a line, or give --file-format")
    return read_records(file, partial(_json_records, file), choices)


def _json_records(file: File) -> Records:
    for number, line in enumerate(file.lines(), 1):
        try:
            if line.strip():
                texts = dict(_flat(_decode(line)))
                "".join(texts.values()).encode()  # JSON can spell half a surrogate pair.
                yield number, texts
        except ValueError:
            yield number, None
        except RecursionError:
            message = f"the record is nested more than {_DEEPEST} levels deep, the limit"
            raise InputError(f"{file}, line {number}: {message}") from None


def read_parquet(file: File, choices: Choices) -> Reader:
    reader = read_records(file, partial(_parquet_records, file, ()), choices)
    wanted = [str(column) for column in reader.columns or ()]  # Others may hold images or sound.
    read = partial(_parquet_records, file, wanted)
    return reader._replace(pairs=partial(_pairs, read, wanted, False))


def _parquet_records(file: File, wanted: Sequence[str]) -> Records:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{file} is a Parquet file, which")
    from pyarrow.types import is_temporal

    with file.open("Parquet", seeks=True) as stream:
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > 16 * LONGEST_LINE * max(group.num_rows, 1):
                raise InputError(f"{file} has rows of over 16 MiB, the limit; keep only the text")
        fields = [f for f in table.schema_arrow if not wanted or f.name in "\n".join(wanted)]
        # Python cannot hold pandas's nanoseconds, so times are left empty.
        empty = {field.name: None for field in fields}
        names = [field.name for field in fields if not is_temporal(field.type)]
        batches = table.iter_batches(128, columns=names, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        yield from enumerate((dict(_flat(empty | row)) for row in rows), 1)
