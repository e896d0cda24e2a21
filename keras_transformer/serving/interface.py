"""What an export's signatures take and return, and the check of a request against them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.serving.protos import read_saved_model
from keras_transformer.serving.session import DTYPES

__all__: list[str] = []


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, Any]  # Each one's `TensorInfo`.
    outputs: dict[str, str]  # Each one's tensor in the graph.

    def feeds(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A checked array for each of the graph's input tensors."""
        if set(given) != set(self.inputs):
            raise InputError(
                f"`{self.name}` takes {sorted(self.inputs)}. Received: {sorted(given)}"
            )
        arrays = {name: _array(name, given[name], info) for name, info in self.inputs.items()}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"Every input needs one row per sentence. Received: {counts}")
        return {self.inputs[name].name: array for name, array in arrays.items()}


def read_signatures(folder: Path) -> dict[str, Signature]:
    return {
        entry.key: Signature(
            entry.key,
            {item.key: item.value for item in entry.value.inputs},
            dict(sorted((item.key, item.value.name) for item in entry.value.outputs)),
        )
        for entry in read_saved_model(folder).meta_graphs[0].signature_def
        if not entry.key.startswith("__")  # The loader's own.
    }


def _array(name: str, given: Any, info: Any) -> np.ndarray:
    dtype, shape = DTYPES[info.dtype], [dim.size for dim in info.tensor_shape.dim]
    try:
        array = _strings(given) if dtype.hasobject else _numbers(given, dtype)
        if all(size in (-1, actual) for size, actual in zip(shape, array.shape, strict=True)):
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    kind = "strings" if dtype.hasobject else dtype.name
    sizes = ", ".join(["batch", *("any" if size < 0 else str(size) for size in shape[1:])])
    raise InputError(f"`{name}` must be {kind} of shape [{sizes}]. Received: {given!r:.60}")


def _strings(given: Any) -> np.ndarray:
    if isinstance(given, str | bytes) or not all(isinstance(x, str | bytes) for x in given):
        raise TypeError
    # A lone surrogate goes on as the invalid UTF-8 that it is. NumPy's own type would drop NULs.
    encoded = [x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in given]
    return np.array(encoded, object)


def _numbers(given: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise ValueError
    return converted
