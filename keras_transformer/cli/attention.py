"""Draw where a model looks as it translates one sentence."""

import argparse

from keras_transformer.cli.arguments import add_model, decoding_options
from keras_transformer.cli.startup import library
from keras_transformer.cli.translators import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("text", metavar="TEXT", help="the sentence to translate")
    parser.add_argument("--out", required=True, metavar="F", help="a .png, .svg or .pdf to write")
    parser.add_argument("--target", metavar="TEXT", help="show this translation, not the model's")
    parser.add_argument(
        "--kind",
        choices=("cross", "encoder", "decoder"),
        help="default: cross, or decoder for a model that has none",
    )
    parser.add_argument("--layer", type=int, default=-1, metavar="N", help="from 0 (default: last)")
    parser.add_argument(
        "--head", type=_head, metavar="N", help="from 0, or `mean` (default: a panel for each)"
    )


def _head(text: str) -> int | str:
    if text != "mean" and not text.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a head's number nor `mean`")
    return text if text == "mean" else int(text)


def run(arguments: argparse.Namespace) -> None:
    model, options = open_model(arguments.model), decoding_options(arguments)
    maps = library().attention_maps(model, arguments.text, arguments.target, **options)
    kind = arguments.kind or ("cross" if maps.cross else "decoder")
    maps.plot(arguments.out, kind, arguments.layer, arguments.head)
    print(maps.translation)
