"""What the costliest requests cost an export, beside ordinary sentences of the same total bytes."""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import HALVES

SIZES = (100, 2400)  # Bytes in a request.
ROWS = {
    '"a"': "a",
    '"Hi."': "Hi.",
    "A sentence": "I would like to buy two red apples.",
    "A token for each byte, 100 bytes": "qz" * 50,
    "A token for each byte, 500 bytes": "qz" * 250,
    "Numbers, 500 bytes": "a" + " 1" * 249,
    "Short sentences, 500 bytes": "Go. " * 125,
    "Words, 2,400 bytes": "the cat and the dog " * 120,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("sentences", type=Path, help="one a line; of a TSV file, the first column")
    arguments = parser.parse_args()
    os.environ.update(HALVES, TF_ENABLE_ONEDNN_OPTS="0")  # As a server is advised to run.
    import keras_transformer as kt

    exported = kt.ExportedModel(arguments.export, ["serving_default", "with_options"])
    lines = [line.split("\t")[0] for line in arguments.sentences.read_text("utf-8").splitlines()]
    costliest = {"max_length": exported.card["limits"]["output_tokens"], "length_penalty": 10.0}

    def seconds(signature: str, texts: list[str], **options: Any) -> float:
        columns = {name: [value] * len(texts) for name, value in options.items()}
        start = time.process_time()
        exported(signature, text=texts, **columns)
        return time.process_time() - start

    seconds("with_options", ["Hi."], prefix="", **costliest)
    print("| Rows | Bytes | CPU seconds | Times ordinary |\n|---|---|---|---|")
    for (name, row), size in itertools.product(ROWS.items(), SIZES):
        texts = [row] * (size // len(row))
        if total := len(row) * len(texts):
            usual = list(up_to(total, lines))
            ordinary = min(seconds("serving_default", usual) for _ in range(3))
            cost = seconds("with_options", texts, prefix="", **costliest)
            print(f"| {len(texts):,} of {name} | {total:,} | {cost:.2f} | {cost / ordinary:.0f} |")


def up_to(total: int, lines: list[str]) -> Iterator[str]:
    """Lines from all over the file, until they have `total` bytes."""
    for at in itertools.count(0, 37):
        if total <= 0:
            return
        yield (line := lines[at % len(lines)])
        total -= len(line.encode())


if __name__ == "__main__":
    main()
