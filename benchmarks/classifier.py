"""Texts a second through a classifier's export, beside its tokenizer and `predict_on_batch`."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import HALVES, bench, positive, print_table, ratios, spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="one a line; of a TSV file, the first column")
    parser.add_argument("--count", type=positive, default=256)
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    os.environ.update(HALVES, TF_ENABLE_ONEDNN_OPTS="0")  # As a server is advised to run.
    lines = [line.split("\t")[0] for line in arguments.sentences.read_text("utf-8").splitlines()]
    texts = lines[:: max(len(lines) // arguments.count, 1)][: arguments.count]

    def speed(call: Callable[[list[str]], Any], size: int) -> float:
        start = time.perf_counter()
        for at in range(0, len(texts), size):
            call(texts[at : at + size])
        return len(texts) / (time.perf_counter() - start)

    with bench(None) as work:
        calls, rows = contestants(lines, work), []
        for size in (1, 32):
            # The first round traces, and is dropped.
            _, *rounds = ([speed(x, size) for x in calls] for _ in range(1 + arguments.rounds))
            ours, theirs = zip(*rounds, strict=True)
            speeds = {"Export": spread(ours), "Keras": spread(theirs)}
            rows.append(
                {"Batch": str(size), **speeds, "Ratio": spread(ratios(ours, theirs), ".2f")}
            )
    print_table("Texts a second: four blocks of width 256, with random weights", rows)


def contestants(lines: list[str], work: Path) -> list[Callable[[list[str]], Any]]:
    import keras

    import keras_transformer as kt

    tokenizer = kt.Tokenizer.train(lines, 4000, sample_size=20_000)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            kt.PositionalEmbedding(tokenizer.vocab_size, 256),
            *(kt.EncoderBlock(4, 1024) for _ in range(4)),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    exported = kt.ExportedModel(kt.export(model, work, tokenizer=tokenizer, labels=["no", "yes"]))
    return [lambda texts: exported(text=texts), lambda x: model.predict_on_batch(tokenizer(x))]


if __name__ == "__main__":
    main()
