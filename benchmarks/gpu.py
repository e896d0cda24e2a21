"""`fit` against PyTorch and `generate` against transformers, through the JAX backend on a GPU.

python benchmarks/gpu.py

The weights and ids are random, and every row has the same length. Both sides multiply in
TensorFloat-32. It needs JAX and PyTorch built for CUDA; without a GPU it runs on the CPU.
"""

import argparse
import os
from typing import Any

import harness
from harness import Worker, ratios, spread

_VOCAB_SIZE, _LENGTH = 8000, 32


def race(name: str, tokens: int, call: tuple[Any, ...], pair: list[Worker], rounds: int) -> Any:
    for worker in pair:
        worker.call(*call)
    first = pair[0].seconds
    ours, theirs = harness.take_turns(dict.fromkeys(pair, call), rounds, budget=20).values()
    row = {
        "": name,
        "Our target tokens a second": spread([tokens / s for s in ours]),
        "The peer's": spread([tokens / s for s in theirs]),
        "Our speed over it": spread(ratios(theirs, ours), ".2f"),
        "Our first call, s": f"{first:.1f}",
    }
    harness.progress(" | ".join(row.values()))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--preset", default="base")
    parser.add_argument("--rows", type=harness.positive, default=256, help="in a training batch")
    parser.add_argument("--steps", type=harness.positive, default=40, help="in a turn")
    parser.add_argument("--rounds", type=harness.positive, default=5)
    given = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    settings = {"KERAS_BACKEND": "jax", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    calls = {
        "`fit`": (given.rows * _LENGTH * given.steps, ("train", given.rows, _LENGTH, given.steps)),
        "`generate`, batches of 32": (32 * _LENGTH, ("search", 32, _LENGTH)),
        "`generate`, one sentence": (_LENGTH, ("search", 1, _LENGTH)),
    }
    with Worker("Ours", "on_gpu.Ours", settings, given.preset, _VOCAB_SIZE) as ours:
        job = ours.call("job")
        with Worker("Peers", "on_gpu.Peers", {}, job) as peers:
            rows = [race(name, *call, [ours, peers], given.rounds) for name, call in calls.items()]
    print(harness.versions("keras", "jax", "torch", "transformers"))
    harness.print_table(f"{given.preset} on {job['device']}", rows)


if __name__ == "__main__":
    main()
