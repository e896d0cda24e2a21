"""Flags that several commands share."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from keras_transformer.cli.startup import library
from keras_transformer.data.corpus.columns import parse_columns
from keras_transformer.data.corpus.forms import READERS
from keras_transformer.data.corpus.pairs import (
    Corpus,
    column_names,
    descriptions,
    open_corpus,
    read_pairs,
)
from keras_transformer.data.corpus.reader import Choices
from keras_transformer.errors import InputError

_DECODING: dict[str, tuple[type, str, str]] = {
    "beam_size": (int, "N", "hypotheses kept alive, up to 256; 1 is greedy (default: 4)"),
    "length_penalty": (float, "A", "higher favours longer output (default: 0.6)"),
    "max_length": (int, "N", "most tokens to write, up to 65,536 (default: 2 x source + 10)"),
    "min_length": (int, "N", "fewest tokens to write (default: 1)"),
    "max_source_length": (int, "N", "cut and report a longer source; up to 65,536 (default: 512)"),
    "no_repeat_ngram_size": (int, "N", "never repeat a run of N tokens, up to 64"),
    "repetition_penalty": (float, "X", "above 1 discourages tokens already written"),
    "temperature": (float, "T", "sample at this temperature; 0 is greedy"),
    "top_k": (int, "K", "sample among the K likeliest tokens"),
    "top_p": (float, "P", "sample among the likeliest tokens that add up to P"),
    "seed": (int, "N", "makes sampling repeatable"),
    "to": (str, "CODE", "the output's language, for a model of several"),
    "from_": (str, "CODE", "the source's language, for a model that needs to be told"),
    "min_confidence": (float, "P", "a calibrated model's answer is doubtful below this"),
}
SPEECH: dict[str, tuple[type, str, str]] = {
    "language": (str, "CODE", "what is spoken, such as en or de (default: auto, which detects it)"),
    "task": (str, "TASK", "transcribe (the default), or translate, which writes English"),
}
TEXT_STEPS = {
    "split_sentences": "translate each sentence of a text by itself, and keep the text's layout",
    "match_case": "answer capitals in capitals, and Title Case in Title Case",
    "protect_spans": "bring numbers, addresses and tags through; needs training with --augment",
}
OF_SPANS = ("number_format", "source_letters")
_COLUMNS = "names, languages, or numbers from 1"
_ENCODING = "default: UTF-8, or what a BOM says"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_FILES = {
    "source": "sources, one a line",
    "target": "targets, line for line",
    "pairs": "pairs: TSV, CSV, JSON Lines, Parquet, xlsx, TMX, XLIFF, PO, WMT's XML or OPUS's zip",
}


class _Given(NamedTuple):
    kind: str  # A key of `_FILES`.
    path: str


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def add_options(group: Any, options: dict[str, tuple[type, str, str]]) -> None:
    for name, (kind, metavar, words) in options.items():
        group.add_argument(flag(name), dest=name, type=kind, metavar=metavar, help=words)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the flags that the user set."""
    values = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def add_model(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a .keras file or an export")
    parser.set_defaults(others=[])
    if several:
        words = "more of them, to search as one ensemble"
        parser.add_argument("others", nargs="*", metavar="MODEL", default=[], help=words)
    group = parser.add_argument_group("decoding (a model may have its own defaults)")
    add_options(group, _DECODING)
    words = r"end an output before this text; may repeat; understands \n, \r, \t and \\"
    group.add_argument("--stop", action="append", type=_unescaped, metavar="TEXT", help=words)
    for name, words in TEXT_STEPS.items():
        group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=words)
    words = "read a special token in the input, such as <|im_end|>, as that token and not as text"
    group.add_argument("--special-tokens", action=argparse.BooleanOptionalAction, help=words)
    words = "1234.5 as the source writes it and as the target does, such as 1,234.5 1.234,5"
    group.add_argument("--number-format", nargs=2, metavar=("FROM", "TO"), help=words)
    words = 'the source\'s letters beyond a to z, such as äöüß or ""; names with others are kept'
    group.add_argument("--source-letters", metavar="LETTERS", help=words)
    words = "a table of source terms and the target terms that they must become"
    group.add_argument("--glossary", metavar="F", help=words)
    group.add_argument("--glossary-columns", nargs=2, metavar=("A", "B"), help=_COLUMNS)
    group.add_argument("--glossary-encoding", metavar="NAME", help=_ENCODING)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], text)


