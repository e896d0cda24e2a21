"""With `TEST_COSTS=FILE`, each test appends the CPU seconds that it took, its children's too."""

import os

import pytest


def cpu_seconds():
    return sum(os.times()[:4])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    before = cpu_seconds()
    try:
        return (yield)
    finally:
        if path := os.environ.get("TEST_COSTS"):
            backend = os.environ.get("KERAS_BACKEND", "tensorflow")
            speed = "slow" if item.get_closest_marker("slow") else "quick"
            with open(path, "a", encoding="utf-8") as file:  # noqa: PTH123
                file.write(f"{cpu_seconds() - before:.2f}\t{backend}\t{speed}\t{item.nodeid}\n")
