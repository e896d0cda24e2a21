"""Drives one loaded export from many threads, with good and bad rows mixed, and checks it holds.

Each row is first answered alone. Then the threads send random batches to every signature that
reads text. It fails if a request fails, if a row's answer differs from its serial one, or if memory
is still growing in a run long enough to tell. It needs Linux.

As in a server, TensorFlow's Python is not loaded. The settings are those that docs/deploying.md
gives for a server, unless the environment has others.
"""

import argparse
import ctypes
import dataclasses
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_transformer_command import put_off_the_api

if TYPE_CHECKING:
    from keras_transformer import ExportedModel

Row = dict[str, Any]
Case = tuple[Row, Row]  # A row's inputs, and its outputs when it is sent alone.

SETTINGS = {
    "TF_CPU_ALLOCATOR_USE_BFC": "1",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_NUM_INTRAOP_THREADS": "1",
}
BAD_TEXTS = ["", " \t ", b"\xff\xfe broken", "a NUL\0inside", "\0", "🙂" * 8]
HUGE_TEXT = "A dog runs. " * 90_000
BAD_OPTIONS = {
    "max_length": -1,
    "length_penalty": float("nan"),
    "prefix": HUGE_TEXT,
    "target": HUGE_TEXT,
}
# How often each is called.
SIGNATURES = {"serving_default": 6, "n_best": 1, "with_options": 1, "sample": 1, "score": 1}
BAD_SHARE, HUGE_SHARE = 0.2, 0.01  # of the rows; of the requests
LARGEST_BATCH = 16
GROWTH_ALLOWED, MINUTES_TO_JUDGE_MEMORY = 0.01, 3
MEGABYTE_ROW = "with a megabyte row"


@dataclasses.dataclass
class Pool:
    good: list[Case]
    bad: list[Case]
    huge: Case


@dataclasses.dataclass
class Tally:
    seconds: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    sizes: list[int] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)
    differences: list[str] = dataclasses.field(default_factory=list)


def send(exported: "ExportedModel", signature: str, rows: list[Row]) -> list[Row]:
    outputs = exported(signature, **{name: [row[name] for row in rows] for name in rows[0]})
    return [{name: array[at] for name, array in outputs.items()} for at in range(len(rows))]


def serial_pool(exported: "ExportedModel", signature: str, sentences: list[str]) -> Pool:
    rng, names = random.Random(0), exported.signatures[signature]

    def case(text: str | bytes, **changes: Any) -> Case:
        values = {"max_length": rng.choice([0, 8]), "length_penalty": rng.random(), "prefix": ""}
        values |= {"seed": rng.randrange(2**31), "target": sentences[0], "text": text, **changes}
        row = {name: values[name] for name in names}
        return row, send(exported, signature, [row])[0]

    bad = [case(sentences[0], **{k: v}) for k, v in BAD_OPTIONS.items() if k in names]
    return Pool(list(map(case, sentences)), [*map(case, BAD_TEXTS), *bad], case(HUGE_TEXT))


def same(answer: Row, serial: Row) -> bool:
    """The shape of a batch changes how sums round, and so the last digits of a score."""
    exact = all(np.array_equal(answer[name], serial[name]) for name in serial if name != "score")
    return exact and np.allclose(answer["score"], serial["score"], rtol=1e-4, atol=1e-4)


def drive(
    exported: "ExportedModel", pools: dict[str, Pool], tally: Tally, seed: int, end: float
) -> None:
    rng, weights = random.Random(seed), [SIGNATURES[name] for name in pools]
    while time.monotonic() < end:
        (signature,) = rng.choices(list(pools), weights)
        pool, size, huge = (
            pools[signature],
            rng.randint(1, LARGEST_BATCH),
            rng.random() < HUGE_SHARE,
        )
        cases = [
            rng.choice(pool.bad if rng.random() < BAD_SHARE else pool.good) for _ in range(size)
        ]
        if huge:
            cases[rng.randrange(size)] = pool.huge
        check(exported, signature, cases, tally, MEGABYTE_ROW if huge else signature)


def check(
    exported: "ExportedModel", signature: str, cases: list[Case], tally: Tally, kind: str
) -> None:
    start = time.perf_counter()
    try:
        answers = send(exported, signature, [row for row, _ in cases])
    except Exception as error:
        tally.failures.append(f"{signature}: {error}")
        return
    tally.seconds.setdefault(kind, []).append(time.perf_counter() - start)
    tally.sizes.append(len(cases))
    for answer, (row, serial) in zip(answers, cases, strict=True):
        if not same(answer, serial):
            tally.differences.append(
                f"{signature} {row!r:.200}: {answer!r:.300}, not {serial!r:.300}"
            )


class HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def megabytes() -> tuple[float, float]:
    """Resident, and live on the heap. A leak or a cache raises both; fragmentation, the first."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapFigures
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, mallinfo2().in_use / 2**20


def soak(
    exported: "ExportedModel", pools: dict[str, Pool], threads: int, seconds: float
) -> tuple[Tally, np.ndarray]:
    tally, memory, end = Tally(), [megabytes()], time.monotonic() + seconds
    with ThreadPoolExecutor(threads) as executor:
        drivers = [executor.submit(drive, exported, pools, tally, n, end) for n in range(threads)]
        while wait(drivers, timeout=seconds / 120).not_done:
            memory.append(megabytes())
    for driver in drivers:
        driver.result()
    return tally, np.array(memory)


def report_answers(tally: Tally) -> bool:
    """Prints the counts and the latencies, and says whether every answer was right."""
    failed, differed = len(tally.failures), len(tally.differences)
    sent = f"{len(tally.sizes):,} requests of {sum(tally.sizes):,} rows"
    print(f"{sent}: {failed} failed, {differed} differed")
    for problem in tally.failures[:5] + tally.differences[:5]:
        print(problem)
    huge = tally.seconds.get(MEGABYTE_ROW, [])
    signatures = {f"  {name}": tally.seconds.get(name, []) for name in SIGNATURES}
    ordinary = [x for seconds in signatures.values() for x in seconds]
    kinds = {"all": ordinary + huge, MEGABYTE_ROW: huge, "ordinary": ordinary, **signatures}
    print(f"{'latency':<22}{'requests':>9}{'p50, ms':>9}{'p99, ms':>9}")
    for kind, seconds in kinds.items():
        if seconds:
            p50, p99 = 1000 * np.percentile(seconds, [50, 99])
            print(f"{kind:<22}{len(seconds):>9,}{p50:>9.0f}{p99:>9.0f}")
    return not (failed or differed)


def report_memory(memory: np.ndarray, minutes: float) -> bool:
    """Prints each tenth's median of `[samples, 2]`, and says whether memory stopped growing."""
    tenths = [np.median(part, axis=0) for part in np.array_split(memory, 10) if len(part)]
    print(f"{'MB, by tenths':<14}{'before':>7}")
    for at, name in enumerate(["resident", "live heap"]):
        print(f"{name:<14}", *(f"{sample[at]:6.0f}" for sample in (memory[0], *tenths)))
    if minutes < MINUTES_TO_JUDGE_MEMORY:
        print(f"It takes {MINUTES_TO_JUDGE_MEMORY} minutes to tell whether memory levels off.")
        return True
    _, middle, last = (np.median(part) for part in np.array_split(memory[:, 0], 3))
    level = last <= middle * (1 + GROWTH_ALLOWED)
    print(
        f"Memory {'levelled off' if level else 'was STILL GROWING'}: {last - middle:+.0f} MB "
        f"from the second third to the last, and at most {memory[:, 0].max():.0f} MB."
    )
    return level


def load(path: str) -> "ExportedModel":
    print("Settings:", *(f"{k}={os.environ.setdefault(k, v)}" for k, v in SETTINGS.items()))
    put_off_the_api()
    from keras_transformer.serving.runtime.exported import ExportedModel

    return ExportedModel(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="one that reads and writes text")
    parser.add_argument(
        "sentences", type=Path, help="UTF-8 lines, of which any first column is used"
    )
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--count", type=int, default=100, help="how many of the sentences to use")
    arguments = parser.parse_args()
    lines = arguments.sentences.read_text("utf-8-sig").splitlines()[: arguments.count]
    sentences, exported = [line.split("\t")[0] for line in lines], load(arguments.export)
    offered = [name for name in SIGNATURES if name in exported.signatures]
    pools = {name: serial_pool(exported, name, sentences) for name in offered}
    tally, memory = soak(exported, pools, arguments.threads, 60 * arguments.minutes)
    right, level = report_answers(tally), report_memory(memory, arguments.minutes)
    sys.exit(0 if right and level else 1)


if __name__ == "__main__":
    main()
