"""Parallel text, from files or from Python, as a stream of `(source, target)` strings."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeAlias

from keras_transformer.data.corpus.columns import parse_columns
from keras_transformer.data.corpus.forms import open_aligned, open_pairs
from keras_transformer.data.corpus.lines import LONGEST_LINE, nfc
from keras_transformer.data.corpus.reader import Choices, Column, File, Pair, quote
from keras_transformer.data.skipped import Skipped
from keras_transformer.errors import DataWarning, InputError

_Path: TypeAlias = str | os.PathLike[str]

_HEAVIEST = 1000  # times the lightest weight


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
    path: _Path | Sequence[_Path],
    target_path: _Path | Sequence[_Path | None] | None = None,
    *,
    columns: Sequence[Column] | None = None,
    header: bool | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    weights: Sequence[float] | None = None,
) -> Corpus:
    """Open a file of pairs, two aligned files, or a list of either, plain or compressed.

    A file of pairs is TSV, CSV, JSON Lines, Parquet, xlsx, TMX, XLIFF, PO, WMT's XML or a zip from
    OPUS. Options that are left out are worked out from each file, and later files follow the
    column names of the first that has any.

    Args:
        path: The file of pairs or, with `target_path`, the source sentences, one to a line. A list
            is read in its order.
        target_path: The target sentences, one to a line. For a list, a list of the same length,
            with None beside each file of pairs.
        columns: Source and target, as names, languages, or numbers that count from 1. Nested keys
            are joined by dots, as in `"translation.en"`.
        header: Whether a TSV, CSV or xlsx file has a row of column names.
        file_format: `"tsv"`, `"csv"`, `"jsonl"`, `"parquet"`, `"xlsx"`, `"tmx"`, `"xliff"`, `"po"`
            or `"wmt"`.
        encoding: The encoding of text files with no byte-order mark. The default is UTF-8.
        quoting: Whether quotes around a cell are a spreadsheet's quoting, rather than text.
        weights: One for each corpus in the list. With `[1, 3]`, a pass gives each pair of the
            first once and each of the second three times. Only the ratios matter.

    Raises:
        InputError: A file cannot be read, is ambiguous or holds no pairs, or aligned files differ
            in length.
    """
    columns = None if columns is None else parse_columns(columns)
    choices = Choices(columns, header, file_format, quoting)
    return open_corpus(path, target_path, choices, encoding, weights)


def open_corpus(
    paths: Any, target_paths: Any, choices: Choices, encoding: str | None, weights: Any = None
) -> Corpus:
    """`read_pairs`, for callers that know an earlier file's names."""
    if not isinstance(paths, list | tuple):
        paths, target_paths = [paths], [target_paths]
    targets = [None] * len(paths) if target_paths is None else target_paths
    if not paths or not isinstance(targets, list | tuple) or len(targets) != len(paths):
        raise InputError("expected one or more paths, and no target paths or one for each")
    if None not in targets and choices != Choices(like=choices.like):
        raise InputError(
            "--columns, --header, --file-format and --quoting describe one file of pairs; "
            "leave them out for two aligned files"
        )
    files = [
        (File.find(path, encoding), None if target is None else File.find(target, encoding))
        for path, target in zip(paths, targets, strict=True)
    ]
    return _Files(files, choices, _repeats(weights, len(files)))


def column_names(pairs: Any) -> tuple[str, str] | None:
    """The names of source and target in the first of a corpus's files that has names."""
    parts = pairs.parts if isinstance(pairs, _Files) else []
    return next((part.names for part in parts if part.names), None)


def following(pairs: Any, names: Sequence[str] | None) -> Any:
    """A corpus opened again to follow an earlier one's names, unless its columns were chosen."""
    if not (names and isinstance(pairs, _Files)) or pairs.choices.columns or pairs.choices.like:
        return pairs
    return _Files(pairs.files, replace(pairs.choices, like=names), pairs.repeats)


def descriptions(pairs: Any) -> list[str]:
    """For each of a corpus's files, a line with its columns and its first pair."""
    return [str(part) for part in pairs.parts] if isinstance(pairs, _Files) else []


