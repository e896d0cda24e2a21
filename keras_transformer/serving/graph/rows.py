"""Which rows of a request are run, and the status of each.

A server merges the rows of different clients, so no row may raise an error or change another's
answer. A bad row is marked here and left out of the model's batch, where it costs nothing.
"""

from typing import Any

import tensorflow as tf

from keras_transformer.status import Status


class Rows:
    """Follows one request through its checks. Rows past `limit` are never looked at."""

    def __init__(self, any_input: tf.Tensor, limit: int) -> None:
        self._total = tf.shape(any_input)[0]
        self.count = tf.minimum(self._total, limit)
        self._status = tf.zeros([self.count], tf.int32)
        self._wanted = tf.ones([self.count], tf.bool)

    def head(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor[: self.count]

    def note(self, applies: tf.Tensor, status: Status) -> None:
        """Those rows are still run. Of two notes, the later one stands."""
        self._status = tf.where(applies & self._wanted, int(status), self._status)

    def refuse(self, applies: tf.Tensor, status: Status) -> None:
        """Those rows are not run. Of two refusals, the earlier one stands."""
        self.note(applies, status)
        self._wanted &= ~applies

    def ration(self, costs: tf.Tensor, budget: int) -> None:
        """Refuses the rows that come after the budget is spent."""
        spent = tf.cumsum(self.or_blank(tf.cast(costs, tf.int64)))
        self.refuse(spent > budget, Status.OVER_LIMIT)

    def or_blank(self, values: tf.Tensor) -> tf.Tensor:
        """`values`, one for each row, with zero or "" for those refused."""
        return tf.where(self._wanted, values, tf.zeros_like(values))

    def chosen(self, tensors: Any) -> Any:
        """Of each tensor in a structure, the rows to run."""
        places = tf.where(self._wanted)[:, 0]
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, places), tensors)

    def spread(self, outputs: dict[str, tf.Tensor], blanks: dict[str, Any]) -> dict[str, tf.Tensor]:
        """Puts the outputs of the chosen rows back in their places.

        Other rows get their entry in `blanks`, or else zero. A `status` among the outputs, unless
        it is zero, replaces that of the checks.
        """
        beyond = [[0, self._total - self.count]]
        places = tf.pad(self.or_blank(tf.cumsum(tf.cast(self._wanted, tf.int32))), beyond)

        def placed(name: str, values: tf.Tensor) -> tf.Tensor:
            shape = [1, *values.shape[1:]]
            blank = (
                tf.fill(shape, blanks[name]) if name in blanks else tf.zeros(shape, values.dtype)
            )
            return tf.gather(tf.concat([blank, values], axis=0), places)

        spread = {name: placed(name, values) for name, values in outputs.items()}
        before = tf.pad(self._status, beyond, constant_values=int(Status.OVER_LIMIT))
        return {**spread, "status": tf.where(spread["status"] > 0, spread["status"], before)}
