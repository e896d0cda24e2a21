"""The few things that a request does to a batch of strings, in Python.

An export does the same with TensorFlow's ops, in `serving/graph/strings.py`. Strings are UTF-8
bytes in both, here in a NumPy array of objects.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import regex

from keras_transformer.backend.tensors import Tensor
from keras_transformer.text.tokenizers.base import BaseTokenizer, text_list


def as_strings(texts: Iterable[str]) -> np.ndarray:
    """A lone surrogate goes on as the invalid UTF-8 that it is."""
    texts = texts if isinstance(texts, str | bytes) else list(texts)
    text_list(texts)  # Refuses what is not a list of strings.
    return np.array([text.encode(errors="surrogatepass") for text in texts], object)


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
        return np.array([regex.sub(pattern, by, text.decode()).encode() for text in texts], object)

    def split(self, texts: Tensor, at: str, most: int) -> tuple[Tensor, Tensor]:
        """The pieces of all rows, up to `most` of each, and the row that each piece is from."""
        rows = [text.split(at.encode(), most - 1) for text in texts]
        owners = np.repeat(np.arange(len(rows), dtype="int32"), list(map(len, rows)))
        return np.array(list(itertools.chain(*rows)), object), owners

    def join(self, pieces: Tensor, owners: Tensor, count: int, by: str) -> Tensor:
        """Undoes `split` in each column: from `[pieces, n]` to `[count, n]`."""
        rows = np.split(pieces, np.searchsorted(owners, np.arange(count)))[1:]
        joined = [by.encode().join(column) for row in rows for column in row.T]
        return np.array(joined, object).reshape(count, pieces.shape[1])

    def holds(self, texts: Tensor, wanted: bytes) -> Tensor:
        """Whether any of those bytes occurs."""
        return np.array([any(byte in text for byte in wanted) for text in texts], bool)

    def encode(self, tokenizer: BaseTokenizer, texts: Tensor, kept: Any) -> tuple[Tensor, Tensor]:
        """The `kept` slice of each text's ids, as `[batch, time]`, and their lengths."""
        rows = [row[kept] for row in tokenizer.encode([text.decode() for text in texts])]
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

    def numbers(self, text: Tensor, dtype: str) -> Tensor:
        """All that a single string holds."""
        return np.frombuffer(text, np.dtype(dtype).newbyteorder("<"))

    def each(self, function: Callable[..., Tensor], columns: Sequence[Any], width: int) -> Tensor:
        """`[batch, width]` of float32, from a function of one row's entries in the `columns`."""
        with np.errstate(all="ignore"):  # As quiet as a graph is about NaN and infinity.
            rows = list(itertools.starmap(function, zip(*columns, strict=True)))
        return np.array(rows, "float32").reshape(len(rows), width)
