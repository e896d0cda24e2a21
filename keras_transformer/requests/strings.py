"""The few things that a request does to a batch of strings, in Python.

An export does the same with TensorFlow's ops, in `serving/graph/strings.py`. Strings are UTF-8
bytes in both, here in a NumPy array of objects.
"""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from keras import ops

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.errors import text_rows
from keras_transformer.requests.rows import rows_at
from keras_transformer.tokenizers.base import BaseTokenizer

MARK = "\0"  # No text holds one once it has been read, so it can show where to cut.


def as_strings(texts: Iterable[str], name: str = "texts") -> np.ndarray:
    return np.array(text_rows(texts, name), object)


def literal(text: str) -> str:
    """A pattern that Python and RE2 read alike, which those of `re.escape` are not."""
    return "".join(f"\\x{ord(letter):02x}" if letter.isascii() else letter for letter in text)


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> regex.Pattern:
    """As TensorFlow's RE2 reads it, for which the letters of `\\w` and `\\b` are ASCII's."""
    in_ascii = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\w": "[0-9A-Z_a-z]"}

    def rewritten(found: regex.Match) -> str:
        is_class = found[0].startswith("[")
        return (
            found[0].replace(r"\w", "0-9A-Z_a-z") if is_class else in_ascii.get(found[0], found[0])
        )

    return regex.compile(regex.sub(r"\\.|\[(?:\\.|[^\\\]])+\]", rewritten, pattern))


@functools.lru_cache(maxsize=64)
def _places(table: tuple[str, ...]) -> dict[bytes, int]:
    return {text.encode(): place for place, text in enumerate(table)}


class Cut(NamedTuple):
    """The pieces of a batch of texts, in order. Every text has one at least."""

    pieces: Tensor
    owners: Tensor  # The row that each is from.
    count: Any  # Of rows.
    shortened: Tensor  # Which rows had too many pieces, and lost the rest.
    strings: "Strings"

    @property
    def places(self) -> Tensor:
        """Each piece's place in its row."""
        return self.before(library_of(self.owners).ones_like(self.owners))

    def for_each(self, of_rows: Tensor) -> Tensor:
        """From a value for each row to one for each piece."""
        return rows_at(of_rows, self.owners)

    def totals(self, values: Tensor) -> Tensor:
        """The sum over each row's pieces. Flags are counted."""
        return sums_by(values, self.owners, self.count)

    def highest(self, values: Tensor) -> Tensor:
        """The maximum over each row's pieces."""
        if library_of(values) is ops:
            return ops.segment_max(values, self.owners, self.count)
        return np.maximum.reduceat(values, np.searchsorted(self.owners, np.arange(self.count)))

    def in_any(self, flags: Tensor) -> Tensor:
        return self.totals(flags) > 0

    def before(self, values: Tensor) -> Tensor:
        """For each piece, the sum over those before it in its row."""
        return running_total(values) - self.for_each(running_total(self.totals(values)))

    def joined(self, pieces: Tensor) -> Tensor:
        """A text for each row, from one for each piece; or from several, as `[pieces, n]`."""
        if len(pieces.shape) == 1:
            return self.joined(pieces[:, None])[:, 0]
        return self.strings.join(pieces, self.owners, self.count)


def _summable(values: Tensor) -> Tensor:
    return library_of(values).array(values, "int32") if "bool" in str(values.dtype) else values


def running_total(values: Tensor) -> Tensor:
    """For each entry, the sum of those before it, as int32."""
    xp, values = library_of(values), _summable(values)
    return xp.array(xp.cumsum(values, axis=0) - values, "int32")


def sums_by(values: Tensor, groups: Tensor, count: Any) -> Tensor:
    values = _summable(values)
    if library_of(values) is ops:
        return ops.segment_sum(values, groups, count)
    totals = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(totals, groups, values)
    return totals


