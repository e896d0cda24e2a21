"""A checkpoint's tensors by name, whatever files and precision hold them."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.pretrained.checkpoint import Checkpoint, first_line, from_extra

# Each is read as float32 when it is called for, so that only one is in memory at a time.
Tensors = dict[str, Callable[[], np.ndarray]]


def open_tensors(checkpoint: Checkpoint) -> Tensors:
    formats = {"model.safetensors": _open_safetensors, "pytorch_model.bin": _open_pickle}
    for file, open_shard in formats.items():
        if shards := _shards(checkpoint, file):
            return {name: read for shard in shards for name, read in open_shard(shard).items()}
    raise InputError(f"{checkpoint.name} has no weights: it needs {' or '.join(formats)}.")


def _shards(checkpoint: Checkpoint, file: str) -> list[Path]:
    """`file` itself, or the parts that its index lists; empty if there is neither."""
    checkpoint.fetch([file])
    if checkpoint.has(file):
        return [checkpoint.path(file)]
    if not checkpoint.has(index := f"{file}.index.json"):
        return []
    shards = sorted(set(checkpoint.settings(index)["weight_map"].values()))
    for shard in shards:
        if Path(shard).name != shard:
            raise InputError(f"{index} lists {shard}. Shards must lie beside their index.")
    checkpoint.fetch(shards)
    return [checkpoint.path(shard) for shard in shards]


def _open_safetensors(path: Path) -> Tensors:
    safetensors = from_extra("safetensors")

    def read(name: str) -> np.ndarray:
        # Opened anew each time: pages that stay mapped would be a second copy of the weights.
        with safetensors.safe_open(path, "numpy") as file:
            if (dtype := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise _quantized(name, dtype)
            return file.get_tensor(name).astype("float32", copy=False)

    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Download it again.") from None
    return {name: functools.partial(read, name) for name in names}


def _open_pickle(path: Path) -> Tensors:
    try:
        import torch
    except ImportError:
        raise InputError(
            f"The weights are only in {path.name}, and reading that needs PyTorch: "
            "run `pip install torch`, or convert them to model.safetensors."
        ) from None

    def read(name: str) -> np.ndarray:
        if not state[name].is_floating_point() or state[name].element_size() < 2:
            raise _quantized(name, state[name].dtype)
        return state[name].detach().float().numpy()

    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # Damage surfaces as almost any kind of error.
        state = None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(
            f"{path} is damaged, or holds more than tensors, and no code in it is ever run. "
            "Download it again, or convert it to model.safetensors."
        )
    return {name: functools.partial(read, name) for name in state}


def _quantized(name: str, dtype: object) -> InputError:
    return InputError(f"Tensor {name} is {dtype}. Import the checkpoint that is not quantized.")