def add_speech(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument_group("Whisper"), SPEECH)


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = given(
        arguments, [*_DECODING, *SPEECH, *TEXT_STEPS, *OF_SPANS, "n_best", "stop", "special_tokens"]
    )
    if arguments.glossary is not None:
        options["glossary"] = _glossary(arguments)
    return options


def _glossary(arguments: argparse.Namespace) -> Sequence[tuple[str, str]]:
    columns, encoding = arguments.glossary_columns, arguments.glossary_encoding
    try:
        rows = read_pairs(arguments.glossary, columns=columns, encoding=encoding)
        terms = library().DecodingOptions(protect_spans=True, glossary=rows).glossary
    except InputError as error:  # Its advice names a corpus's flags.
        raise InputError(re.sub("--(?=columns|encoding)", "--glossary-", str(error))) from None
    print(*descriptions(rows), file=sys.stderr)
    return terms


def add_corpus(parser: argparse.ArgumentParser, dev: bool = False, short: bool = True) -> None:
    """With `dev`, the flags of training: a dev set, and weights. `short` takes up `--format`."""
    several = "each may repeat" if dev else "several --target are several references"
    group = parser.add_argument_group(f"text: two aligned files, or a file of pairs; {several}")
    for prefix in ("", "dev_") if dev else ("",):
        for kind, words in _FILES.items():
            group.add_argument(
                flag(prefix + kind),
                action="append",
                dest=f"{prefix}files",  # One list, which keeps the order of the command.
                type=partial(_Given, kind),
                metavar="F",
                help=f"the same as {flag(kind)}, for the dev set" if prefix else words,
            )
    if dev:
        words = "one for each corpus: with 1 3, an epoch has the second three times"
        group.add_argument("--weights", nargs="+", type=float, metavar="W", help=words)
    switch = argparse.BooleanOptionalAction
    group.add_argument("--columns", nargs=2, metavar=("A", "B"), help=_COLUMNS)
    group.add_argument("--header", action=switch, help="whether the table has a header")
    group.add_argument("--quoting", action=switch, help="whether quotes enclose its cells")
    group.add_argument("--file-format", *["--format"] * short, choices=list(READERS))
    add_encoding(group)


def add_encoding(group: Any) -> None:
    group.add_argument("--encoding", metavar="NAME", help=_ENCODING)


def training_corpora(arguments: argparse.Namespace) -> tuple[Corpus | None, Corpus | None]:
    """The training pairs, and any dev pairs, which follow their column names."""
    pairs = corpus(arguments)
    return pairs, corpus(arguments, "dev_", like=column_names(pairs) or ())


def with_each_target(arguments: argparse.Namespace) -> list[argparse.Namespace]:
    """One --source with several --target, as the flags of a corpus for each reference."""
    files = arguments.files or []
    others = [file for file in files if file.kind != "target"]
    if [file.kind for file in others] != ["source"] or len(files) < 3:
        return [arguments]
    choices = ([*others, file] for file in files if file.kind == "target")
    return [argparse.Namespace(**vars(arguments) | {"files": chosen}) for chosen in choices]


def corpus(
    arguments: argparse.Namespace, prefix: str = "", like: Sequence[str] = ()
) -> Corpus | None:
    """The text that the flags with this prefix name. Only a dev set may be left out."""
    files = getattr(arguments, f"{prefix}files") or []
    if not files and prefix:
        return None
    targets = [path for kind, path in files if kind == "target"]
    firsts = [file for file in files if file.kind != "target"]
    if not firsts or len(targets) != sum(kind == "source" for kind, _ in firsts):
        source, target, pairs = (flag(prefix + kind) for kind in _FILES)
        raise InputError(
            f"Give either {source} with {target}, or {pairs}; each {source} has one {target}."
        )
    columns = arguments.columns and parse_columns(arguments.columns)
    choices = Choices(columns, arguments.header, arguments.file_format, arguments.quoting, like)
    every_file = [*(arguments.files or ()), *(getattr(arguments, "dev_files", None) or ())]
    if len(targets) == len(firsts) and any(kind == "pairs" for kind, _ in every_file):
        choices = Choices()  # They describe the other set's file.
    return open_corpus(
        [path for _, path in firsts],
        [targets.pop(0) if kind == "source" else None for kind, _ in firsts],
        choices,
        arguments.encoding,
        None if prefix else getattr(arguments, "weights", None),
    )
