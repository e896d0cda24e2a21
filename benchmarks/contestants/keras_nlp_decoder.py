"""keras-nlp's `generate` with its cache and beam sampler, under XLA.

Its one cached encoder-decoder that takes any shape is BART, here with random weights. It is told
each batch's number of steps, and its cache is no longer than that. Both favour it.
"""

from pathlib import Path
from typing import Any

import keras_hub
import numpy as np

from contestants.text import Text


class Decoder:
    def __init__(self, facts: Path, search: dict[str, Any]) -> None:
        self._text = Text(facts)
        backbone = keras_hub.models.BartBackbone(**self._text.facts["shape"])
        self._model = keras_hub.models.BartSeq2SeqLM(backbone, preprocessor=None)
        sampler = keras_hub.samplers.BeamSampler(search["beam_size"])
        self._model.compile(sampler=sampler, jit_compile=True)

    def translate(self, batches: list[list[str]], steps: list[int]) -> list[list[str]]:
        return [self._translate(*pair) for pair in zip(batches, steps, strict=True)]

    def _translate(self, texts: list[str], steps: int) -> list[str]:
        source = self._text.padded_sources(texts).astype("int32")
        target = np.full((len(texts), 1 + steps), self._text.facts["start_id"], "int32")
        inputs = {
            "encoder_token_ids": source,
            "encoder_padding_mask": source != self._text.facts["pad_id"],
            "decoder_token_ids": target,
            "decoder_padding_mask": np.broadcast_to(np.arange(1 + steps) == 0, target.shape),
        }
        found = self._model.generate(inputs, stop_token_ids=None)
        return self._text.decode(found["decoder_token_ids"][:, 1:].tolist())
