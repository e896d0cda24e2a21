"""The model's tokenization and length cap, for peers that must not load TensorFlow."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import sentencepiece


class Text:
    """Reads the folder that `Converter.facts` wrote."""

    def __init__(self, folder: Path) -> None:
        self.facts = json.loads((folder / "facts.json").read_bytes())
        self.processor = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.model"))

    def sources(self, texts: Sequence[str]) -> list[list[int]]:
        opening, end = self.facts["source_start"], self.facts["end_id"]
        return [[*opening, *row, end] for row in self.processor.encode(list(texts), num_threads=1)]

    def padded_sources(self, texts: Sequence[str]) -> np.ndarray:
        rows = self.sources(texts)
        width, pad = max(map(len, rows)), self.facts["pad_id"]
        return np.array([row + [pad] * (width - len(row)) for row in rows])

    def cap(self, source_length: int) -> int:
        """Ours is per sentence. A peer has one for a batch, and takes its longest sentence's."""
        usual = int(source_length * self.facts["max_length_ratio"]) + 10
        return self.facts["max_length"] or usual

    def target_lengths(self, texts: Sequence[str]) -> list[int]:
        return [len(row) + 1 for row in self.processor.encode(list(texts), num_threads=1)]

    def decode(self, rows: Iterable[list[int]]) -> list[str]:
        end, pad, size = self.facts["end_id"], self.facts["pad_id"], len(self.processor)
        ended = (row[: row.index(end)] if end in row else row for row in rows)
        return [self.processor.decode([t for t in row if t != pad and t < size]) for row in ended]
