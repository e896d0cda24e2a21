"""Translate standard input, one line for each line."""

import argparse
import json
import logging
import queue
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_transformer.cli.arguments import add_encoding, add_model
from keras_transformer.cli.translators import open_translator
from keras_transformer.text.corpus.lines import LONGEST_LINE, CutLine, read_lines

_MOST_LINES = 1024
_CHARACTERS_IN_A_PLACE = 4096

log = logging.getLogger("keras_transformer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--jsonl", action="store_true", help="print JSON Lines, with scores")
    parser.add_argument(
        "--n-best", type=int, metavar="N", help="N outputs a line, up to 1,024; implies --jsonl"
    )
    add_encoding(parser)


def run(arguments: argparse.Namespace) -> None:
    translate = open_translator(arguments)
    as_json = arguments.jsonl or arguments.n_best is not None
    # Unbuffered: a thread that waits in a buffered read would hold its lock at exit.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    given = read_lines(stream, "standard input", arguments.encoding, cut=True)
    number = 0
    for lines in as_they_arrive(given):
        for source, found in zip(lines, translate(lines), strict=True):
            number += 1
            if isinstance(source, CutLine) and not found[0].source_cut:
                log.warning(
                    "line %d is too long, and was cut to %d characters", number, LONGEST_LINE
                )
            line = _json(source, found) if as_json else " ".join(found[0].text.splitlines())
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.buffer.flush()


def _json(source: str, found: Sequence[Any]) -> str:
    n_best = [{"text": t.text, "score": t.score, "truncated": t.truncated} for t in found]
    cut = found[0].source_cut or isinstance(source, CutLine)
    record = {"source": source, **n_best[0], "source_cut": cut, "n_best": n_best}
    text = json.dumps(record, ensure_ascii=False)
    # JSON allows these raw, but some readers take them for line ends.
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


def as_they_arrive(lines: Iterable[str]) -> Iterator[list[str]]:
    """Batches of whatever is waiting: large ones from a file, single lines from a person."""
    waiting: queue.Queue[str | Exception | None] = queue.Queue(_MOST_LINES)

    def read() -> None:
        try:
            for line in lines:
                waiting.put(line)
                # A long line takes several places in the queue, which bounds its memory.
                for _ in range(len(line) // _CHARACTERS_IN_A_PLACE):
                    waiting.put(None)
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