class Strings:
    """Each method takes and gives one entry for each row."""

    def strip(self, texts: Tensor) -> Tensor:
        return np.array([text.strip() for text in texts], object)

    def sizes(self, texts: Tensor) -> Tensor:
        """In bytes, as int32."""
        return np.array([min(len(text), 2**31 - 1) for text in texts], "int32")

    def slice(self, texts: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
        spans = zip(texts, starts, sizes, strict=True)
        return np.array([text[start : start + size] for text, start, size in spans], object)

    def repair(self, texts: Tensor) -> Tensor:
        """With U+FFFD in place of what is not UTF-8."""
        return np.array([text.decode(errors="replace").encode() for text in texts], object)

    def replace(self, texts: Tensor, pattern: str, by: str) -> Tensor:
        """`pattern` must mean the same to the `regex` library and to TensorFlow's RE2."""
        replace = compiled(pattern).sub
        return np.array([replace(by, text.decode()).encode() for text in texts], object)

    def replace_each(self, texts: Tensor, rules: Iterable[tuple[str, str]]) -> Tensor:
        """Each pattern in turn, by its replacement."""
        return functools.reduce(lambda texts, rule: self.replace(texts, *rule), rules, texts)

    def composed(self, texts: Tensor) -> Tensor:
        """In Unicode's form NFC."""
        return np.array([unicodedata.normalize("NFC", x.decode()).encode() for x in texts], object)

    def split(self, texts: Tensor, at: str, most: int) -> tuple[Tensor, Tensor]:
        """The pieces of all rows, up to `most` of each, and the row that each piece is from."""
        rows = [text.split(at.encode(), most - 1) for text in texts]
        owners = np.repeat(np.arange(len(rows), dtype="int32"), list(map(len, rows)))
        return np.array(list(itertools.chain(*rows)), object), owners

    def cut(self, texts: Tensor, most: int | None = None) -> Cut:
        """At each `MARK`, into `most` pieces at most."""
        pieces, owners = self.split(texts, MARK, most or 2**31 - 1)
        count = library_of(texts).shape(texts)[0]
        if most is None:
            return Cut(pieces, owners, count, None, self)
        kept = self.replace(pieces, r"(?s)\x00.*", "")  # The last piece holds any surplus.
        return Cut(kept, owners, count, sums_by(kept != pieces, owners, count) > 0, self)

    def around(self, texts: Tensor, pattern: str, most: int | None = None) -> Cut:
        """The pattern's matches at the odd places, and what lies around them at the even ones."""
        return self.cut(self.replace(texts, f"({pattern})", f"{MARK}\\1{MARK}"), most)

    def take(self, table: Sequence[str], places: Tensor) -> Tensor:
        return np.array([table[place].encode() for place in places], object)

    def look_up(self, texts: Tensor, table: tuple[str, ...]) -> Tensor:
        """Each text's place in the table, or -1."""
        places = _places(table)
        return np.array([places.get(text, -1) for text in texts], "int32")

    def where(self, flags: Tensor, texts: Any, others: Any) -> Tensor:
        """NumPy would make bytes into its own type of string, which drops a NUL."""
        return np.where(flags, np.array(texts, object), np.array(others, object))

    def only(self, texts: Tensor, wanted: Tensor) -> Tensor:
        """The others become blank."""
        return self.where(wanted, texts, b"")

    def finds(self, texts: Tensor, pattern: str) -> Tensor:
        """Whether the pattern matches anywhere."""
        return np.array([bool(compiled(pattern).search(x.decode())) for x in texts], bool)

    def shifted(self, texts: Tensor) -> Tensor:
        """Each row gets the next one's text, and the last gets a `MARK`."""
        return np.array([*texts, MARK.encode()], object)[1:]

    def lower(self, texts: Tensor) -> Tensor:
        return np.array([text.decode().lower().encode() for text in texts], object)

    def upper(self, texts: Tensor) -> Tensor:
        return np.array([text.decode().upper().encode() for text in texts], object)

    def join(self, pieces: Tensor, owners: Tensor, count: int) -> Tensor:
        """Each row's pieces in each column: from `[pieces, n]` to `[count, n]`."""
        rows = np.split(pieces, np.searchsorted(owners, np.arange(count)))[1:]
        joined = [b"".join(column) for row in rows for column in row.T]
        return np.array(joined, object).reshape(count, pieces.shape[1])

    def holds(self, texts: Tensor, wanted: bytes) -> Tensor:
        """Whether any of those bytes occurs."""
        return np.array([any(byte in text for byte in wanted) for text in texts], bool)

    def encode(self, tokenizer: Any, texts: Tensor, kept: Any, **how: Any) -> tuple[Tensor, Tensor]:
        """The `kept` slice of each text's ids, as `[batch, time]`, and their lengths."""
        rows = [row[kept] for row in tokenizer.encode([text.decode() for text in texts], **how)]
        lengths = np.array([len(row) for row in rows], "int32")
        values = np.zeros((len(rows), lengths.max(initial=0)), "int32")
        values[np.arange(values.shape[1]) < lengths[:, None]] = [x for row in rows for x in row]
        return values, lengths

    def decode(self, tokenizer: BaseTokenizer, tokens: Tensor) -> Tensor:
        """From padded `[batch, n, time]` to `[batch, n]`."""
        rows = [row[row != tokenizer.pad_id] for row in itertools.chain(*tokens)]
        texts = [text.encode() for text in tokenizer.decode(rows)]
        return np.array(texts, object).reshape(tokens.shape[:2])

    # For strings that hold a file's bytes. Numbers have their lowest byte first.

    def words(self, texts: Tensor, count: int) -> Tensor:
        """`[batch, count]` of uint16, from at most twice as many bytes; zeros past their end."""
        joined = b"".join(text.ljust(2 * count, b"\0") for text in texts)
        return np.frombuffer(joined, "<u2").reshape(-1, count)

    def octets(self, texts: Tensor, count: int) -> Tensor:
        """The same for single bytes, as int64. `count` is even."""
        xp = library_of(texts)
        words = xp.array(self.words(texts, count // 2), "int64")
        return xp.reshape(xp.stack([words % 256, words // 256], axis=2), [-1, count])

    def numbers(self, text: Tensor, dtype: str) -> Tensor:
        """All that a single string holds."""
        return np.frombuffer(text, np.dtype(dtype).newbyteorder("<"))

    def each(self, function: Callable[..., Tensor], columns: Sequence[Any], width: int) -> Tensor:
        """`[batch, width]` of float32, from a function of one row's entries in the `columns`."""
        with np.errstate(all="ignore"):  # As quiet as a graph is about NaN and infinity.
            rows = list(itertools.starmap(function, zip(*columns, strict=True)))
        return np.array(rows, "float32").reshape(len(rows), width)
