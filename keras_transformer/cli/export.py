"""Write the next numbered SavedModel for TF Serving."""

import argparse

from keras_transformer.cli.arguments import add_model, decoding_options
from keras_transformer.cli.startup import library
from keras_transformer.cli.translators import open_model

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, exports=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="such as saved_models/en_de")


def run(arguments: argparse.Namespace) -> None:
    model = open_model(arguments.model, needs_text=False)
    version = library().export(model, arguments.out, **decoding_options(arguments))
    print(f"Exported to {version}")
