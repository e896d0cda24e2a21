"""Strict weight assignment: every tensor finds a variable, and every variable a tensor."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import keras
import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.pretrained.tensors import Tensors

_CURE = "The weights and config.json must come from the same model."


class _Slot(NamedTuple):
    variable: keras.Variable
    stored_shape: tuple[int, ...]
    convert: Callable[[np.ndarray], np.ndarray]


class NameTable:
    """Which tensor goes to which variable. It is filled while the graph is built."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._slots: dict[str, _Slot] = {}
        self._redundant: set[str] = set()

    def add(self, name: str, variable: keras.Variable, unused_rows: int = 0) -> None:
        """`unused_rows` are those at the tensor's top that the variable does without."""
        shape = (unused_rows + variable.shape[0], *variable.shape[1:])
        self._slots[name] = _Slot(variable, shape, lambda tensor: tensor[unused_rows:])

    def add_row(self, name: str, variable: keras.Variable) -> None:
        """A vector that is stored as a matrix of one row."""
        self._slots[name] = _Slot(variable, (1, *variable.shape), np.ravel)

    def add_dense(self, name: str, layer: keras.layers.Dense) -> None:
        shape = tuple(reversed(layer.kernel.shape))
        self._slots[f"{name}.weight"] = _Slot(layer.kernel, shape, np.transpose)
        if layer.use_bias:
            self.add(f"{name}.bias", layer.bias)

    def add_norm(self, name: str, layer: keras.Layer) -> None:
        """A scale, and a bias if the layer has one."""
        for suffix, variable in zip(("weight", "bias"), layer.weights, strict=False):
            self.add(f"{name}.{suffix}", variable)

    def add_redundant(self, *names: str) -> None:
        """Tensors that the checkpoint may hold, and that add nothing to the others."""
        self._redundant.update(names)

    def assign(self, model: keras.Model) -> None:
        self._check_complete(model)
        for name, slot in self._slots.items():
            tensor = self.tensors[name]()
            if tensor.shape != slot.stored_shape:
                raise InputError(
                    f"Tensor {name} has shape {tensor.shape}, not {slot.stored_shape}. {_CURE}"
                )
            slot.variable.assign(slot.convert(tensor))

    def _check_complete(self, model: keras.Model) -> None:
        if missing := self._slots.keys() - self.tensors.keys():
            raise InputError(f"The checkpoint lacks {_listed(missing)}. {_CURE}")
        if surplus := self.tensors.keys() - self._slots.keys() - self._redundant:
            raise InputError(f"The model has no place for {_listed(surplus)}. {_CURE}")
        filled = {id(slot.variable) for slot in self._slots.values()}
        if unfilled := [weight.path for weight in model.weights if id(weight) not in filled]:
            raise RuntimeError(f"The name table leaves out {_listed(unfilled)}.")


def _listed(names: Collection[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + more
