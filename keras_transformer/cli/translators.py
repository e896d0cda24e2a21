"""Opens MODEL, whichever form it has, as a function from texts to translations."""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_transformer.cli.arguments import decoding_options, flag
from keras_transformer.cli.startup import library
from keras_transformer.errors import InputError
from keras_transformer.paths import local_path
from keras_transformer.serving.exported import find_export

if TYPE_CHECKING:
    from keras_transformer.model.seq2seq import Seq2Seq
    from keras_transformer.model.translation import Translation

__all__: list[str] = []

Translate = Callable[[Sequence[str]], list[list["Translation"]]]

log = logging.getLogger("keras_transformer")


def _export_at(path: Path) -> Path | None:
    """A run folder stands for its model, even if it also holds exports."""
    return None if any(path.glob("model.keras")) else find_export(path)


def open_model(name: str, needs_text: bool = True) -> "Seq2Seq":
    path = local_path(name)
    if not path.exists():
        raise InputError(f"There is no model at {path}. Give a `.keras` file or a run folder.")
    if _export_at(path):
        raise InputError(f"{path} is an export. Give the run folder or `.keras` file behind it.")
    model = library().load_model(path)
    if needs_text and (model.tokenizer is None or model.source_tokenizer is None):
        raise InputError(f"{path} has no tokenizer for text. Call `generate` on it from Python.")
    return model


def open_translator(arguments: argparse.Namespace) -> Translate:
    """The function warns of each line that was cut, counting lines over all its calls."""
    options = decoding_options(arguments)
    export = _export_at(local_path(arguments.model))
    translate, limit = _export(export, options) if export else _model(arguments.model, options)
    lines_before = 0

    def reporting(texts: Sequence[str]) -> list[list["Translation"]]:
        nonlocal lines_before
        results = translate(texts)
        for line, (best, *_) in enumerate(results, lines_before + 1):
            if best.source_cut:
                log.warning("line %d is too long, and was cut to %d tokens", line, limit)
            elif best.truncated:
                log.warning("line %d: the output was cut at its length cap (--max-length)", line)
        lines_before += len(texts)
        return results

    return reporting


def _model(name: str, options: dict[str, Any]) -> tuple[Translate, int]:
    model = open_model(name)
    if "beam_size" not in options:
        options["beam_size"] = max(model.decoding.beam_size, options.get("n_best", 1))
    translator = model._translator
    settings = translator.options(options)
    translator.generator.check(settings)
    done = 0

    def translate(texts: Sequence[str]) -> list[list["Translation"]]:
        from keras_transformer.decoding.runner import row_seeds

        nonlocal done  # A line's seed follows its number, not how the input arrived.
        seeds, done = row_seeds(settings.seed, len(texts), first=done), done + len(texts)
        return translator.translate(texts, None, settings, seeds)

    return translate, translator.source_limit(settings)


def _export(path: Path, options: dict[str, Any]) -> tuple[Translate, int]:
    kt = library()
    exported = kt.ExportedModel(path)
    fixed = exported.card["decoding"]
    for name in (name for name, value in options.items() if value != fixed.get(name)):
        raise InputError(
            f"{flag(name)} was fixed at {fixed.get(name)} when this export was written. "
            "Export again with that flag, or use the `.keras` model."
        )

    def translate(texts: Sequence[str]) -> list[list["Translation"]]:
        return [
            [
                kt.Translation(
                    a["text"], a["score"], a["truncated"], a["status"] == kt.Status.SOURCE_CUT
                )
            ]
            for a in exported.answers(texts)
        ]

    return translate, fixed["max_source_length"]
