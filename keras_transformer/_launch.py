"""Tells whether this process is the `keras-transformer` command."""

import sys
from pathlib import Path


def started_as_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # What Python leaves there while it imports the package to run.
        return sys.orig_argv[-len(sys.argv)] in ("keras_transformer", "-mkeras_transformer")
    return Path(program).stem == "keras-transformer"
