"""Translate standard input, one line for each line."""

import argparse
import json
import queue
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_transformer.cli.arguments import add_encoding, add_model
from keras_transformer.cli.translators import open_translator
from keras_transformer.text.corpus.lines import read_lines

_MOST_LINES = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--jsonl", action="store_true", help="print JSON Lines, with scores")
    parser.add_argument("--n-best", type=int, metavar="N", help="N outputs a line; implies --jsonl")
    add_encoding(parser)


def run(arguments: argparse.Namespace) -> None:
    translate = open_translator(arguments)
    as_json = arguments.jsonl or arguments.n_best is not None
    # Unbuffered: a thread that waits in a buffered read would hold its lock at exit.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    for lines in as_they_arrive(read_lines(stream, "standard input", arguments.encoding)):
        for source, found in zip(lines, translate(lines), strict=True):
            line = _json(source, found) if as_json else " ".join(found[0].text.splitlines())
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.buffer.flush()


def _json(source: str, found: Sequence[Any]) -> str:
    n_best = [{"text": t.text, "score": t.score, "truncated": t.truncated} for t in found]
    record = {"source": source, **n_best[0], "source_cut": found[0].source_cut, "n_best": n_best}
    text = json.dumps(record, ensure_ascii=False)
    # JSON allows these raw, but some readers take them for line ends.
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


def as_they_arrive(lines: Iterable[str]) -> Iterator[list[str]]:
    """Batches of whatever is waiting: large ones from a file, single lines from a person."""
    waiting: queue.Queue[str | Exception] = queue.Queue(_MOST_LINES)

    def read() -> None:
        try:
            for line in lines:
                waiting.put(line)
            raise EOFError
        except Exception as ending:
            waiting.put(ending)

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [waiting.get()]
        items += [waiting.get() for _ in range(waiting.qsize())]
        if batch := [item for item in items if isinstance(item, str)]:
            yield batch
        if isinstance(items[-1], EOFError):
            return
        if isinstance(items[-1], Exception):
            raise items[-1]
