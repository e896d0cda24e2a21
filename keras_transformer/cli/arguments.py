"""Flags that several commands share."""

import argparse
from collections.abc import Iterable
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.text.corpus.pairs import Corpus, read_pairs

_DECODING: dict[str, tuple[type, str, str]] = {
    "beam_size": (int, "N", "hypotheses kept alive, up to 256; 1 is greedy (default: 4)"),
    "length_penalty": (float, "A", "higher favours longer output (default: 0.6)"),
    "max_length": (int, "N", "most tokens to write, up to 65,536 (default: 2 x source + 10)"),
    "min_length": (int, "N", "fewest tokens to write (default: 1)"),
    "max_source_length": (int, "N", "cut and report a longer source; up to 65,536 (default: 512)"),
    "no_repeat_ngram_size": (int, "N", "never repeat a run of N tokens, up to 64"),
    "repetition_penalty": (float, "X", "above 1 discourages tokens already written"),
    "temperature": (float, "T", "sample at this temperature"),
    "top_k": (int, "K", "sample among the K likeliest tokens"),
    "top_p": (float, "P", "sample among the likeliest tokens that add up to P"),
    "seed": (int, "N", "makes sampling repeatable"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(group: Any, options: dict[str, tuple[type, str, str]]) -> None:
    for name, (kind, metavar, words) in options.items():
        group.add_argument(flag(name), type=kind, metavar=metavar, help=words)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the flags that the user set."""
    values = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a .keras file or an export")
    add_options(
        parser.add_argument_group("decoding (a model may have its own defaults)"), _DECODING
    )


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, [*_DECODING, "n_best"])


def add_corpus(parser: argparse.ArgumentParser, dev: bool = False) -> None:
    group = parser.add_argument_group("text: two aligned files, or one file of pairs")
    for prefix, use in {"--": "", "--dev-": "dev "}.items() if dev else {"--": ""}.items():
        group.add_argument(f"{prefix}source", metavar="F", help=f"{use}sources, one a line")
        group.add_argument(f"{prefix}target", metavar="F", help=f"{use}targets, line for line")
        group.add_argument(f"{prefix}pairs", metavar="F", help=f"{use}TSV, CSV or JSON Lines")
    switch = argparse.BooleanOptionalAction
    group.add_argument("--columns", nargs=2, metavar=("A", "B"), help="names, or numbers from 1")
    group.add_argument("--header", action=switch, help="whether the table has a header")
    group.add_argument("--quoting", action=switch, help="whether quotes enclose its cells")
    group.add_argument("--format", dest="file_format", choices=("tsv", "csv", "jsonl"))
    add_encoding(group)


def add_encoding(group: Any) -> None:
    group.add_argument("--encoding", metavar="NAME", help="default: UTF-8, or what a BOM says")


def corpus(arguments: argparse.Namespace, prefix: str = "") -> Corpus | None:
    """The text that the flags with this prefix name. Only a dev set may be left out."""
    source, target, pairs = names = [f"{prefix}{name}" for name in ("source", "target", "pairs")]
    paths = given(arguments, names)
    if not paths and prefix:
        return None
    if set(paths) not in ({source, target}, {pairs}):
        raise InputError(f"Give either {flag(source)} with {flag(target)}, or {flag(pairs)}.")
    has_table = bool(given(arguments, ("pairs", "dev_pairs")))
    table = ("columns", "header", "quoting", "file_format")
    # With no table at all, `read_pairs` explains that these flags do not apply.
    options = given(arguments, table) if pairs in paths or not has_table else {}
    return read_pairs(*paths.values(), encoding=arguments.encoding, **options)
