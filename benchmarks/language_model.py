"""An imported Llama's export against transformers and CTranslate2: one request at a time, greedy.

python benchmarks/language_model.py newstest2019-src.eng.txt --work /tmp/llama

Each prompt is made of a line of the file: in turn, its first half, and a chat turn that asks about
it. After a pass that is not timed, the contestants take turns on two cores. Linux only.
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import harness
from harness import MALLOC, TENSORFLOW, Worker, ratios, spread

_CHAT = "<|im_start|>user\nExplain this: {}<|im_end|>\n<|im_start|>assistant\n"
_REFERENCE = "transformers"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="sentences, one a line")
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=harness.positive, default=4, help="prompts")
    parser.add_argument("--tokens", type=harness.positive, default=32, help="the most to write")
    parser.add_argument("--int8", action="store_true", help="also our and CTranslate2's int8")
    parser.add_argument("--agreement", action="store_true", help="compare texts, and time nothing")
    harness.add_common_arguments(parser, budget=15)
    return parser.parse_args()


def prompts_from(path: Path, count: int) -> list[str]:
    lines = [line for line in path.read_text("utf-8").splitlines() if line.strip()]
    chosen = lines[:: max(len(lines) // count, 1)][:count]
    halves = (" ".join(words[: len(words) // 2 + 1]) for words in map(str.split, chosen))
    both = zip(halves, map(_CHAT.format, chosen), strict=True)
    return [forms[at % 2] for at, forms in enumerate(both)]


def entries(arguments: argparse.Namespace, work: Path) -> dict[str, tuple[Any, ...]]:
    """Each contestant's class, settings and arguments. Makes the conversions that are missing."""
    name, tokens = arguments.checkpoint, arguments.tokens

    def made(form: str, *settings: Any) -> Path:
        sources = harness.package_files() if form == "export" else []
        if not (path := harness.cache_path(work, form, sources, name, settings)).exists():
            harness.progress(f"Making {path}")
            with Worker(form, "language_models.Converter", TENSORFLOW, name) as converter:
                converter.call("make", form, path, *settings)
        return path

    found: dict[str, tuple[Any, ...]] = {_REFERENCE: ("Transformers", MALLOC, name, tokens)}
    for kind in ["float32", *["int8"] * arguments.int8]:
        export = made("export", tokens, None if kind == "float32" else kind)
        found[f"ours, {kind}"] = ("Export", TENSORFLOW, export)
        found[f"CTranslate2, {kind}"] = (
            "CTranslate2",
            MALLOC,
            name,
            tokens,
            made("ctranslate2"),
            kind,
        )
    return found


def race(workers: list[Worker], prompts: list[str], arguments: argparse.Namespace) -> None:
    texts = {worker: worker.first_call("write", prompts) for worker in workers}
    reference = workers[0]
    same = {worker: sum(map(str.__eq__, texts[worker], texts[reference])) for worker in workers}
    if arguments.agreement:
        rows = [{"": worker.name, "Same text": str(same[worker])} for worker in workers]
        harness.print_table(f"Of {len(prompts)} prompts", rows)
        return
    calls = dict.fromkeys(workers, ("write", prompts))
    seconds = harness.take_turns(calls, arguments.rounds, arguments.seconds)
    rows = [
        {
            "": worker.name,
            "ms a request": spread([1000 * x / len(prompts) for x in seconds[worker]]),
            f"Speed over {_REFERENCE}": spread(ratios(seconds[reference], seconds[worker]), ".2f"),
            "Same text": f"{same[worker]} of {len(prompts)}",
            "Peak MB": f"{worker.peak_mb:,.0f}",
        }
        for worker in workers
    ]
    harness.print_table(f"{arguments.checkpoint}, up to {arguments.tokens} tokens", rows)
    print(f"\n{harness.versions('tensorflow', 'torch', 'transformers', 'ctranslate2')}")


def main() -> None:
    arguments = parse_arguments()
    with harness.bench(arguments.work) as work, contextlib.ExitStack() as stack:
        found = entries(arguments, work)
        if not arguments.prepare:
            workers = [
                stack.enter_context(Worker(name, f"language_models.{kind}", *rest))
                for name, (kind, *rest) in found.items()
            ]
            race(workers, prompts_from(arguments.text, arguments.count), arguments)


if __name__ == "__main__":
    main()
