"""Print a line of text for each WAV file."""

import argparse
import sys
from pathlib import Path

from keras_transformer.cli.arguments import add_model, add_speech
from keras_transformer.cli.translators import open_answers, report
from keras_transformer.errors import InputError
from keras_transformer.speech.recordings import MOST_BYTES, Recording
from keras_transformer.status import Status

_AT_ONCE = 2  # Each keeps a core busy, and more would only hold their lines back.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("recordings", nargs="+", metavar="WAV", help="- is standard input")
    add_speech(parser)


def run(arguments: argparse.Namespace) -> None:
    names, unread = arguments.recordings, 0
    recordings = list(map(_recording, names))  # A wrong name is told before the model is loaded.
    answer, reporter = open_answers(arguments, hears=True)
    for first in range(0, len(names), _AT_ONCE):
        replies = answer(recordings[first : first + _AT_ONCE], first)
        for name, reply in zip(names[first:], replies, strict=False):
            report(name, reply, reporter)
            unread += reply.status == Status.BAD_AUDIO
            line = " ".join(reply.translations[0].text.splitlines())
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.buffer.flush()
    if unread:
        raise InputError(f"{unread} of {len(names)} files could not be read, and got blank lines.")


def _recording(name: str) -> Recording:
    if name == "-":
        return sys.stdin.buffer.read(MOST_BYTES + 1)
    path = Path(name).expanduser()
    if path.is_dir() or not path.exists():
        raise InputError(f"There is no file at {name}.")
    return path