def sizes(pairs: Any) -> list[tuple[str, int]]:
    """For each of a corpus's files, its name and the number of pairs that it gives in a pass."""
    if not isinstance(pairs, _Files):
        return []
    each = zip(pairs.files, pairs.parts, pairs.repeats, strict=True)
    return [(str(file), int(sum(1 for _ in part) * times)) for (file, _), part, times in each]


def by_file(pairs: Any) -> list[Iterable[Pair]]:
    """A corpus for each of its files, with its weight. Any other pairs are one corpus."""
    if not isinstance(pairs, _Files):
        return [pairs if isinstance(pairs, Corpus) else list(as_pairs(pairs))]
    each = zip(pairs.parts, pairs.repeats, strict=True)
    return [Corpus(partial(_repeated, part, times), part.name) for part, times in each]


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


class _Part:
    """One file of pairs, or two aligned files. Its first full pass reports what was skipped."""

    def __init__(self, file: File, target: File | None, choices: Choices) -> None:
        self.name = f"{file} and {target}" if target else str(file)
        self._reader = open_aligned(file, target) if target else open_pairs(file, choices)
        self._has_warned = False
        self._first = next(iter(self), None)
        if self._first is None:
            raise InputError(f"{file} has a header but no pairs; check how it was written")
        a, b = self._reader.columns or (None, None)
        self.names = (a, b) if isinstance(a, str) and isinstance(b, str) else None

    def __str__(self) -> str:
        columns = self._reader.columns
        read = f"columns {columns[0]!r} -> {columns[1]!r}" if columns else "line for line"
        source, target = (text[:200] + "..." * (len(text) > 200) for text in self._first or ())
        return f"Reading {self.name}, {read}. First pair: {source!r} -> {target!r}"

    def __iter__(self) -> Iterator[Pair]:
        skipped, count = Skipped(), 0
        for count, (source, target) in enumerate(self._reader.pairs(skipped.add), 1):
            if len(source) > LONGEST_LINE or len(target) > LONGEST_LINE:
                raise InputError(
                    f"{self.name}, pair {count} is longer than the limit of {LONGEST_LINE:,} "
                    "characters on a side; divide it into sentences"
                )
            yield nfc(source), nfc(target)
        if not skipped.count:
            return
        s = "s" if skipped.count > 1 else ""
        rows = f"{skipped.count} row{s} (line{s} {skipped})"
        message = f"{self.name}: skipped {rows}, expected {self._reader.expected}"
        if not count:
            raise InputError(message)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, DataWarning, stacklevel=2)


class _Files(Corpus):
    """The corpus of `read_pairs`: its parts in turn, each pair as often as its part's weight."""

    def __init__(
        self, files: list[tuple[File, File | None]], choices: Choices, repeats: list[float]
    ) -> None:
        self.files, self.choices, self.repeats = files, choices, repeats
        self.parts: list[_Part] = []
        for file, target in files:
            like = choices.like or column_names(self) or ()
            self.parts.append(_Part(file, target, replace(choices, like=like)))
        super().__init__(self._pairs, ", ".join(part.name for part in self.parts))

    def _pairs(self) -> Iterator[Pair]:
        return chain.from_iterable(by_file(self))


def _repeated(part: _Part, times: float) -> Iterator[Pair]:
    if times == 1:
        yield from part
        return
    for index, pair in enumerate(part):  # At 1.5, every second pair comes twice.
        yield from repeat(pair, int((index + 1) * times) - int(index * times))


def _repeats(weights: Any, count: int) -> list[float]:
    """The lightest corpus is read once, so that no weight leaves a pair out."""
    if weights is None:
        return [1] * count
    given = list(weights) if isinstance(weights, Iterable) else []
    are_numbers = all(isinstance(w, numbers.Real) and 0 < float(w) < math.inf for w in given)
    if len(given) != count or not are_numbers or max(given) > _HEAVIEST * min(given):
        raise InputError(
            f"--weights takes a number above 0 for each corpus ({count} here), the largest at most "
            f"{_HEAVIEST:,} times the smallest, not {quote(weights)}"
        )
    return [round(weight / min(given), 9) for weight in given]  # 0.3 / 0.1 is just below 3.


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
