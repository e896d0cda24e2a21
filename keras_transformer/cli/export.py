"""Write the next numbered SavedModel for TF Serving, or a model for CTranslate2 or LiteRT."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from keras_transformer.cli.arguments import (
    add_corpus,
    add_model,
    add_options,
    add_speech,
    corpus,
    decoding_options,
    flag,
    given,
)
from keras_transformer.cli.classifiers import FLAGS, add_classifier, open_any_model
from keras_transformer.cli.startup import library
from keras_transformer.cli.translators import open_model
from keras_transformer.data.corpus.pairs import descriptions
from keras_transformer.errors import InputError, as_given
from keras_transformer.paths import local_path
from keras_transformer.serving.files import SIGNATURES

_SAMPLING: dict[str, tuple[type, str, str]] = {
    "sample_temperature": (float, "T", "the `sample` signature's temperature"),
    "sample_top_k": (int, "K", "it draws among the K likeliest tokens (default: 10)"),
    "sample_top_p": (float, "P", "it draws among the likeliest tokens that add up to P"),
}
_PASSED_ON = ("signatures", "xla", "work_budget")  # To `export`, as they are.
_SIGNATURES = (*SIGNATURES, "pairs")
_ABOUT_MEBIBYTES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, several=True)
    parser.add_argument("--out", required=True, metavar="DIR", help="such as saved_models/en_de")
    parser.add_argument(
        "--format", choices=("savedmodel", "ctranslate2", "litert"), default="savedmodel"
    )
    parser.add_argument(
        "--quantization",
        metavar="TYPE",
        help="such as int8, with which a SavedModel runs only on x86 (default: none)",
    )
    saved = parser.add_argument_group("a SavedModel")
    saved.add_argument(
        "--signatures",
        nargs="+",
        choices=_SIGNATURES,
        metavar="NAME",
        help=f"among {', '.join(_SIGNATURES)}; the first is always written (default: all)",
    )
    saved.add_argument("--n-best", type=int, metavar="N", help="of `n_best` (default: the beam)")
    add_options(saved, _SAMPLING)
    saved.add_argument("--about", metavar="F", help="a JSON object for the card, up to 16 MiB")
    saved.add_argument(
        "--xla",
        action=argparse.BooleanOptionalAction,
        help="compile the search for one sentence",
    )
    saved.add_argument(
        "--work-budget",
        type=float,
        metavar="X",
        help="a row may ask for X times the work of ordinary text of its size (default: 30)",
    )
    saved.add_argument(
        "--shortlist",
        action="store_true",
        default=None,
        help="score only likely tokens, as learned from --pairs, or from --source and --target",
    )
    add_corpus(parser, short=False)
    add_classifier(parser)
    add_speech(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.files and not arguments.shortlist:
        raise InputError(
            "Text is only needed for --shortlist. Give that too, or leave the text out."
        )
    if arguments.shortlist and not arguments.files:
        raise InputError(
            "--shortlist is learned from the model's training text. Give that as --pairs, or as "
            "--source with --target."
        )
    write = _saved_model if arguments.format == "savedmodel" else _for_another_engine
    print(f"Exported to {as_given(write(arguments))}")


def _saved_model(arguments: argparse.Namespace) -> Path | str:
    about = None if arguments.about is None else _read_about(arguments.about)
    sampling = {k.removeprefix("sample_"): v for k, v in given(arguments, _SAMPLING).items()}
    if (pairs := arguments.shortlist and corpus(arguments)) is not None:
        print(*descriptions(pairs), sep="\n", file=sys.stderr)
    model, options = open_any_model(arguments)
    options |= {} if pairs is None else {"shortlist": pairs}
    options |= decoding_options(arguments) | given(arguments, [*_PASSED_ON, "quantization"])
    return library().export(model, arguments.out, sampling=sampling, about=about, **options)


def _for_another_engine(arguments: argparse.Namespace) -> Path | str:
    options = decoding_options(arguments)
    for name in given(arguments, [*_SAMPLING, *_PASSED_ON, *FLAGS, "about", "n_best", "shortlist"]):
        raise InputError(f"{flag(name)} is for a SavedModel, not for --format {arguments.format}.")
    for name in options if arguments.format == "ctranslate2" else ():
        raise InputError(f"{flag(name)} is for a SavedModel. CTranslate2 takes options as it runs.")
    model, kt = open_model(arguments.model, *arguments.others, needs_text=False), library()
    write = kt.export_litert if arguments.format == "litert" else kt.export_ctranslate2
    return write(model, arguments.out, arguments.quantization, **options)


def _read_about(name: str) -> dict[str, Any]:
    with local_path(name).open("rb") as file:
        text = file.read(_ABOUT_MEBIBYTES * 2**20)
        if file.read(1):
            raise InputError(f"{name} is too long for a model card: over {_ABOUT_MEBIBYTES} MiB.")
    try:
        about = json.loads(text)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply for a model card.") from None
    except ValueError as error:
        raise InputError(f"{name} is not JSON in UTF-8: {error}.") from None
    if not isinstance(about, dict):
        raise InputError(f'{name} must hold one JSON object, such as {{"licence": "CC BY 2.0"}}.')
    return about
