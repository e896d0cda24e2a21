"""Text in, text out: tokenizes, batches by length, searches, and restores the order."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.backend.tensors import NAME
from keras_transformer.decoding.generator import Generator
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.runner import Runner, Scores, row_seeds
from keras_transformer.decoding.search.task import Hypotheses, is_possible
from keras_transformer.errors import DataWarning, InputError
from keras_transformer.model.assets import TextAssets
from keras_transformer.text.tokenizers.base import (
    BaseTokenizer,
    frame_prefixes,
    frame_sources,
    frame_targets,
    stripped,
)

# TensorFlow cuts a batch up in its graph, and with more pieces its cores wait less for each other.
_BATCH_SENTENCES, _BATCH_TOKENS = (512, 32_768) if NAME == "tensorflow" else (32, 2048)


class Translation(NamedTuple):
    """One hypothesis from `translate_n_best`.

    Attributes:
        text: The output.
        score: As in `Hypotheses`; 0 for a blank source.
        truncated: Whether the length cap came before the end token.
        source_cut: Whether the source was longer than the limit, and only its start was read.
    """

    text: str
    score: float
    truncated: bool
    source_cut: bool = False


class Translator:
    """One model's text interface. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, assets: TextAssets, replay: Replay) -> None:
        self.assets, self.generator = assets, Generator(replay)
        self.runner = Runner(replay.model, self.generator)

    def generate(self, source: Any, prefix: Any, changes: dict[str, Any]) -> Hypotheses:
        return self.runner.generate(source, prefix, self.options(changes))

    def best_texts(self, texts: Any, prefixes: Any, changes: dict[str, Any]) -> list[str]:
        settings = self.options(changes)
        best = [found[0] for found in self.translate(texts, prefixes, settings)]
        if cut := [at for at, found in enumerate(best) if found.source_cut]:
            _warn(f"cut to {self.source_limit(settings)} tokens (`max_source_length`)", cut)
        capped = [at for at, found in enumerate(best) if found.truncated]
        if capped and settings.max_length is None:
            _warn("not finished at the length cap (raise `max_length`)", capped)
        return [found.text for found in best]

    def score(self, source: Any, target: Any) -> Scores:
        if _is_text(source):
            rows, _ = self.source_ids(source, limit=2**31)
            source = [row or [(self.source_tokenizer or self.tokenizer).end_id] for row in rows]
        labels = self.label_ids(target) if _is_text(target) else target
        return self.runner.score({} if source is None else source, labels)

    @property
    def tokenizer(self) -> BaseTokenizer:
        if self.assets.tokenizer is None:
            raise InputError(
                "This model has no tokenizer. Pass `tokenizer=` to `Seq2Seq`, or use `generate`."
            )
        return self.assets.tokenizer

    @property
    def source_tokenizer(self) -> BaseTokenizer | None:
        """None if the model reads no text."""
        if self.generator.source.takes_ids and len(self.generator.source.inputs) == 1:
            return self.assets.source_tokenizer or self.assets.tokenizer
        return self.assets.tokenizer if self.generator.decoder_only else None

    def options(self, changes: dict[str, Any]) -> DecodingOptions:
        """The model's defaults with `changes`, and no id allowed that the tokenizer lacks."""
        options = self.assets.decoding.replace(**changes)
        known = getattr(self.assets.tokenizer, "vocab_size", self.generator.graph.vocab_size)
        unknown = range(known, self.generator.graph.vocab_size)
        return options.replace(banned_tokens=sorted({*options.banned_tokens, *unknown}))

    def source_limit(self, options: DecodingOptions) -> int:
        """The most tokens that a source or a prompt may have."""
        generator = self.generator
        table = generator.source.max_length
        if generator.decoder_only and generator.max_target_length:
            table = generator.max_target_length - 1
        return min(options.max_source_length, table or options.max_source_length)

    def source_ids(self, texts: Sequence[str], limit: int) -> tuple[list[list[int]], list[bool]]:
        """Each text's ids, and whether they had to be cut."""
        tokenizer = self.source_tokenizer or self.tokenizer
        if self.generator.decoder_only:
            rows = frame_prefixes(tokenizer, texts)
            return [row[:limit] for row in rows], [len(row) > limit for row in rows]
        rows = frame_sources(tokenizer, texts)
        kept = [row[: limit - 1] + row[-1:] if len(row) > limit else row for row in rows]
        return kept, [len(row) > limit for row in rows]

    def label_ids(self, texts: Sequence[str]) -> list[list[int]]:
        blank = [*self.tokenizer.target_start, self.tokenizer.end_id]
        return [row or blank for row in frame_targets(self.tokenizer, texts)]

    def translate(
        self,
        sources: Any,
        prefixes: Sequence[str] | None,
        options: DecodingOptions,
        seeds: np.ndarray | None = None,
    ) -> list[list[Translation]]:
        tokenizer = self.tokenizer
        if self.source_tokenizer is None:
            forced = None if prefixes is None else frame_prefixes(tokenizer, prefixes)
            found = self.runner.generate(sources, forced, options, seeds)
            return [self._texts(found, row, False) for row in range(len(found.scores))]
        rows, cut = self.source_ids(sources, self.source_limit(options))
        forced = self._forced(prefixes, len(rows))
        seeds = row_seeds(options.seed, len(rows)) if seeds is None else seeds
        results = [[Translation("", 0.0, False)] for _ in rows]
        for batch in self._batches(rows):
            prefix = forced and [forced[at] for at in batch]
            found = self.runner.generate([rows[at] for at in batch], prefix, options, seeds[batch])
            for row, at in enumerate(batch):
                results[at] = self._texts(found, row, cut[at])
        return results

    def _forced(self, prefixes: Sequence[str] | None, count: int) -> list[list[int]] | None:
        if prefixes is None and (self.generator.decoder_only or not self.tokenizer.target_start):
            return None
        texts = [""] * count if prefixes is None else stripped(prefixes)
        if len(texts) != count:
            raise InputError(f"There are {count} sources but {len(texts)} prefixes.")
        return frame_prefixes(self.tokenizer, texts)

    def _batches(self, rows: list[list[int]]) -> Iterator[list[int]]:
        """Indices of sentences of like length; of equal length, if padding would change them."""
        wanted = [at for at, row in enumerate(rows) if row or self.generator.decoder_only]
        batch: list[int] = []
        for at in sorted(wanted, key=lambda at: len(rows[at])):
            length = len(rows[at])
            full = len(batch) == _BATCH_SENTENCES or (len(batch) + 1) * length > _BATCH_TOKENS
            pads = bool(batch) and len(rows[batch[0]]) < length
            if batch and (full or (pads and not self.generator.verdict.ignores_padding)):
                yield batch
                batch = []
            batch.append(at)
        if batch:
            yield batch

    def _texts(self, found: Hypotheses, row: int, cut: bool) -> list[Translation]:
        texts = self.tokenizer.decode(found.tokens[row])
        ranked = zip(texts, found.scores[row].tolist(), found.truncated[row].tolist(), strict=True)
        translations = [Translation(*hypothesis, cut) for hypothesis in ranked]
        return translations[:1] + [t for t in translations[1:] if is_possible(t.score)]


def _is_text(rows: Any) -> bool:
    return isinstance(rows, str | list | tuple) and any(isinstance(row, str) for row in rows)


def _warn(what: str, indices: list[int]) -> None:
    shown = ", ".join(map(str, indices[:5])) + (", ..." if len(indices) > 5 else "")
    warnings.warn(f"{len(indices)} text(s) {what}: index {shown}.", DataWarning, stacklevel=4)
