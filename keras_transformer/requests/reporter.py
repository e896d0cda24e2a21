"""Puts a reply's status into words. It needs no Keras, so that an export's callers can use it."""

import collections
import inspect
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from keras_transformer.errors import DataWarning
from keras_transformer.status import REMARKS, Reply, Status

_TRUNCATED = "truncated: the output was cut at its length cap (raise `max_length`)"


class Reporter(NamedTuple):
    """Says what a reply lost, in the same words for models, exports and the command."""

    tokens: int | None = None  # The limit on a source, if it is known.
    splits: bool = False  # Whether that holds for each sentence.
    seconds: float | None = None  # The limit on a recording, for a model that hears.

    def remarks(self, reply: Reply) -> list[str]:
        """Each goes on from "the text was". A blank answer to a blank text needs none."""
        status, remarks = reply.status, []
        if status == Status.SOURCE_CUT:
            remarks.append(self._cut())
        elif status == Status.EMPTY:
            remarks += ["empty"] if self.seconds else []
        elif status != Status.OK:
            remarks.append(REMARKS.get(status, f"given the status {status:d}"))
        if status != Status.OVER_BUDGET and any(x.truncated for x in reply.translations[:1]):
            remarks.append(_TRUNCATED)
        return remarks

    def _cut(self) -> str:
        if self.seconds:
            return f"cut to {self.seconds:g} s"
        if self.splits:
            return f"cut: too long, or with a sentence of over {self.tokens} tokens"
        return f"cut to {self.tokens} tokens (`max_source_length`)" if self.tokens else "cut short"

    def warn(self, replies: Iterable[Reply]) -> None:
        """One `DataWarning` for each remark, with the first rows that it applies to."""
        rows = collections.defaultdict(list)
        for at, reply in enumerate(replies):
            for remark in self.remarks(reply):
                rows[remark].append(at)
        noun = "recording" if self.seconds else "text"
        for remark, places in rows.items():
            shown = ", ".join(map(str, places[:5])) + (", ..." if len(places) > 5 else "")
            message = f"{len(places)} {noun}(s) {remark}: index {shown}."
            warnings.warn(message, DataWarning, _callers_level())


def _callers_level() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("keras_transformer."):
        frame, level = frame.f_back, level + 1
    return level
