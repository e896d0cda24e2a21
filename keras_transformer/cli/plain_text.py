"""The flags that name plain text, for a language model."""

import argparse

from keras_transformer.cli.arguments import given
from keras_transformer.data.corpus.plain_text import PlainText, read_text
from keras_transformer.errors import InputError

_OF_PAIRS = ("files", "dev_files", "weights", "columns", "header", "quoting", "file_format")


def add_text(parser: argparse.ArgumentParser, dev: bool = False) -> None:
    group = parser.add_argument_group("or plain text, for a language model")
    flags = {"--text": "files of running text, each one document"}
    if dev:
        flags["--dev-text"] = "held-out text (default: the end of --text)"
    for name, words in flags.items():
        group.add_argument(name, action="extend", nargs="+", metavar="F", help=words)


def texts(arguments: argparse.Namespace) -> tuple[PlainText | None, PlainText | None]:
    """What --text and --dev-text name."""
    paths, dev_paths = arguments.text, getattr(arguments, "dev_text", None)
    if dev_paths and not paths:
        raise InputError("--dev-text goes with --text. For pairs, give --dev-pairs.")
    if paths and given(arguments, _OF_PAIRS):
        raise InputError("--text takes the place of pairs: leave their files and flags out.")
    text, dev = (x and read_text(x, encoding=arguments.encoding) for x in (paths, dev_paths))
    return text, dev
