"""Writes a model in each form that a contestant loads."""

import json
import shutil
from pathlib import Path
from typing import Any

import keras_transformer as kt
from contestants import hub_format
from keras_transformer.serving.ctranslate2.layout import read_layout


class Converter:
    def __init__(self, file: Path) -> None:
        self._model = kt.load_model(file)

    def make(self, jobs: list[tuple[Path, tuple[Any, ...]]]) -> None:
        for path, (form, *settings) in jobs:
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            getattr(self, form)(partial, *settings)
            partial.rename(path)

    def export(self, folder: Path, options: dict[str, Any]) -> None:
        if "shortlist" in options:
            options["shortlist"] = kt.read_pairs(*options["shortlist"])
        kt.export(self._model, folder, signatures=[], **options)

    def ctranslate2(self, folder: Path, quantization: str) -> None:
        kt.export_ctranslate2(self._model, folder, quantization)

    def transformers(self, folder: Path) -> None:
        hub_format.write(self._model, folder)

    def facts(self, folder: Path) -> None:
        model, tokenizer = self._model, self._model.tokenizer
        if type(tokenizer) is not kt.Tokenizer or model.source_tokenizer is not tokenizer:
            raise SystemExit("The benchmarks take a model with one SentencePiece vocabulary.")
        tokenizer.save_assets(str(folder))
        decoder = read_layout(model).decoder
        facts = {
            **{name: getattr(model, name) for name in ("pad_id", "start_id", "end_id")},
            "source_start": tokenizer.source_start,
            "max_length": model.decoding.max_length,
            "max_length_ratio": model.decoding.max_length_ratio,
            "parameters": model.count_params(),
            "shape": {
                "vocabulary_size": decoder.embedding.vocab_size,
                "num_layers": len(decoder.blocks),
                "num_heads": decoder.blocks[0].num_heads,
                "hidden_dim": decoder.embedding.d_model,
                "intermediate_dim": decoder.blocks[0].ff_dim,
            },
        }
        (folder / "facts.json").write_text(json.dumps(facts))
