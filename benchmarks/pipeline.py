"""Time and peak memory of the data pipeline as the corpus grows.

python benchmarks/pipeline.py train.tsv.gz [--pairs 500000 5000000]

Each line of the given corpus is repeated in place up to each size, so a sorted corpus stays
sorted. Every size is measured in a process of its own.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def write_corpus(original: str, size: int, path: Path) -> None:
    import keras_transformer as kt

    pairs = kt.read_pairs(original)
    count = sum(1 for _ in pairs)
    with path.open("w", encoding="utf-8") as file:
        for at, pair in enumerate(pairs):
            file.write(("\t".join(pair) + "\n") * ((at + 1) * size // count - at * size // count))


def measure(path: Path) -> dict[str, float]:
    import keras_transformer as kt

    libraries, began = peak_megabytes(), time.perf_counter()
    pairs = kt.read_pairs(path)
    tokenizer = kt.Tokenizer.train(itertools.chain.from_iterable(pairs), 8000)
    learned = time.perf_counter()
    dataset = kt.make_dataset(pairs, tokenizer, batch_tokens=4096)
    stored = time.perf_counter()
    tokens = sum(int((labels.numpy() != 0).sum()) for _, labels in dataset)
    epoch = time.perf_counter() - stored
    return {
        "tokenizer_s": learned - began,
        "first_pass_s": stored - learned,
        "epoch_s": epoch,
        "target_tokens_per_s": tokens / epoch,
        "libraries_mb": libraries,
        "peak_mb": peak_megabytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a file of pairs")
    parser.add_argument("--pairs", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--here", action="store_true", help="measure one size in this process")
    arguments = parser.parse_args()
    for size in arguments.pairs:
        if not arguments.here:
            again = [sys.executable, __file__, arguments.corpus, "--pairs", str(size), "--here"]
            subprocess.run(again, check=True)
            continue
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(arguments.corpus, size, path := Path(folder) / "pairs.tsv")
            figures = {name: round(value, 1) for name, value in measure(path).items()}
        print(json.dumps({"pairs": size, **figures}), flush=True)


if __name__ == "__main__":
    main()
