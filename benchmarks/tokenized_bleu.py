"""BLEU on lowercased, Moses-tokenized text, which is how papers report Multi30k.

keras-transformer translate RUN < test.en | python benchmarks/tokenized_bleu.py test.lc.norm.tok.de
"""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import sacrebleu
import sacremoses


def tokenized(lines: Iterable[str], language: str) -> list[str]:
    """Multi30k's three steps, in its order."""
    normalizer = sacremoses.MosesPunctNormalizer(language)
    tokenizer = sacremoses.MosesTokenizer(language)
    return [tokenizer.tokenize(normalizer.normalize(s.lower()), return_str=True) for s in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("references", type=Path, help="already lowercased and tokenized")
    parser.add_argument("--language", default="de")
    arguments = parser.parse_args()

    references, lines = (
        [line.decode("utf-8-sig") for line in data.splitlines()]
        for data in (arguments.references.read_bytes(), sys.stdin.buffer.read())
    )
    if not lines or len(lines) != len(references):
        parser.error(f"{len(lines)} translations came in for {len(references)} references.")
    bleu = sacrebleu.BLEU(tokenize="none", smooth_method="none", force=True)  # As multi-bleu.perl.
    print(bleu.corpus_score(tokenized(lines, arguments.language), [references]))


if __name__ == "__main__":
    main()
