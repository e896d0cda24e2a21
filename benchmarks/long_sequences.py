"""Time and memory of a training step on long sequences, beside keras-nlp and PyTorch, on two cores.

python benchmarks/long_sequences.py [PART ...]

The model is an encoder of width 128 with 4 heads, trained by Adam on random floats. Memory is the
peak above that of steps on a few tokens. Each case has a process of its own, and they take turns.
Linux only.
"""

import argparse
import contextlib
from typing import Any, NamedTuple

import harness
from harness import Worker, ratios, spread


class Case(NamedTuple):
    contestant: str
    length: int
    options: dict[str, Any] | None = None
    layers: int = 4
    rows: int = 1

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in (self.options or {}).items())
        return f"{self.contestant}, {self.rows} x {self.length:,} tokens{options}"


WINDOW = {"sliding_window": 256}
PARTS = {
    "peers": [Case(name, 4096) for name in ("Ours", "KerasNLP", "Torch")],
    "length": [Case("Ours", length) for length in (2048, 4096, 16_384)],
    "window": [Case("Ours", length, WINDOW) for length in (4096, 16_384)],
    "remat": [
        Case("Ours", 256, {"dropout": 0.1, "remat": remat}, layers=12, rows=16)
        for remat in (False, True)
    ],
    "sentences": [Case(name, 24, rows=64) for name in ("Ours", "KerasNLP", "Torch")],
}


def start(case: Case) -> Worker:
    """With TensorFlow's own settings, as a program that only imports the layers has them."""
    factory, settings = f"encoders.{case.contestant}", {"KERAS_BACKEND": "tensorflow"}
    return Worker(str(case), factory, settings, case.layers, case.options or {})


def race(cases: list[Case], rounds: int, budget: float) -> list[dict[str, str]]:
    with contextlib.ExitStack() as stack:
        calls = {stack.enter_context(start(x)): ("step", x.rows, x.length) for x in cases}
        for shape in ((2, 8), (3, 9)):  # The second makes Keras trace one graph for all shapes.
            for worker in calls:
                worker.send("step", *shape)
            for worker in calls:
                worker.receive()
        idle = {worker: worker.peak_mb for worker in calls}
        for worker, call in calls.items():
            worker.call(*call)
        seconds = harness.take_turns(calls, rounds, budget)
    first = next(iter(seconds.values()))
    return [
        {
            "Case": worker.name,
            "Seconds": spread(own, ".2f"),
            "Times the first": spread(ratios(own, first), ".2f"),
            "MB": f"{worker.peak_mb - idle[worker]:,.0f}",
        }
        for worker, own in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=harness.positive, default=5, help="the most timed rounds")
    parser.add_argument("--seconds", type=float, default=40, help="a case's time, after two rounds")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    with harness.bench(None):
        for name in arguments.names or PARTS:
            harness.print_table(name, race(PARTS[name], arguments.rounds, arguments.seconds))


if __name__ == "__main__":
    main()
