"""Keras's own step as two programs: the gradients, and the update.

JAX compiles the first for each shape of a batch. The second knows no batch, so it is compiled once.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

_ORTHOGONALIZE = "zeropower_via_newtonschulz5"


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
        with _replaced(optimizer, "stateless_apply", lambda _, gradients, __: (gradients, None)):
            return model.train_step((weights, rest[0], slots, rest[1]), data)

    differentiate = jax.jit(up_to_the_update, donate_argnums=2)
    update = jax.jit(lambda *state: _updated(optimizer, *state), donate_argnums=(0, 2))

    def step(state: Any, data: Any) -> Any:
        weights, others, slots, metrics = state
        logs, state = differentiate(weights, slots, (others, metrics), data)
        gradients, others, _, metrics = state
        weights, slots = update(slots, gradients, weights)
        return logs, (weights, others, slots, metrics)

    return step


def _updated(optimizer: Any, *state: Any) -> Any:
    """Muon's matrices of one shape are worked on together, since a GPU is slow to start each op."""
    if type(optimizer) is not keras.optimizers.Muon or optimizer.gradient_accumulation_steps:
        return optimizer.stateless_apply(*state)
    by_shape = collections.defaultdict(list)

    def note(matrix: Any, steps: int) -> Any:
        by_shape[matrix.shape].append(matrix)
        return matrix

    with _replaced(optimizer, _ORTHOGONALIZE, note):
        optimizer.stateless_apply(*state)  # The compiler drops all of this but those matrices.
    each = jax.vmap(lambda matrix: getattr(optimizer, _ORTHOGONALIZE)(matrix, optimizer.ns_steps))
    done = {shape: iter(each(jax.numpy.stack(group))) for shape, group in by_shape.items()}
    with _replaced(optimizer, _ORTHOGONALIZE, lambda matrix, steps: next(done[matrix.shape])):
        return optimizer.stateless_apply(*state)


@contextlib.contextmanager
def _replaced(optimizer: Any, method: str, function: Callable[..., Any]) -> Iterator[None]:
    vars(optimizer)[method] = function
    try:
        yield
    finally:
        del vars(optimizer)[method]
