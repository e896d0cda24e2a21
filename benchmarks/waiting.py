"""How long a newcomer waits, beside another checkout of this project, and a Session's memory.

python benchmarks/waiting.py train.en.gz train.de.gz --beside ../earlier-release

Each figure is of a whole process. The other checkout trains the model, so that both can read it.
"""

import argparse
import configparser
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import harness

HERE = Path(__file__).resolve().parents[1]

_FIRST_STEP = """
import os, sys, keras, keras_transformer as kt
tokenizer = kt.Tokenizer(open(sys.argv[1], "rb").read())
model = kt.build_transformer("tiny", tokenizer)
model.compile(kt.Recipe().optimizer())
leave = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: os._exit(0))
model.fit(kt.make_dataset([("A dog runs.", "Ein Hund rennt.")] * 64, tokenizer), callbacks=[leave])
"""


def command(checkout: Path) -> str:
    """What pip would install as `keras-transformer`."""
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(checkout / "setup.cfg")
    module = setup["options.entry_points"]["console_scripts"].split("=")[1].split(":")[0].strip()
    return f"import sys; sys.argv[0] = 'keras-transformer'; import {module} as m; exit(m.main())"


def measured(checkout: Path, code: str, *arguments: str | Path) -> tuple[float, float]:
    """Seconds, and the peak of resident MB."""
    start, words = time.perf_counter(), [sys.executable, "-c", code, *map(str, arguments)]
    settings = {**harness.HALVES, **os.environ, "PYTHONPATH": str(checkout)}
    process = subprocess.Popen(
        words, cwd=checkout, env=settings, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(b"A dog runs.\n")
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed in {checkout}: {words}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def race(checkouts: list[Path], corpus: list[Path], rounds: int, work: Path) -> None:
    run, (source, target) = work / "run", corpus
    files = ("--source", source, "--target", target)
    measured(checkouts[-1], command(checkouts[-1]), "train", *files, "--steps", "1", "--out", run)
    found: dict[str, list[list[tuple[float, float]]]] = defaultdict(lambda: [[], []])
    for _ in range(rounds):
        for at, checkout in enumerate(checkouts):
            export, own = work / f"export-{at}", command(checkout)
            jobs: dict[str, tuple[str, *tuple[str | Path, ...]]] = {
                "The first step of `fit`": (_FIRST_STEP, run / "vocabulary-joint.model"),
                "`export`, verified": (own, "export", run, "--out", export),
                "A line from `translate` on it": (own, "translate", export),
            }
            for name, job in jobs.items():
                found[name][at].append(measured(checkout, *job))
    harness.print_table("tiny", [_row(name, *results) for name, results in found.items()])


def _row(name: str, *results: list[tuple[float, float]]) -> dict[str, str]:
    (ours, our_mb), (theirs, their_mb) = (zip(*each, strict=True) for each in results)
    return {
        "": name,
        "Seconds": harness.spread(ours, ".1f"),
        "The other's": harness.spread(theirs, ".1f"),
        "Ratio": harness.spread(harness.ratios(ours, theirs), ".2f"),
        "Peak MB, and the other's": f"{max(our_mb):,.0f}, {max(their_mb):,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, nargs=2, help="a source and a target file")
    parser.add_argument("--beside", type=Path, required=True, help="the other checkout")
    parser.add_argument("--rounds", type=harness.positive, default=3)
    arguments = parser.parse_args()
    corpus = [path.resolve() for path in arguments.corpus]
    with harness.bench(None) as work:
        race([HERE, arguments.beside.resolve()], corpus, arguments.rounds, work)


if __name__ == "__main__":
    main()
