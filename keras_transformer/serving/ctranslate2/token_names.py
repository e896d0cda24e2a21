"""The engine reads and writes tokens as strings: their names, and the files that make them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.ctranslate2.layout import Layout
from keras_transformer.text.tokenizers.base import BaseTokenizer
from keras_transformer.text.tokenizers.keras_nlp import KerasNLPTokenizer

SETTINGS = "translation.json"

_UNKNOWN = ("<unk>", "[UNK]")


@dataclasses.dataclass(frozen=True)
class Vocabularies:
    """Each side's tokens, in the order of their ids."""

    source: list[str]
    target: list[str]

    @classmethod
    def of(cls, model: Seq2Seq, layout: Layout) -> "Vocabularies":
        return cls(
            _tokens(model.source_tokenizer, layout.encoder.embedding.vocab_size),
            _tokens(model.tokenizer, layout.decoder.embedding.vocab_size),
        )

    def register(self, spec: Any, model: Seq2Seq) -> None:
        spec.register_source_vocabulary(self.source)
        spec.register_target_vocabulary(self.target)
        spec.config.bos_token = spec.config.decoder_start_token = self.target[model.start_id]
        spec.config.eos_token = self.target[model.end_id]
        # The engine would give an unknown token that is not listed an id beyond the table.
        listed = (token for token in _UNKNOWN if token in self.source)
        spec.config.unk_token = next(listed, self.source[0])


def _tokens(tokenizer: BaseTokenizer | None, size: int) -> list[str]:
    if tokenizer is None:
        return [str(token) for token in range(size)]
    ids = range(tokenizer.vocab_size)
    if isinstance(tokenizer, KerasNLPTokenizer):  # As its own files spell them.
        pieces = [tokenizer.tokenizer.id_to_token(token) for token in ids]
    else:
        pieces = tokenizer.pieces(ids)
    return pieces + [f"<unused {token}>" for token in range(len(pieces), size)]


def write_text_files(folder: Path, model: Seq2Seq, vocabularies: Vocabularies) -> None:
    """What a program needs to translate without this package."""
    for side, tokenizer in {"source": model.source_tokenizer, "target": model.tokenizer}.items():
        if tokenizer is not None:
            (files := folder / f"{side}_tokenizer").mkdir()
            owner = tokenizer.tokenizer if isinstance(tokenizer, KerasNLPTokenizer) else tokenizer
            owner.save_assets(str(files))
    settings = {**_framing(model, vocabularies), "options": _options(model, vocabularies.target)}
    text = json.dumps(settings, indent=2, ensure_ascii=False, default=lambda x: x.item())
    (folder / SETTINGS).write_text(text + "\n", "utf-8")


def _framing(model: Seq2Seq, vocabularies: Vocabularies) -> dict[str, list[str]]:
    reader, writer = model.source_tokenizer, model.tokenizer
    if reader is None or writer is None:
        return {"source_start": [], "source_end": [], "target_start": []}
    return {
        "source_start": [vocabularies.source[token] for token in reader.source_start],
        "source_end": [vocabularies.source[token] for token in reader.source_end],
        "target_start": [vocabularies.target[token] for token in writer.target_start],
    }


def _options(model: Seq2Seq, tokens: list[str]) -> dict[str, Any]:
    """The model's search settings that `translate_batch` has too, under its names."""
    decoding = model.decoding
    unused = range(getattr(model.tokenizer, "vocab_size", len(tokens)), len(tokens))
    banned = sorted({model.pad_id, *decoding.banned_tokens, *unused})
    cap = {"max_decoding_length": decoding.max_length} if decoding.max_length else {}
    return {
        "beam_size": decoding.beam_size,
        "length_penalty": decoding.length_penalty,
        "min_decoding_length": decoding.min_length,
        **cap,
        "max_input_length": model.translator.source_limit(decoding),
        "no_repeat_ngram_size": decoding.no_repeat_ngram_size or 0,
        "repetition_penalty": decoding.repetition_penalty,
        "suppress_sequences": [[tokens[token]] for token in banned],
    }
