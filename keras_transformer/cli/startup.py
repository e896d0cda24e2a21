"""Sets TensorFlow up for a command: tuned for the CPU, and without its chatter."""

import contextlib
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "2",  # Errors still show.
    "TF_CPU_ALLOCATOR_USE_BFC": "1",  # Reuses buffers, in place of faulting in fresh pages.
    "TF_ENABLE_ONEDNN_OPTS": "1",
}
# oneDNN compiles code for each shape of a batch, and every epoch has the same shapes. Each entry
# takes some 300 kB, so other commands, whose input may never end, keep the default of 1,024.
_FOR_TRAINING = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16384"}
# Training and search keep two cores busy with a batch's halves. Sharing out each op as well only
# makes the threads wait for each other.
_ON_TWO_CORES = {"TF_NUM_INTRAOP_THREADS": "1"}

# What TensorFlow writes whatever its log level, and two "errors" that are none: that there is no
# GPU driver, and that oneDNN leaves an op to the ordinary kernel.
_NOISE = (
    rb"[IW]\d{4} |WARNING: All log messages|To enable the following|=== Source Location|external/"
    rb"|E\d{4} .*(cuInit.*(\(303\)|NO_DEVICE)|oneDNN supports)|\s*$"
)
_FILTER = f"""
import os, re, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with its input.
for line in sys.stdin.buffer:
    re.match({_NOISE!r}, line) or os.write(2, line)
"""


def library() -> Any:
    """The public API, imported only now."""
    api = sys.modules["keras_transformer"]
    if not hasattr(api, "__all__"):  # The installed command has put its `__init__.py` off.
        importlib.reload(api)
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "2":
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)
    return api


@contextlib.contextmanager
def tuned_and_quiet(training: bool = False) -> Iterator[None]:
    """The user's own settings stand. With `TF_CPP_MIN_LOG_LEVEL` set, nothing is filtered.

    `python -m keras_transformer` gets here with TensorFlow already imported. That is too late for
    the first lines of chatter and for `TF_ENABLE_ONEDNN_OPTS`, but the rest is read on first use.
    """
    defaults = _DEFAULTS | (_ON_TWO_CORES if _cores() <= 2 else {})
    defaults |= _FOR_TRAINING if training else {}
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        with _filtered_stderr() if "TF_CPP_MIN_LOG_LEVEL" in unset else contextlib.nullcontext():
            yield
    finally:
        for name in unset:
            del os.environ[name]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """The filter is a process of its own, so that it also passes on a fatal error's last words."""
    command = [sys.executable, "-I", "-S", "-c", _FILTER]
    # In a session of its own, it outlives a Ctrl-C.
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
