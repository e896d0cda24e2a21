"""Imports the library with TensorFlow tuned, and without its start-up noise."""

import contextlib
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

__all__: list[str] = []

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "2",  # Errors still show.
    "TF_CPU_ALLOCATOR_USE_BFC": "1",  # Reuses buffers, in place of faulting in fresh pages.
    "TF_ENABLE_ONEDNN_OPTS": "1",
}

# Lines that TensorFlow writes whatever its log level, and its complaint of a missing GPU driver.
_NOISE = (
    r"[IW]\d{4} |WARNING: All log messages|To enable the following|=== Source Location|external/"
    r"|E\d{4} .*cuInit.*(\(303\)|NO_DEVICE)|\s*$"
)
_FILTER = (
    f"import re,sys; sys.stderr.writelines(l for l in sys.stdin if not re.match({_NOISE!r},l))"
)


def library() -> Any:
    """The public API. With `TF_CPP_MIN_LOG_LEVEL` set by the user, nothing is filtered."""
    if "keras" in sys.modules:
        return importlib.import_module("keras_transformer._api")
    quiet = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    with _filtered_stderr() if quiet else contextlib.nullcontext():
        api = importlib.import_module("keras_transformer._api")
        if tf := sys.modules.get("tensorflow"):
            tf.config.list_physical_devices()  # Looks for a GPU driver.
    for name in ("tensorflow", "absl") if quiet else ():
        logging.getLogger(name).setLevel(logging.ERROR)
    return api


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """The filter is a process of its own, so that it also passes on a fatal error's last words."""
    command = [sys.executable, "-I", "-S", "-c", _FILTER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sieve:
        assert sieve.stdin is not None
        original = os.dup(2)
        os.dup2(sieve.stdin.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
