"""transformers' `generate` on PyTorch, with its cache."""

from pathlib import Path
from typing import Any

import torch
import transformers
from harness import THREADS

from contestants.text import Text


class Decoder:
    def __init__(self, weights: Path | str, facts: Path, search: dict[str, Any]) -> None:
        torch.set_num_threads(THREADS)
        self._text, self._search = Text(facts), search
        self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            str(weights), dtype=torch.float32
        ).eval()

    def translate(self, batches: list[list[str]]) -> list[list[str]]:
        return [self._translate(batch) for batch in batches]

    @torch.inference_mode()
    def _translate(self, texts: list[str]) -> list[str]:
        source = torch.from_numpy(self._text.padded_sources(texts))
        found = self._model.generate(
            input_ids=source,
            attention_mask=source != self._text.facts["pad_id"],
            num_beams=self._search["beam_size"],
            length_penalty=self._search["length_penalty"],
            early_stopping=True,  # Our "when_full".
            max_new_tokens=self._text.cap(source.shape[1]),
        )
        return self._text.decode(found[:, 1:].tolist())
