"""Translation speed of our export against CTranslate2, transformers and keras-nlp, on two cores.

python benchmarks/decoding.py runs/multi30k test_2016_flickr.en.gz
python benchmarks/decoding.py t5.keras newstest2019-src.eng.txt --original google-t5/t5-small
python benchmarks/decoding.py t5.keras newstest2019-src.eng.txt --int8 --peers ctranslate2-int8

The corpus is sorted by length and cut into batches, of which an even sample is translated, text
to text. After a pass that is not timed, the contestants take turns. Linux only.
"""

import argparse
import contextlib
import dataclasses
import statistics
from pathlib import Path
from typing import Any

import harness
from contestants.text import Text
from conversions import SEARCH, Conversions, read_sentences
from harness import HALVES, MALLOC, TENSORFLOW, THREADS, Worker, ratios, spread

PEERS = ("ctranslate2", "ctranslate2-int8", "transformers", "keras-nlp")
_SHAPES_ONLY, _OTHER = "keras-nlp, XLA", "the other export"
_THREADING = {"inter": HALVES, "intra": TENSORFLOW}

Batches = list[list[str]]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contestant that has not started yet."""

    factory: str
    settings: dict[str, str]
    arguments: tuple[Any, ...]


def entries(arguments: argparse.Namespace, made: Conversions) -> dict[str, Entry]:
    """Like CTranslate2, our export runs with a thread for each half of a batch, and with both."""
    exports = {"ours, inter 2": (HALVES, {}), "ours, intra 2": (TENSORFLOW, {})}
    if arguments.int8:
        for threads, settings in _THREADING.items():
            exports[f"ours int8, {threads} 2"] = (settings, {"quantization": "int8"})
    if arguments.shortlist:
        exports["ours with a shortlist"] = (HALVES, {"shortlist": arguments.shortlist})
    if arguments.xla:
        exports["ours, XLA"] = (TENSORFLOW, {"xla": True})
    found = {
        name: Entry("export_decoder.Decoder", settings, (made.export(**options), SEARCH))
        for name, (settings, options) in exports.items()
    }
    if arguments.beside:
        for threads, settings in _THREADING.items():
            found[f"{_OTHER}, {threads} 2"] = Entry(
                "export_decoder.Decoder", settings, (arguments.beside, SEARCH)
            )
    facts = made.facts()
    for peer, kind in {"ctranslate2": "float32", "ctranslate2-int8": "int8"}.items():
        for threads in ("intra", "inter") if peer in arguments.peers else ():
            found[f"CTranslate2 {kind}, {threads} {THREADS}"] = Entry(
                "ctranslate2_decoder.Decoder",
                {**MALLOC, "CT2_PACKED_GEMM": "1"},
                (made.ctranslate2(kind), facts, SEARCH, kind, threads),
            )
    if "transformers" in arguments.peers:
        weights = arguments.original or made.transformers()
        found["transformers"] = Entry(
            "transformers_decoder.Decoder", MALLOC, (weights, facts, SEARCH)
        )
    if "keras-nlp" in arguments.peers:
        found[_SHAPES_ONLY] = Entry("keras_nlp_decoder.Decoder", TENSORFLOW, (facts, SEARCH))
    return found


def sample(sentences: list[str], batch_size: int, count: int) -> Batches:
    """About `count` sentences, in batches spread evenly over the sorted corpus."""
    whole = [sentences[at : at + batch_size] for at in range(0, len(sentences), batch_size)]
    wanted = min(max(count // batch_size, 1), len(whole))
    return [whole[(2 * at + 1) * len(whole) // (2 * wanted)] for at in range(wanted)]


def race(
    workers: list[Worker], batches: Batches, text: Text, arguments: argparse.Namespace
) -> None:
    outputs, calls = {}, {}
    steps: list[int] = []
    for worker in workers:
        calls[worker] = ("translate", batches, *([steps] if worker.name == _SHAPES_ONLY else []))
        outputs[worker] = worker.call(*calls[worker])
        steps = steps or [max(text.target_lengths(batch)) for batch in outputs[worker]]
        harness.progress(f"{worker.name} is warm after {worker.seconds:.1f} s")
    seconds = harness.take_turns(calls, arguments.rounds, arguments.seconds)
    flat = {worker: [line for batch in outputs[worker] for line in batch] for worker in workers}
    ours = [worker for worker in workers if worker.name.startswith("ours")]
    count, tokens = len(flat[ours[0]]), sum(text.target_lengths(flat[ours[0]]))
    best = min(ours, key=lambda worker: statistics.median(seconds[worker]))
    harness.print_table(
        f"Batches of {len(batches[0])}: {count} sentences, {tokens} target tokens",
        [_row(worker, best, seconds, flat, tokens) for worker in workers],
    )
    _print_against_best(ours, seconds)


def _row(
    worker: Worker,
    ours: Worker,
    seconds: dict[Worker, list[float]],
    outputs: dict[Worker, list[str]],
    tokens: int,
) -> dict[str, str]:
    own, count = seconds[worker], len(outputs[worker])
    same = sum(a == b for a, b in zip(outputs[worker], outputs[ours], strict=True))
    return {
        "Contestant": worker.name,
        "Tokens a second": spread([tokens / s for s in own]),
        "ms a sentence": f"{1000 * statistics.median(own) / count:.1f}",
        f"Speed of {ours.name} over it": spread(ratios(own, seconds[ours]), ".2f"),
        "Rounds": str(len(own)),
        "Peak MB": f"{worker.peak_mb:,.0f}",
        "First answer, s": f"{worker.first_seconds:.1f}",
        "Same output": "-" if worker.name == _SHAPES_ONLY else f"{same} of {count}",
    }


def _print_against_best(ours: list[Worker], seconds: dict[Worker, list[float]]) -> None:
    rivals = ["CTranslate2 float32", "CTranslate2 int8", _OTHER]
    if any("int8" in worker.name for worker in ours):
        rivals.append("ours,")
    for rival in rivals:
        if engines := [worker for worker in seconds if worker.name.startswith(rival)]:
            best = min(engines, key=lambda worker: statistics.median(seconds[worker]))
            print(f"\nThe fastest of its kind is {best.name}. Speed over it:")
            for worker in ours:
                print(f"  {worker.name}: {spread(ratios(seconds[best], seconds[worker]), '.2f')}")


def run(found: dict[str, Entry], text: Text, arguments: argparse.Namespace) -> None:
    sentences = sorted(read_sentences(arguments.corpus), key=lambda s: len(text.sources([s])[0]))
    large = text.facts["parameters"] > 20e6
    with contextlib.ExitStack() as stack:
        workers = []
        for name, entry in found.items():  # One at a time, since their start is timed.
            workers.append(Worker(name, entry.factory, entry.settings, *entry.arguments))
            stack.enter_context(workers[-1])
            first = sentences[len(sentences) // 2]
            steps = [text.target_lengths([first])] if name == _SHAPES_ONLY else []
            workers[-1].first_call("translate", [[first]], *steps)
        for size in sorted(arguments.batch_size, reverse=True):
            usual = (4 if large else 16) if size == 1 else size * (1 if large else 3)
            race(workers, sample(sentences, size, arguments.sentences or usual), text, arguments)
            # It compiles for each shape, and nearly every single sentence has its own.
            workers = [worker for worker in workers if worker.name != _SHAPES_ONLY]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a run folder or a .keras file")
    parser.add_argument("corpus", type=Path, help="source sentences, one to a line")
    parser.add_argument("--original", help="an imported model's hub name or folder")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--int8", action="store_true", help="also enter an int8 export")
    parser.add_argument(
        "--shortlist",
        type=lambda name: Path(name).resolve(),
        nargs="+",
        metavar="F",
        help="also enter an export with a shortlist from these pairs, or this source and target",
    )
    parser.add_argument(
        "--beside", type=Path, help="also enter this export, such as an earlier release's"
    )
    parser.add_argument("--xla", action="store_true", help="also enter an XLA export")
    parser.add_argument(
        "--batch-size",
        type=harness.positive,
        nargs="+",
        default=[32, 1],
        help="keras-nlp runs only the largest",
    )
    parser.add_argument(
        "--sentences",
        type=harness.positive,
        help="for each batch size; by default 3 batches or 16 single sentences, "
        "and for a model above 20M parameters 1 batch or 4 single sentences",
    )
    harness.add_common_arguments(parser, budget=15)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    print("Decoding options:", ", ".join(f"{name}={value!r}" for name, value in SEARCH.items()))
    print(harness.versions("tensorflow", "ctranslate2", "transformers", "torch", "keras-hub"))
    with harness.bench(arguments.work) as work:
        made = Conversions(arguments.model, work)
        found = entries(arguments, made)
        made.make()
        if not arguments.prepare:
            run(found, Text(made.facts()), arguments)


if __name__ == "__main__":
    main()
