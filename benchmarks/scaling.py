"""How time and peak memory grow at ten times the batch and ten times the length, on two cores.

python benchmarks/scaling.py runs/multi30k test_2016_flickr.en.gz

The export reads and writes an exact number of tokens: its source is cut to that length, and it may
not end sooner. Two more exports are free to end, and differ only in `max_length`. Training uses
random ids with no padding. Each case has a process of its own, and they take turns. Linux only.
"""

import argparse
import contextlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import harness
from conversions import SEARCH, Conversions, read_sentences
from harness import HALVES, Worker, ratios, spread

FACTOR = 10
_SENTENCES_IN_A_REQUEST, _ROWS_IN_TRAINING = 32, 16


class Case(NamedTuple):
    name: str
    factory: str
    arguments: tuple[Any, ...]
    smallest: tuple[Any, ...]  # A call that loads everything and works on next to nothing.
    timed: tuple[Any, ...]


def sizes(rows: int, length: int) -> list[tuple[int, int]]:
    return [(rows, length), (FACTOR * rows, length), (rows, FACTOR * length)]


def export_case(name: str, path: Path, texts: list[str]) -> Case:
    factory = "export_decoder.Decoder"
    return Case(name, factory, (path, SEARCH), ("translate", [texts[:1]]), ("translate", [texts]))


def export_cases(made: Conversions, sentences: list[str], length: int) -> list[Case]:
    words = itertools.cycle(" ".join(sentences).split())  # A word is at least one token.
    cases = []
    for rows, tokens in sizes(_SENTENCES_IN_A_REQUEST, length):
        path = made.export(max_source_length=tokens, min_length=tokens, max_length=tokens)
        texts = [" ".join(itertools.islice(words, tokens)) for _ in range(rows)]
        cases.append(export_case(f"{rows} x {tokens} tokens", path, texts))
    return cases


def cap_cases(made: Conversions, sentences: list[str], cap: int) -> list[Case]:
    texts = sentences[:_SENTENCES_IN_A_REQUEST]
    return [
        export_case(f"max_length={limit}", made.export(max_length=limit), texts)
        for limit in (cap, FACTOR * cap)
    ]


def training_cases(model: Path, length: int) -> list[Case]:
    return [
        Case(
            f"{rows} x {tokens} tokens",
            "own_trainer.RandomTrainer",
            (model.resolve(),),
            ("train", 1, 2, 1),
            ("train", rows, tokens, 3),
        )
        for rows, tokens in sizes(_ROWS_IN_TRAINING, length)
    ]


def race(title: str, cases: list[Case], arguments: argparse.Namespace) -> list[Any]:
    """Prints each case against the first, and returns their results."""
    with contextlib.ExitStack() as stack:
        workers = {
            stack.enter_context(Worker(case.name, case.factory, HALVES, *case.arguments)): case
            for case in cases
        }
        _side_by_side({worker: case.smallest for worker, case in workers.items()})
        loaded = {worker: worker.peak_mb for worker in workers}
        calls = {worker: case.timed for worker, case in workers.items()}
        results = _side_by_side(calls)
        seconds = harness.take_turns(calls, arguments.rounds, arguments.seconds)
    first = next(iter(seconds.values()))
    rows = [
        {
            "Case": worker.name,
            "Seconds": spread(own, ".2f"),
            "Times the first": spread(ratios(own, first), ".2f"),
            "Peak MB": f"{worker.peak_mb:,.0f}",
            "Of that, above the smallest call": f"{worker.peak_mb - loaded[worker]:,.0f}",
        }
        for worker, own in seconds.items()
    ]
    harness.print_table(title, rows)
    return results


def _side_by_side(calls: dict[Worker, tuple[Any, ...]]) -> list[Any]:
    for worker, call in calls.items():
        worker.send(*call)
    return [worker.receive() for worker in calls]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, parts = parser.add_argument, ("export", "cap", "training")
    add("model", type=Path, help="a run folder or a .keras file")
    add("corpus", type=Path, help="source sentences, one to a line")
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--length", type=harness.positive, default=20, help="the shorter length")
    add("--cap", type=harness.positive, default=64, help="the lower max_length")
    harness.add_common_arguments(parser, budget=10)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sentences, parts = read_sentences(arguments.corpus), arguments.parts
    with harness.bench(arguments.work) as work:
        made = Conversions(arguments.model, work)
        exact = export_cases(made, sentences, arguments.length) if "export" in parts else []
        capped = cap_cases(made, sentences, arguments.cap) if "cap" in parts else []
        made.make(workers=harness.THREADS)
        if arguments.prepare:
            return
        if exact:
            race("The export: one request", exact, arguments)
        if capped:
            (low,), (high,) = race("The export: length allowed, not reached", capped, arguments)
            same = sum(a == b for a, b in zip(low, high, strict=True))
            print(f"\nThe two give the same output for {same} of {len(low)} sentences.")
        if "training" in parts:
            cases = training_cases(arguments.model, arguments.length)
            race("Training: three steps", cases, arguments)


if __name__ == "__main__":
    main()
