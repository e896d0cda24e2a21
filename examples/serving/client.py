"""What the REST and gRPC clients share: their flags, and lines in and out in batches."""

import argparse
import itertools
import sys
from collections.abc import Callable

Answers = list[tuple[str, int]]  # Each line's text and status.

STATUSES = {
    2: "it was too long, and only its start was read",
    3: "it is not valid UTF-8",
    4: "it holds a NUL",
    5: "it has an input out of range",
    6: "the request was over its limit: lower --batch-size",
    7: "the model has no answer",
}


class ServerError(Exception):
    """The server refused a request, or did not answer in time."""


def main(translate: Callable[[list[str], str, str, float], Answers], port: int) -> None:
    parser = argparse.ArgumentParser(description="Translates standard input, line for line.")
    parser.add_argument("model", help="the server's name for it, such as en_es")
    parser.add_argument("--server", default=f"127.0.0.1:{port}", metavar="HOST:PORT")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="lines a request")
    parser.add_argument("--timeout", type=float, default=30, metavar="S", help="for each request")
    arguments = parser.parse_args()
    if arguments.batch_size < 1 or not arguments.timeout > 0:
        parser.error("--batch-size and --timeout must be above 0")
    lines = (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in sys.stdin.buffer)
    numbers = itertools.count(1)
    while batch := list(itertools.islice(lines, arguments.batch_size)):
        try:
            answers = translate(batch, arguments.model, arguments.server, arguments.timeout)
        except ServerError as error:
            sys.exit(f"error: {arguments.server}: {error}")
        for (text, status), number in zip(answers, numbers, strict=False):
            _show(text, status, number)


def _show(text: str, status: int, number: int) -> None:
    if status > 1:  # 1 is a blank line, which gets a blank answer.
        print(f"warning: line {number}: {STATUSES.get(status, status)}", file=sys.stderr)
    sys.stdout.buffer.write(f"{' '.join(text.splitlines())}\n".encode())
    sys.stdout.buffer.flush()
