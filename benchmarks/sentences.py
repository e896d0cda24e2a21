"""Joins a corpus's lines six at a time, and measures how well they are found again."""

import argparse
import itertools
from pathlib import Path

import pysbd

from keras_transformer.requests.strings import MARK, Strings, as_strings
from keras_transformer.translation.sentences import marked

JOINED = 6


def in_groups(lines: list[str]) -> list[list[str]]:
    return [lines[at : at + JOINED] for at in range(0, len(lines), JOINED)]


def boundaries(sentences: list[str]) -> set[int]:
    """Counted in characters other than spaces."""
    return set(itertools.accumulate(len("".join(text.split())) for text in sentences[:-1]))


def ours(text: str) -> list[str]:
    return marked(as_strings([text]), Strings())[0].decode().split(MARK)


def compare_splitters(lines: list[str], language: str) -> None:
    for name, split in {"ours": ours, "pysbd": pysbd.Segmenter(language).segment}.items():
        pairs = [(boundaries(g), boundaries(split(" ".join(g)))) for g in in_groups(lines)]
        found, all_ends = sum(len(a & b) for a, b in pairs), sum(len(a) for a, _ in pairs)
        others = sum(len(b - a) for a, b in pairs)
        print(f"{name}: {found:,} of {all_ends:,} line ends, and {others} splits within a line")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a sentence to a line")
    parser.add_argument("--language", default="en", help="for pysbd")
    arguments = parser.parse_args()
    compare_splitters(arguments.corpus.read_text("utf-8-sig").splitlines(), arguments.language)


if __name__ == "__main__":
    main()
