"""What the speed benchmarks share: worker processes that take turns, and a table of results.

Each contestant has a process of its own, so that its settings, threads and memory are its own.
Run as a script, this file is that process.
"""

import argparse
import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

THREADS = 2

TENSORFLOW = {
    "KERAS_BACKEND": "tensorflow",
    "TF_CPU_ALLOCATOR_USE_BFC": "1",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16384",
}
# What the command line sets on two cores: a thread for each half of a batch, and one for an op.
HALVES = {**TENSORFLOW, "TF_NUM_INTRAOP_THREADS": "1"}
# Keeps freed memory, in place of returning it to the kernel and faulting it in again.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_ARENA_MAX": "1"}

_SETTLE_SECONDS = 0.05  # A thread pool spins for a while after its last task.
_FEWEST_ROUNDS = 2


class Worker:
    """An object in another process. `factory` is `module.Class` under `contestants/`.

    The caller's own environment overrides `settings`.
    """

    def __init__(self, name: str, factory: str, settings: dict[str, str], *arguments: Any) -> None:
        self.name = name
        self.started = time.perf_counter()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        self._process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            env={**settings, "CUDA_VISIBLE_DEVICES": "", **os.environ},
            pass_fds=[theirs.fileno()],
            stdout=self._log,
            stderr=self._log,
        )
        theirs.close()
        self._connection.send((factory, arguments))

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why.
            self._connection.send((method, arguments))

    def receive(self) -> Any:
        """The result of the call sent. Also sets its `seconds`, and the process's `peak_mb`."""
        try:
            result, self.seconds, self.peak_mb = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.wait()
            self._log.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self._log.read()[-4000:]}") from None
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def first_call(self, method: str, *arguments: Any) -> Any:
        """Also sets `first_seconds`, which counts from before the interpreter started."""
        result = self.call(method, *arguments)
        self.first_seconds = time.perf_counter() - self.started
        progress(f"{self.name} is up after {self.first_seconds:.1f} s")
        return result

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()


def _serve(connection: Connection) -> None:
    factory, arguments = connection.recv()
    module, name = factory.split(".")
    contestant = getattr(importlib.import_module(f"contestants.{module}"), name)(*arguments)
    while True:
        method, arguments = connection.recv()
        began = time.perf_counter()
        result = getattr(contestant, method)(*arguments)
        connection.send((result, time.perf_counter() - began, _peak_mb()))


def _peak_mb() -> float:
    """Not `getrusage`, whose peak begins at the parent's."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def take_turns(
    calls: dict[Worker, tuple[Any, ...]], rounds: int, budget: float
) -> dict[Worker, list[float]]:
    """Each worker's seconds for its call, round by round, with a new one first in each round.

    One that has had two rounds and `budget` seconds sits the rest out.
    """
    seconds: dict[Worker, list[float]] = {worker: [] for worker in calls}
    order = list(calls)
    for number in range(rounds):
        for worker in order:
            if number < _FEWEST_ROUNDS or sum(seconds[worker]) < budget:
                time.sleep(_SETTLE_SECONDS)
                worker.call(*calls[worker])
                seconds[worker].append(worker.seconds)
        order = order[1:] + order[:1]
    return seconds


def ratios(first: Sequence[float], second: Sequence[float]) -> list[float]:
    """Within each round that both ran, so that a drift in the machine's speed cancels."""
    return [a / b for a, b in zip(first, second, strict=False)]


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_table(title: str, rows: Sequence[dict[str, str]]) -> None:
    """As Markdown."""
    header = {column: column for column in rows[0]}
    widths = {column: max(len(row[column]) for row in (header, *rows)) for column in header}
    rule = {column: "-" * width for column, width in widths.items()}
    print(f"\n{title}\n")
    for row in (header, rule, *rows):
        print("| " + " | ".join(row[c].ljust(w) for c, w in widths.items()) + " |", flush=True)


def progress(message: str) -> None:
    print(f"[{time.strftime('%X')}] {message}", file=sys.stderr, flush=True)


def add_common_arguments(parser: argparse.ArgumentParser, budget: float) -> None:
    parser.add_argument("--rounds", type=positive, default=5, help="the most timed rounds")
    parser.add_argument(
        "--seconds",
        type=float,
        default=budget,
        help="after two rounds, a contestant that has used this much time sits out",
    )
    parser.add_argument("--work", type=Path, help="a folder that keeps conversions between runs")
    parser.add_argument("--prepare", action="store_true", help="fill --work, and time nothing")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return int(text)


@contextlib.contextmanager
def bench(work: Path | None) -> Iterator[Path]:
    """Holds this process and its workers to two cores, and gives the folder to work in."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    with tempfile.TemporaryDirectory() as scratch:
        (folder := work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        yield folder.resolve()


def cache_path(work: Path, name: str, files: Iterable[Path], *settings: Any) -> Path:
    """A name that changes with the files' contents, so that nothing stale is ever timed."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return work / f"{name}-{digest.hexdigest()[:12]}"


def package_files(*folders: str) -> list[Path]:
    """The source of keras_transformer, or of some of its folders, found without importing it."""
    spec = importlib.util.find_spec("keras_transformer")
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent
    return sorted(file for folder in folders or [""] for file in (root / folder).rglob("*.py"))


def versions(*names: str) -> str:
    found = []
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
