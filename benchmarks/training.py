"""Training speed of our `fit` against PyTorch and keras-nlp, on two cores.

python benchmarks/training.py train.en.gz train.de.gz [--presets tiny base]

All train the same shape on the same few real batches, which are spread evenly over the corpus's
lengths. After a pass that is not timed, they take turns with a large matrix product. Linux only.
"""

import argparse
import contextlib
import itertools
import pickle
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import HALVES, MALLOC, TENSORFLOW, Worker, ratios, spread

# For each peer: its name in the table, what runs it, and how.
PEERS: dict[str, tuple[str, str, dict[str, str], tuple[Any, ...]]] = {
    "pytorch": ("PyTorch", "torch_trainer.Trainer", MALLOC, ()),
    "keras-nlp": ("keras-nlp, graph", "keras_nlp_trainer.Trainer", TENSORFLOW, (False,)),
    "keras-nlp-xla": ("keras-nlp, XLA", "keras_nlp_trainer.Trainer", TENSORFLOW, (True,)),
}
_OURS = ("ours", "own_trainer.Trainer", HALVES, ())

Job = dict[str, Any]  # What `Planner.plan` writes.


def plan(preset: str, arguments: argparse.Namespace, work: Path) -> Job:
    files = [path.resolve() for path in arguments.corpus]
    settings = (preset, arguments.batch_tokens, arguments.batches)
    code = [*harness.package_files(), Path(__file__).parent / "contestants" / "planner.py"]
    path = harness.cache_path(work, "batches", [*files, *code], *settings)
    if not path.exists():
        harness.progress(f"making {path}")
        with Worker("Batching", "planner.Planner", TENSORFLOW, files) as worker:
            worker.call("plan", path, *settings)
    return pickle.loads(path.read_bytes())


def operations(job: Job) -> float:
    """Floating-point operations in one pass's matrix products, counting real tokens alone."""
    config, total = job["config"], 0.0
    width, encoders, decoders = (
        config["d_model"],
        config["encoder_layers"],
        config["decoder_layers"],
    )
    network = 2 * width * config["ff_dim"]
    per_source = encoders * (4 * width**2 + network) + decoders * 2 * width**2
    per_target = decoders * (6 * width**2 + network) + width * job["vocab_size"]
    for inputs, labels in job["batches"]:
        source, target = (np.count_nonzero(ids, axis=1) for ids in (inputs["source"], labels))
        pairs = encoders * source**2 + decoders * target * (target + source)
        total += (source * per_source + target * per_target + 2 * width * pairs).sum()
    return 6 * total  # A multiplication and an addition, once forward and twice backward.


def start(peers: list[str], job: Job, stack: contextlib.ExitStack) -> list[Worker]:
    """Each starts alone, but for keras-nlp's two forms, which take long and use a core each."""
    trainers: list[Worker] = []
    entries = (_OURS, *(entry for peer, entry in PEERS.items() if peer in peers))
    for _, alike in itertools.groupby(entries, key=lambda entry: entry[1]):
        workers = [stack.enter_context(Worker(*entry[:3], job, *entry[3])) for entry in alike]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda worker: worker.first_call("first_step"), workers))
        trainers += workers
    return trainers


def race(preset: str, job: Job, arguments: argparse.Namespace) -> None:
    usual = list(PEERS) if preset == "tiny" else ["pytorch"]
    peers = usual if arguments.peers is None else arguments.peers
    passes = arguments.passes or (4 if preset == "tiny" else 1)
    with contextlib.ExitStack() as stack:
        trainers = start(peers, job, stack)
        for worker in trainers:  # Side by side, as most of it is compiling on one core.
            worker.send("train", 1)
        for worker in trainers:
            harness.progress(f"{worker.name} is warm, with a loss of {worker.receive():.2f}")
        product = stack.enter_context(Worker("Product", "matrix_product.Product", MALLOC))
        flops = product.call("multiply")
        calls = {**dict.fromkeys(trainers, ("train", passes)), product: ("multiply",)}
        seconds = harness.take_turns(calls, arguments.rounds, arguments.seconds)
    report(preset, job, passes, [flops / s for s in seconds.pop(product)], seconds)


def report(
    preset: str, job: Job, passes: int, rates: list[float], seconds: dict[Worker, list[float]]
) -> None:
    tokens = passes * sum(np.count_nonzero(labels) for _, labels in job["batches"])
    full_speed = passes * operations(job) / statistics.median(rates)
    ours = next(iter(seconds.values()))
    rows = [
        {
            "Contestant": worker.name,
            "Target tokens a second": spread([tokens / s for s in own]),
            "Our speed over it": spread(ratios(own, ours), ".2f"),
            "Share of the product rate": f"{full_speed / statistics.median(own):.0%}",
            "Rounds": str(len(own)),
            "Peak MB": f"{worker.peak_mb:,.0f}",
            "First step, s": f"{worker.first_seconds:.1f}",
        }
        for worker, own in seconds.items()
    ]
    shapes = ", ".join("{} x {}".format(*labels.shape) for _, labels in job["batches"])
    harness.print_table(f"{preset}: {job['vocab_size']} ids; targets of {shapes}", rows)
    print(f"\nThe matrix product runs at {spread([rate / 1e9 for rate in rates])} GFLOP/s.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, positive = parser.add_argument, harness.positive
    add("corpus", type=Path, nargs="+", help="a file of pairs, or a source and a target file")
    add("--presets", nargs="+", choices=("tiny", "small", "base", "big"), default=["tiny", "base"])
    add("--peers", nargs="*", choices=PEERS, help="by default all for tiny, or else pytorch")
    add("--batch-tokens", type=positive, default=1536)
    add("--batches", type=positive, default=2, help="distinct ones; XLA compiles for each")
    add("--passes", type=positive, help="over them in a turn; by default 4 for tiny, or else 1")
    harness.add_common_arguments(parser, budget=20)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    print(harness.versions("tensorflow", "keras", "torch", "keras-hub"))
    with harness.bench(arguments.work) as work:
        for preset in arguments.presets:
            job = plan(preset, arguments, work)
            if not arguments.prepare:
                race(preset, job, arguments)


if __name__ == "__main__":
    main()
