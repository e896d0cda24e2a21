"""An embedder's export against ONNX Runtime, from text to vectors, on two cores.

python benchmarks/embedding.py newstest2019-src.eng.txt

Batches keep the corpus's own order, as a server's would.
"""

import argparse
import contextlib
import statistics
from pathlib import Path

import harness
from conversions import read_sentences
from decoding import sample
from harness import HALVES, MALLOC, TENSORFLOW, Worker, ratios, spread

OURS, THEIRS = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_SENTENCES = {32: 256, 1: 48}  # For each size of a batch.


def start(work: Path, stack: contextlib.ExitStack) -> dict[str, list[Worker]]:
    """For each type, ONNX Runtime first."""
    workers = {}
    for kind, quantization in {"float32": None, "int8": "int8"}.items():
        path = harness.cache_path(work, kind, harness.package_files())
        if not path.exists():
            with Worker("Exporting", "embedders.Exporter", TENSORFLOW) as exporter:
                exporter.call("export", OURS, path, quantization)
        workers[kind] = [
            Worker("ONNX Runtime", "embedders.OnnxRuntime", MALLOC, THEIRS, bool(quantization)),
            Worker("ours, inter 2", "embedders.Export", HALVES, path),
            Worker("ours, intra 2", "embedders.Export", TENSORFLOW, path),
        ]
        for worker in workers[kind]:
            stack.enter_context(worker)
    return workers


def race(
    workers: dict[str, list[Worker]], batches: list[list[str]], arguments: argparse.Namespace
) -> None:
    calls = {worker: ("embed", batches) for kind in workers.values() for worker in kind}
    vectors = {worker: worker.call(*call) for worker, call in calls.items()}
    seconds = harness.take_turns(calls, arguments.rounds, arguments.seconds)
    exact = vectors[workers["float32"][0]]

    def row(kind: str, worker: Worker) -> dict[str, str]:
        return {
            "Contestant": f"{worker.name}, {kind}",
            "ms a sentence": f"{1000 * statistics.median(seconds[worker]) / len(exact):.2f}",
            "Speed over ONNX Runtime's": spread(
                ratios(seconds[workers[kind][0]], seconds[worker]), ".2f"
            ),
            "Cosine to its float32": spread((vectors[worker] * exact).sum(1).tolist(), ".4f"),
            "Peak MB": f"{worker.peak_mb:,.0f}",
        }

    rows = [row(kind, worker) for kind in workers for worker in workers[kind]]
    harness.print_table(f"Batches of {len(batches[0])}: {len(exact)} sentences", rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="sentences, one to a line")
    harness.add_common_arguments(parser, budget=20)
    arguments = parser.parse_args()
    print(harness.versions("tensorflow", "onnxruntime", "tokenizers"))
    sentences = read_sentences(arguments.corpus)
    with harness.bench(arguments.work) as work, contextlib.ExitStack() as stack:
        workers = start(work, stack)
        for size, count in () if arguments.prepare else _SENTENCES.items():
            race(workers, sample(sentences, size, count), arguments)


if __name__ == "__main__":
    main()
