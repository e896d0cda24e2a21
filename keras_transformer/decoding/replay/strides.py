"""By how much a graph shortens its sequences: that turns a limit on positions into frames."""

import math

import keras

from keras_transformer.decoding.replay.graph import Call
from keras_transformer.layers.subsampling import Subsampling

_STRIDED = tuple(
    getattr(keras.layers, f"{kind}{rank}D")
    for kind in ("Conv", "SeparableConv", "DepthwiseConv", "MaxPooling", "AveragePooling")
    for rank in (1, 2)
)


def strides(calls: list[Call]) -> dict[Call, int]:
    """For each call, how many of the input's frames make one position of its output."""
    by_tensor: dict[int, int] = {}
    found = {}
    for call in calls:
        before = by_tensor.get(id(call.inputs[0]), 1) if call.inputs else 1
        found[call] = before * _own_stride(call)
        by_tensor.update(dict.fromkeys(map(id, call.outputs), found[call]))
    return found


def _own_stride(call: Call) -> int:
    """1 for what is not known to shorten time, which can only make a limit too low."""
    layer = call.operation
    if isinstance(layer, Subsampling):
        return layer.stride
    if isinstance(layer, _STRIDED) and layer.data_format == "channels_last":
        return layer.strides[0] if call.inputs[0].shape[1] is None else 1  # Else that is not time.
    if isinstance(layer, keras.layers.Reshape) and layer.target_shape[0] == -1:  # Stacked frames.
        before, after = call.inputs[0].shape[2:], layer.target_shape[1:]
        return max(math.prod(after) // math.prod(before), 1) if all(before) else 1
    return 1
