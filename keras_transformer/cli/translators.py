"""Opens MODEL, whichever form it has, as a function from texts to translations."""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from keras_transformer.cli.arguments import decoding_options, flag
from keras_transformer.cli.startup import library
from keras_transformer.errors import InputError
from keras_transformer.paths import local_path, model_export
from keras_transformer.serving.files import DEFAULT
from keras_transformer.status import Status

if TYPE_CHECKING:
    from keras_transformer.model.seq2seq import Seq2Seq
    from keras_transformer.model.translator import Translation


class _Line(NamedTuple):
    """A `Translation`, which cannot be imported without Keras."""

    text: str
    score: float
    truncated: bool
    source_cut: bool


Found: TypeAlias = "Translation | _Line"
Translate = Callable[[Sequence[str]], Sequence[Sequence[Found]]]

log = logging.getLogger("keras_transformer")


def open_model(name: str, needs_text: bool = True) -> "Seq2Seq":
    path = local_path(name)
    if not path.exists():
        raise InputError(
            f"There is no model at {path}. Give a `.keras` file, a run folder or an export."
        )
    model = library().load_model(path)
    if needs_text and (model.tokenizer is None or model.source_tokenizer is None):
        raise InputError(f"{path} has no tokenizer for text. Call `generate` on it from Python.")
    return model


def open_translator(arguments: argparse.Namespace) -> Translate:
    """The function warns of each line that was cut, counting lines over all its calls."""
    options = decoding_options(arguments)
    export = model_export(local_path(arguments.model))
    translate, limit = _export(export, options) if export else _model(arguments.model, options)
    lines_before = 0

    def reporting(texts: Sequence[str]) -> Sequence[Sequence[Found]]:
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
    translator = model.translator
    settings = translator.options(options)
    translator.generator.check(settings)
    done = 0

    def translate(texts: Sequence[str]) -> Sequence[Sequence[Found]]:
        from keras_transformer.decoding.runner import row_seeds

        nonlocal done  # A line's seed follows its number, not how the input arrived.
        seeds, done = row_seeds(settings.seed, len(texts), first=done), done + len(texts)
        return translator.translate(texts, None, settings, seeds)

    return translate, translator.source_limit(settings)


def _export(path: Path, options: dict[str, Any]) -> tuple[Translate, int]:
    from keras_transformer.serving.runtime.exported import (  # They need no Keras.
        ExportedModel,
        read_card,
    )

    signature, inputs = _signature_for(read_card(path), options)
    exported = ExportedModel(path, [signature], quick_start=True)
    if "prefix" in exported.signatures[signature]:
        inputs["prefix"] = ""

    def translate(texts: Sequence[str]) -> Sequence[Sequence[Found]]:
        answers = exported.answers(texts, signature, **inputs)
        return [_hypotheses(answer)[: options.get("n_best", 1)] for answer in answers]

    return translate, exported.card["decoding"]["max_source_length"]


def _signature_for(card: dict[str, Any], options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The signature that can honour the flags, and its other inputs."""
    fixed = card["decoding"]
    changed = {name: value for name, value in options.items() if value != fixed.get(name)}
    searches = all(fixed.get(name) is None for name in ("temperature", "top_k", "top_p"))
    offered = card.get("signatures", ()) if searches else ()
    if not changed:
        return DEFAULT, {}
    if "n_best" in offered and set(changed) == {"n_best"}:
        _check_range("n_best", changed["n_best"], 0, card["n_best"])
        return "n_best", {}
    per_row = {"max_length": 0, "length_penalty": fixed["length_penalty"]}
    if "with_options" in offered and changed.keys() <= per_row.keys():
        _check_range("max_length", changed.get("max_length", 1), 0, card["limits"]["output_tokens"])
        _check_range("length_penalty", changed.get("length_penalty", 0), -10, 10)
        return "with_options", per_row | changed
    name = min(changed, key=lambda name: (name in per_row, name == "n_best"))
    raise InputError(
        f"{flag(name)} was fixed at {fixed.get(name)} when this export was written. "
        "Export again with that flag, or use the `.keras` model."
    )


def _check_range(name: str, value: float, above: float, at_most: float) -> None:
    if not above < value <= at_most:
        raise InputError(
            f"This export takes a {flag(name)} above {above} and at most {at_most}. "
            f"Received: {value}"
        )


def _hypotheses(answer: dict[str, Any]) -> list[Found]:
    columns = [answer[name] for name in ("text", "score", "truncated")]
    rows = zip(*columns, strict=True) if isinstance(answer["text"], list) else [columns]
    cut = answer["status"] == Status.SOURCE_CUT
    best, *others = (_Line(text, score, capped, cut) for text, score, capped in rows)
    # A list that the search could not fill ends in blanks, which score 0 or -1e9.
    return [best, *(line for line in others if line.text or -1e9 < line.score < 0)]
