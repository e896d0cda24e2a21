"""Keras's own step as two programs: the gradients, and the update.

JAX compiles the first for each shape of a batch. The second knows no batch, so it is compiled once.
"""

from collections.abc import Callable
from typing import Any

import jax
import keras


class SplitSteps:
    """A mixin for a model. One with a `train_step` of its own is left to Keras."""

    def make_train_function(self: Any, force: bool = False) -> None:
        if self.train_function is not None and not force:
            return
        compiles = self.jit_compile and not self.run_eagerly
        is_stock = getattr(self.train_step, "__func__", None) is keras.Model.train_step
        is_plain = keras.distribution.distribution() is None and not keras.config.is_nnx_enabled()
        if compiles and is_stock and is_plain:
            self.train_function = self._make_function(_split_step(self))
        else:
            super().make_train_function(force)  # type: ignore[misc]


def _split_step(model: keras.Model) -> Callable[[Any, Any], Any]:
    optimizer = model.optimizer

    def up_to_the_update(weights: Any, slots: Any, rest: Any, data: Any) -> Any:
        vars(optimizer)["stateless_apply"] = lambda _, gradients, __: (gradients, None)
        try:
            return model.train_step((weights, rest[0], slots, rest[1]), data)
        finally:
            del vars(optimizer)["stateless_apply"]

    differentiate = jax.jit(up_to_the_update, donate_argnums=2)
    update = jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2))

    def step(state: Any, data: Any) -> Any:
        weights, others, slots, metrics = state
        logs, state = differentiate(weights, slots, (others, metrics), data)
        gradients, others, _, metrics = state
        weights, slots = update(slots, gradients, weights)
        return logs, (weights, others, slots, metrics)

    return step
