"""The rows of a request on their way to the model: their ids, and the status of each.

All of it works alike on NumPy arrays in Python and on tensors in an export's graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import tree

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.status import Status


class Ids(NamedTuple):
    """Rows of token ids of unequal lengths."""

    values: Tensor  # [batch, time] of int32. Past a row's length, it may hold anything.
    lengths: Tensor  # [batch] of int32

    @classmethod
    def none(cls, like: Tensor) -> "Ids":
        """An empty row for each entry of `like`."""
        zeros = library_of(like).zeros_like(like, "int32")
        return cls(zeros[:, None][:, :0], zeros)

    @classmethod
    def unpadded(cls, values: Tensor, pad_id: int) -> "Ids":
        """Each row up to its last id that is not padding."""
        xp = library_of(values)
        ends = xp.where(values != pad_id, _columns(values) + 1, 0)
        return cls(values, xp.max(ends, axis=1, initial=0))

    def padded(self, value: int, width: Any = None) -> Tensor:
        """`[batch, width]`; by default as wide as the longest row, and at least 1."""
        xp = library_of(self.values)
        width = xp.max(self.lengths, initial=1) if width is None else width
        values = self.values[:, :width]
        values = xp.pad(values, [[0, 0], [0, width - xp.shape(values)[1]]])
        return xp.where(_columns(values) < self.lengths[:, None], values, value)

    def holds(self, token: int) -> Tensor:
        return library_of(self.values).any(self.padded(-1) == token, axis=1)

    def first(self, count: int) -> "Ids":
        return Ids(self.values[:, :count], library_of(self.values).minimum(self.lengths, count))

    def last(self, count: int) -> "Ids":
        spare = library_of(self.values).maximum(self.lengths - count, 0)
        return self.without_first(spare).first(count)

    def without_first(self, counts: Tensor) -> "Ids":
        xp, values = library_of(self.values), self.padded(0)
        batch, time = xp.shape(values)
        cells = xp.minimum(_columns(values) + counts[:, None], time - 1)
        cells += xp.arange(batch, dtype="int32")[:, None] * time
        return Ids(xp.take(xp.reshape(values, [-1]), cells, axis=0), self.lengths - counts)

    def opened_with(self, opening: Sequence[int]) -> "Ids":
        if not opening:
            return self
        xp = library_of(self.values)
        columns = xp.zeros_like(self.lengths)[:, None] + np.array(opening, "int32")
        return Ids(xp.concatenate([columns, self.values], axis=1), self.lengths + len(opening))

    def closed_with(self, closing: Sequence[int]) -> "Ids":
        xp, ids = library_of(self.values), self
        for token in closing:
            ids = Ids(ids.padded(token, xp.shape(ids.values)[1] + 1), ids.lengths + 1)
        return ids


def rows_at(values: Tensor, places: Tensor) -> Tensor:
    """`ops.take` would spend five more ops on places that might be negative."""
    return np.take(values, places, 0) if library_of(places) is np else kernels.take(values, places)


def _columns(values: Tensor) -> Tensor:
    xp = library_of(values)
    return xp.arange(xp.shape(values)[1], dtype="int32")[None]


class Ledger:
    """Follows one request through its checks: which rows are run, and the status of each.

    A server merges the rows of different clients, so no row may raise an error or change another's
    answer. A bad row is marked here and left out of the model's batch, where it costs nothing.

    Attributes:
        count: The rows that are looked at. Those past the `limit` on rows are not.
        size: How much each row has sent, in tokens. It sets the row's budget of work.
        crowd: Among how many rows the request's floor of work is shared.
    """

    def __init__(self, any_input: Tensor, limit: int, skips_empty: bool = True) -> None:
        self.xp = xp = library_of(any_input)
        self._skips_empty = skips_empty
        self._total = xp.shape(any_input)[0]
        self.count = xp.minimum(self._total, limit)
        self.crowd = xp.maximum(self.count, 1)
        self.size = xp.zeros([self.count], "int32")
        self.status = xp.zeros([self.count], "int32")
        self.wanted = xp.ones([self.count], "bool")

    def note(self, applies: Tensor, status: Status) -> None:
        """Those rows are still run. Of two notes the later one stands, unless one is of a cut."""
        self._mark(applies & (self.status != int(Status.SOURCE_CUT)), status)

    def refuse(self, applies: Tensor, status: Status) -> None:
        """Those rows are not run. Of two refusals, the earlier one stands."""
        self._mark(applies, status)
        self.wanted = self.wanted & ~applies

    def _mark(self, applies: Tensor, status: Status) -> None:
        self.status = self.xp.where(applies & self.wanted, int(status), self.status)

    def skip(self, empty: Tensor) -> None:
        if self._skips_empty:
            self.refuse(empty, Status.EMPTY)

    def ration(self, costs: Tensor, limit: int) -> None:
        """Refuses the rows that come after the request has reached a limit."""
        costs = self.xp.array(costs, "int64") * self.xp.array(self.wanted, "int64")
        self.refuse(self.xp.cumsum(costs, axis=0) > limit, Status.OVER_LIMIT)

    def chosen(self, nest: Any) -> Any:
        """Of each tensor, the rows to run."""
        places = self.xp.nonzero(self.wanted)[0]
        return tree.map_structure(lambda tensor: rows_at(tensor, places), nest)

    def spread(self, values: Tensor, blank: Any = 0, then: Any = lambda values: values) -> Tensor:
        """From a value for each chosen row to one for each row. The others get `blank`.

        `then` converts the values first, and sees the blank once, however many rows need it.
        """
        xp, wanted = self.xp, self.xp.array(self.wanted, "int32")
        widths = [[1, 0]] + [[0, 0]] * (len(values.shape) - 1)
        values = then(xp.pad(values, widths, constant_values=blank))
        return rows_at(values, self._whole(xp.cumsum(wanted, axis=0) * wanted, 0))

    def final_status(self, failed: Tensor, stopped_early: Tensor = False) -> Tensor:
        """For every row, given what happened to the chosen ones."""
        xp, status = self.xp, self._whole(self.status, int(Status.OVER_LIMIT))
        flags = (failed, stopped_early & ~failed)
        failed, stopped_early = (self.spread(flag, False) for flag in flags)
        # A source that was cut says so, even if its search was also stopped.
        stopped_early &= status != int(Status.SOURCE_CUT)
        status = xp.where(stopped_early, int(Status.OVER_BUDGET), status)
        return xp.where(failed, int(Status.NO_ANSWER), status)

    def _whole(self, values: Tensor, beyond: int) -> Tensor:
        return self.xp.pad(values, [[0, self._total - self.count]], constant_values=beyond)
