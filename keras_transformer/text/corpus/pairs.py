"""Parallel text, from files or from Python, as a stream of `(source, target)` strings."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from keras_transformer.errors import DataWarning, InputError
from keras_transformer.text.corpus.columns import parse_columns
from keras_transformer.text.corpus.delimited import read_delimited
from keras_transformer.text.corpus.lines import nfc
from keras_transformer.text.corpus.reader import Choices, Column, File, Pair, Reader, quote, sample
from keras_transformer.text.corpus.records import looks_like_json, read_json_lines
from keras_transformer.text.skipped import Skipped

_FORMS = {"tsv": read_delimited, "csv": read_delimited, "jsonl": read_json_lines}


class Corpus:
    """Sentence pairs that are read afresh on each pass and never held in memory.

    `read_pairs` makes one. Iterating over it gives `(source, target)` strings in NFC.
    """

    def __init__(self, read: Callable[[], Iterator[Pair]], name: str) -> None:
        self._read = read
        self._name = name

    def __iter__(self) -> Iterator[Pair]:
        return self._read()

    def __repr__(self) -> str:
        return f"<Corpus of {self._name}>"


def read_pairs(
    path: str | os.PathLike[str],
    target_path: str | os.PathLike[str] | None = None,
    *,
    columns: Sequence[Column] | None = None,
    header: bool | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
) -> Corpus:
    """Open two aligned files, or one TSV, CSV or JSON Lines file, plain or gzipped.

    Options that are left out are worked out from the file.

    Args:
        path: The table or, with `target_path`, the source sentences, one to a line.
        target_path: The target sentences, one to a line.
        columns: Source and target, as names or as numbers that count from 1. Nested JSON keys are
            joined by dots, as in `"translation.en"`.
        header: Whether a TSV or CSV file has a row of column names.
        file_format: `"tsv"`, `"csv"` or `"jsonl"`.
        encoding: The encoding of files with no byte-order mark. The default is UTF-8.
        quoting: Whether quotes around a cell are a spreadsheet's quoting, rather than text.

    Raises:
        InputError: A file cannot be read, is ambiguous or holds no pairs, or aligned files differ
            in length.
    """
    file = File.find(path, encoding)
    if target_path is not None:
        if any(option is not None for option in (columns, header, file_format, quoting)):
            raise InputError(
                "--columns, --header, --format and --quoting describe one file of pairs; "
                "leave them out for two aligned files"
            )
        return _aligned_corpus(file, File.find(target_path, encoding))
    columns = None if columns is None else parse_columns(columns)
    table = _TableFile(file, _reader(file, Choices(columns, header, file_format, quoting)))
    if next(table.pairs(), None) is None:
        raise InputError(f"{file} has a header but no pairs; check how it was written")
    return Corpus(table.pairs, str(file))


def as_pairs(pairs: Any) -> Iterable[Pair]:
    """Give NFC string pairs from a `Corpus`, a `tf.data.Dataset` or any iterable of pairs.

    The result is an iterator only if `pairs` is one. A list or tuple is checked at once, and
    anything else as it is read.
    """
    if isinstance(pairs, Corpus):
        return pairs
    if hasattr(pairs, "as_numpy_iterator"):
        if hasattr(pairs, "cardinality") and int(pairs.cardinality()) == -1:
            raise InputError("the dataset is endless; leave `repeat` out, as epochs repeat it")
        return Corpus(lambda: map(_as_pair, _unbatch(pairs.as_numpy_iterator())), "a dataset")
    if isinstance(pairs, str | bytes | os.PathLike):
        raise InputError(f"expected sentence pairs, got {pairs!r}; open a file with read_pairs")
    if isinstance(pairs, Mapping) or not isinstance(pairs, Iterable):
        raise InputError(f"expected a list of (source, target) pairs, got {quote(pairs)}")
    if isinstance(pairs, list | tuple):
        return [_as_pair(item) for item in pairs]
    if isinstance(pairs, Iterator):
        return map(_as_pair, pairs)
    return Corpus(lambda: map(_as_pair, pairs), f"a {type(pairs).__name__}")


class _TableFile:
    """One file of pairs, which reports the rows that it skips after its first full pass."""

    def __init__(self, file: File, reader: Reader) -> None:
        self._file = file
        self._reader = reader
        self._has_warned = False

    def pairs(self) -> Iterator[Pair]:
        skipped = Skipped()
        pair = None
        for pair in self._reader.pairs(skipped.add):
            yield nfc(pair[0]), nfc(pair[1])
        if not skipped.count:
            return
        s = "s" if skipped.count > 1 else ""
        rows = f"{skipped.count} row{s} (line{s} {skipped})"
        message = f"{self._file}: skipped {rows}, expected {self._reader.expected}"
        if pair is None:
            raise InputError(message)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, DataWarning, stacklevel=2)


def _reader(file: File, choices: Choices) -> Reader:
    form = choices.file_format
    if form is not None and form not in _FORMS:
        raise InputError(f"unknown format {form!r}; --format takes tsv, csv or jsonl")
    if not (first := sample(filter(str.strip, file.lines()))):
        raise InputError(f"{file} is empty; give a file with sentence pairs")
    if not form and (file.suffix in (".jsonl", ".ndjson", ".json") or looks_like_json(first)):
        form = "jsonl"
    return _FORMS[form or "tsv"](file, choices)


def _aligned_corpus(source: File, target: File) -> Corpus:
    source_lines, source_end = _measure(source)
    target_lines, target_end = _measure(target)
    if source_lines != target_lines and source_end != target_end:
        raise InputError(
            f"{source} has {source_lines} lines but {target} has {target_lines}; "
            "aligned files need one line each for every pair"
        )
    if not (source_end or target_end):
        raise InputError(f"{source} and {target} are empty; give files with sentences")
    return Corpus(partial(_aligned_pairs, source, target), f"{source} and {target}")


def _measure(file: File) -> tuple[int, int]:
    """The number of lines, and the number of the last one that is not blank."""
    count = end = 0
    for count, line in enumerate(file.lines(), 1):
        if line.strip():
            end = count
    return count, end


def _aligned_pairs(source: File, target: File) -> Iterator[Pair]:
    # The longer file has only blank lines left when the shorter one ends.
    return zip(map(nfc, source.lines()), map(nfc, target.lines()), strict=False)


def _unbatch(elements: Iterable[Any]) -> Iterator[Any]:
    """The items of a dataset whose elements are pairs, batches of pairs, or pairs of batches."""
    for element in elements:
        if getattr(element, "ndim", 0) == 2:
            yield from element
        elif isinstance(element, tuple) and _are_equal_batches(element):
            yield from zip(*element, strict=True)
        else:
            yield element


def _are_equal_batches(parts: tuple[Any, ...]) -> bool:
    return all(getattr(part, "ndim", 0) == 1 and len(part) == len(parts[0]) for part in parts)


def _as_pair(item: Any) -> Pair:
    match item.tolist() if hasattr(item, "tolist") else item:
        case [str() | bytes() as source, str() | bytes() as target]:
            return _as_text(source), _as_text(target)
    raise InputError(f"expected a (source, target) pair of strings, got {quote(item)}")


def _as_text(text: str | bytes) -> str:
    try:
        return nfc(text.decode() if isinstance(text, bytes) else str(text))
    except UnicodeDecodeError:
        raise InputError(f"{quote(text)} is not UTF-8; decode it to a string first") from None
