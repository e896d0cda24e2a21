"""A corpus as token ids on disk, where any pair can be read without holding the rest."""

import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO

import numpy as np

from keras_transformer.data.skipped import Skipped
from keras_transformer.errors import InputError
from keras_transformer.tokenizers.base import BaseTokenizer, frame_sources, frame_targets

_CHUNK = 10_000
ID = np.dtype("int32")


def nameless_file(owner: object) -> IO[bytes]:
    """In the system's temporary folder (`TMPDIR`). Even a killed process leaves nothing behind."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close).atexit = False  # Prefetching may still read it.
    return file


class TokenStore:
    """Pairs ranked by length, where a pair's length is that of its longer side.

    Each chunk of the corpus is written as one run per length, of `[2, length]` records padded with
    -1. Memory holds only where the runs lie.

    Attributes:
        widths: The source's and the labels' fixed width, or 0 where the tokenizer has none.
    """

    def __init__(
        self,
        pairs: Iterable[tuple[str, str]],
        tokenizer: BaseTokenizer,
        source_tokenizer: BaseTokenizer,
        max_length: int,
        name: str,
    ) -> None:
        self._tokenizer, self._source_tokenizer = tokenizer, source_tokenizer
        # A target's fixed width counts its start token, which is no label.
        self.widths = source_tokenizer.sequence_length or 0, (tokenizer.sequence_length or 1) - 1
        self._limits = [min(width or max_length, max_length) for width in self.widths]
        self._name = name
        self._empty, self._overlong, self._unknown, self._flattened = (Skipped() for _ in range(4))
        self.pairs_read = self.source_tokens = self.target_tokens = 0
        self._file = nameless_file(self)
        runs = self._write(pairs)
        self._lengths, counts, self._offsets = runs[np.argsort(runs[:, 0], kind="stable")].T
        self._starts = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _write(self, pairs: Iterable[tuple[str, str]]) -> np.ndarray:
        """Returns `[runs, 3]`: each run's length, count of records and offset."""
        remaining, runs = iter(pairs), []
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            by_length = self._usable_by_length(chunk)
            runs.append(np.array([self._write_run(*item) for item in by_length.items()], "int64"))
        self._file.flush()
        if not any(map(len, runs)):
            raise InputError(f"There are no usable {self._name}. {self.report() or ''}".strip())
        return np.concatenate([chunk_runs.reshape(-1, 3) for chunk_runs in runs])

    def _usable_by_length(self, chunk: list[tuple[str, str]]) -> dict[int, list[list[int]]]:
        sources = frame_sources(self._source_tokenizer, [pair[0] for pair in chunk])
        targets = frame_targets(self._tokenizer, [pair[1] for pair in chunk])
        source_limit, target_limit = self._limits
        by_length: dict[int, list[list[int]]] = {}
        for source, target, (_, text) in zip(sources, targets, chunk, strict=True):
            self.pairs_read += 1
            if not source or not target:
                self._empty.add(self.pairs_read)
            elif len(source) > source_limit or len(target) > target_limit:
                self._overlong.add(self.pairs_read)
            else:
                self.source_tokens += len(source)
                self.target_tokens += len(target)
                if _has_unknown(self._source_tokenizer, source) or _has_unknown(
                    self._tokenizer, target
                ):
                    self._unknown.add(self.pairs_read)
                if "\n" in text.strip() and "\n" not in self._tokenizer.decode([target])[0]:
                    self._flattened.add(self.pairs_read)
                length = max(len(source), len(target), *self.widths)
                by_length.setdefault(length, []).extend((source, target))
        return by_length

    def _write_run(self, length: int, sides: list[list[int]]) -> tuple[int, int, int]:
        records = np.full((len(sides), length), -1, ID)
        filled = np.arange(length) < np.fromiter(map(len, sides), int)[:, None]
        records[filled] = np.fromiter(itertools.chain.from_iterable(sides), ID)
        offset = self._file.tell()
        self._file.write(records.tobytes())
        return length, len(sides) // 2, offset

    def report(self) -> str | None:
        """What was left out or not understood, if anything."""
        limits = " or ".join(map(str, dict.fromkeys(self._limits)))
        reasons = {
            "with an empty side": self._empty,
            f"longer than {limits} tokens": self._overlong,
        }
        skipped = [f"{x.count} {why} (pair {x})" for why, x in reasons.items() if x.count]
        parts = [f"skipped {' and '.join(skipped)}"] if skipped else []
        if unknown := self._unknown.count:
            parts.append(f"kept {unknown} with words outside the vocabulary (pair {self._unknown})")
        if flattened := self._flattened.count:
            parts.append(
                f"made {flattened} targets of several lines into one (pair {self._flattened})"
            )
        return f"Of {self.pairs_read} {self._name}, {', and '.join(parts)}." if parts else None

    def counts_by_length(self) -> dict[int, int]:
        """In ascending order of length, which is the order of the ranks."""
        counts = np.bincount(self._lengths, np.diff(self._starts))
        return {int(length): int(counts[length]) for length in np.flatnonzero(counts)}

    def read(self, ranks: np.ndarray, width: int) -> np.ndarray:
        """`[len(ranks), 2, width]`: source and target ids, padded with -1."""
        runs = np.searchsorted(self._starts, ranks, side="right") - 1
        lengths = self._lengths[runs]
        sizes = 2 * lengths * ID.itemsize
        offsets = self._offsets[runs] + (ranks - self._starts[runs]) * sizes
        # Read, not mapped: mapped pages would count as the process's memory.
        descriptors = itertools.repeat(self._file.fileno())
        data = b"".join(map(os.pread, descriptors, sizes.tolist(), offsets.tolist()))
        records = np.full((len(ranks), 2, width), -1, ID)
        stored = np.broadcast_to(np.arange(width) < lengths[:, None, None], records.shape)
        records[stored] = np.frombuffer(data, ID)
        return records


def _has_unknown(tokenizer: BaseTokenizer, ids: list[int]) -> bool:
    return (unknown_id := tokenizer.unknown_id) is not None and unknown_id in ids
