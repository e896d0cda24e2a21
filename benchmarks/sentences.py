"""Joins a corpus's lines six at a time, and measures how well they are found again.

With a model and a file of pairs, it measures how much of the BLEU the joined lines keep.
"""

import argparse
import itertools
from pathlib import Path

import pysbd
import sacrebleu

import keras_transformer as kt
from keras_transformer.text.sentences import MARK, marked
from keras_transformer.text.strings import Strings, as_strings

JOINED = 6


def in_groups(lines: list[str]) -> list[list[str]]:
    return [lines[at : at + JOINED] for at in range(0, len(lines), JOINED)]


def joined(lines: list[str]) -> list[str]:
    return list(map(" ".join, in_groups(lines)))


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


def compare_scores(model: kt.Seq2Seq, pairs: list[tuple[str, str]]) -> None:
    sources, targets = map(list, zip(*pairs, strict=True))
    outputs = {
        "one sentence to a line": joined(model.translate(sources)),
        "the same, with split_sentences": joined(model.translate(sources, split_sentences=True)),
        "six to a line": model.translate(joined(sources)),
        "the same, with split_sentences ": model.translate(joined(sources), split_sentences=True),
    }
    for name, texts in outputs.items():
        print(f"{name:<32}{sacrebleu.corpus_bleu(texts, [joined(targets)]).score:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a sentence to a line; with --model, pairs")
    parser.add_argument("--language", default="en", help="for pysbd")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    if arguments.model:
        compare_scores(kt.load_model(arguments.model), list(kt.read_pairs(arguments.corpus)))
    else:
        compare_splitters(arguments.corpus.read_text("utf-8-sig").splitlines(), arguments.language)


if __name__ == "__main__":
    main()
