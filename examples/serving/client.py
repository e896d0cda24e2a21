"""What the REST and gRPC clients share: their flags, and lines in and out in batches."""

import argparse
import itertools
import sys
from collections.abc import Callable
from typing import Any

Columns = dict[str, list[Any]]  # Each input or output, with an entry for each row.
Predict = Callable[[str, Columns, argparse.Namespace], Columns]

STATUSES = {
    2: "it was too long, and only a part of it was read",
    3: "it is not valid UTF-8",
    4: "it holds a NUL",
    5: "it has an input out of range",
    6: "the request was over its limit: lower --batch-size",
    7: "the model has no answer",
    8: "it asked for more work than the export allows, and was cut short",
    9: "some of it is outside the model's vocabulary",
    13: "a number, tag or term may be out of its place",
}
TRUNCATED = "its output is truncated: it was cut at its length cap"


class ServerError(Exception):
    """The server refused a request, or did not answer in time."""


def main(predict: Predict, port: int) -> None:
    flags = _flags(port)
    lines = (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in sys.stdin.buffer)
    numbers, ask = itertools.count(1), _ask_in_ids if flags.width else _ask_in_text
    # No request is ever empty: the server's batcher would never answer it.
    while batch := list(itertools.islice(lines, flags.batch_size)):
        try:
            outputs, answer = ask(predict, batch, flags)
            rows = zip(outputs, answer["status"], answer["truncated"], strict=True)
        except ServerError as error:
            sys.exit(f"error: {flags.server}: {error}")
        except KeyError as name:
            sys.exit(f"error: {flags.server}: this export's answer has no {name}")
        for row in rows:
            _show(next(numbers), *row)


def _flags(port: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Translates standard input, line for line.")
    parser.add_argument("model", help="the server's name for it, such as en_es")
    parser.add_argument("--server", default=f"127.0.0.1:{port}", metavar="HOST:PORT")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="lines a request")
    parser.add_argument("--timeout", type=float, default=30, metavar="S", help="for each request")
    ids = parser.add_argument_group("lines of token ids, for the `tokens` signature")
    ids.add_argument("--width", type=int, default=0, metavar="N", help="the same in all clients")
    ids.add_argument("--pad-id", type=int, default=0, metavar="N", help="see the model card")
    flags = parser.parse_args()
    if flags.batch_size < 1 or flags.width < 0 or not flags.timeout > 0:
        parser.error("--batch-size, --width and --timeout must be above 0")
    return flags


def _ask_in_text(predict: Predict, lines: list[str], flags: argparse.Namespace) -> tuple[Any, Any]:
    answer = predict("serving_default", {"text": lines}, flags)
    return answer["text"], answer


def _ask_in_ids(predict: Predict, lines: list[str], flags: argparse.Namespace) -> tuple[Any, Any]:
    """The server merges different clients' rows, and fails them all unless they are as wide."""
    rows = [_ids(line, flags.width) for line in lines]
    padded = [row + [flags.pad_id] * (flags.width - len(row)) for row in rows]
    answer = predict("tokens", {"source": padded, "length": list(map(len, rows))}, flags)
    outputs = [" ".join(str(t) for t in row if t != flags.pad_id) for row in answer["tokens"]]
    return outputs, answer


def _ids(line: str, width: int) -> list[int]:
    words = line.split()
    if len(words) > width or not all(word.isdecimal() and len(word) < 10 for word in words):
        sys.exit(f"error: a line must hold at most {width} token ids. Received: {line[:60]!r}")
    return list(map(int, words))


def _show(number: int, text: str, status: int, truncated: bool) -> None:
    if status > 1:  # 1 is a blank line, which gets a blank answer.
        why = STATUSES.get(status, f"it has the status {status}")
        print(f"warning: line {number}: {why}", file=sys.stderr)
    if truncated:  # This comes with status 0 too.
        print(f"warning: line {number}: {TRUNCATED}", file=sys.stderr)
    sys.stdout.buffer.write(f"{' '.join(text.splitlines())}\n".encode())
    sys.stdout.buffer.flush()
