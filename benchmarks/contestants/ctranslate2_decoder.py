"""CTranslate2, with both threads on one batch ("intra") or each on half of it ("inter")."""

import json
import math
from pathlib import Path
from typing import Any

import ctranslate2
from harness import THREADS

from contestants.text import Text


class Decoder:
    def __init__(
        self, folder: Path, facts: Path, search: dict[str, Any], kind: str, threads: str
    ) -> None:
        self._text, self._search = Text(facts), search
        self._tokens = json.loads((folder / "shared_vocabulary.json").read_bytes())
        self._ids = {token: at for at, token in enumerate(self._tokens)}
        self._parts = THREADS if threads == "inter" else 1
        self._engine = ctranslate2.Translator(
            str(folder),
            compute_type=kind,
            inter_threads=self._parts,
            intra_threads=THREADS // self._parts,
        )

    def translate(self, batches: list[list[str]]) -> list[list[str]]:
        return [self._translate(batch) for batch in batches]

    def _translate(self, texts: list[str]) -> list[str]:
        rows = [[self._tokens[token] for token in row] for row in self._text.sources(texts)]
        results = self._engine.translate_batch(
            rows,
            max_batch_size=math.ceil(len(rows) / self._parts),
            beam_size=self._search["beam_size"],
            length_penalty=self._search["length_penalty"],
            max_decoding_length=self._text.cap(max(map(len, rows))),
        )
        return self._text.decode([self._ids[t] for t in found.hypotheses[0]] for found in results)
