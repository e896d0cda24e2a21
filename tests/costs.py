"""Records the CPU seconds that tests take, and arranges a run by those in `costs.tsv`.

Each run appends to `.pytest_cache/costs.tsv`, or to the file that `TEST_COSTS` names.
`python tests/costs.py RECORD...` then writes `costs.tsv` anew.
"""

import collections
import os
import sys
from pathlib import Path

import pytest

TABLE = Path(__file__).with_suffix(".tsv")
RECORD = Path(os.environ.get("TEST_COSTS") or TABLE.parents[1] / ".pytest_cache" / "costs.tsv")
BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")
LISTED_FROM, SLOW_FROM = 1.0, 2.5  # Seconds.

_BEFORE = pytest.StashKey[float]()


def cpu_seconds():
    """Those of this process and of the children that it has waited for."""
    return sum(os.times()[:4])


def read(path):
    """The seconds of fixtures and of the test itself, by backend and test. The last line wins."""
    rows = (line.split("\t", 3) for line in Path(path).read_text("utf-8").splitlines())
    return {(backend, test): (float(setup), float(call)) for setup, call, backend, test in rows}


def as_line(backend, test, setup, call):
    return f"{setup:.1f}\t{call:.1f}\t{backend}\t{test}\n"


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    costs = read(TABLE)
    for item in items:
        if BACKEND == "tensorflow" and costs.get((BACKEND, item.nodeid), (0, 0))[1] >= SLOW_FROM:
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # Before a worker reports what it has collected.
def pytest_collection_finish(session):
    """Workers take whole files in this order. With the dearest first, they finish together."""
    if hasattr(session.config, "workerinput"):
        costs, of_file = read(TABLE), collections.Counter()
        for item in session.items:
            unknown = 10 if item.get_closest_marker("slow") else 0.2
            of_file[item.path] += sum(costs.get((BACKEND, item.nodeid), [unknown]))
        session.items.sort(key=lambda item: (-of_file[item.path], item.path))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[_BEFORE] = cpu_seconds()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    start = cpu_seconds()
    result = yield  # A test that fails or skips is not recorded.
    RECORD.parent.mkdir(exist_ok=True)
    with RECORD.open("a", encoding="utf-8") as file:
        file.write(
            as_line(BACKEND, item.nodeid, start - item.stash[_BEFORE], cpu_seconds() - start)
        )
    return result


if __name__ == "__main__":
    costs = {key: seconds for path in sys.argv[1:] for key, seconds in read(path).items()}
    dear = sorted(key for key, seconds in costs.items() if sum(seconds) >= LISTED_FROM)
    TABLE.write_text("".join(as_line(*key, *costs[key]) for key in dear), "utf-8")
