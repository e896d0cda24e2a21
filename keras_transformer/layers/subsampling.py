"""Shortens a long sequence, such as speech, before an encoder attends over it."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_choice, check_positive
from keras_transformer.layers.base import BaseLayer, register, sequence_width
from keras_transformer.layers.feed_forward import (
    Activation,
    deserialize_activation,
    resolve_activation,
)
from keras_transformer.layers.protocol import Decoding, LayerStep, NotCacheable

_KINDS = ("conv", "average", "max")


@register
class Subsampling(BaseLayer):
    """Gives one vector for every `stride` positions, and shortens the mask with them.

    Keras's strided convolutions and pooling drop the mask and read the padding, and with
    `padding="same"` their windows shift with the batch's length. Here a row gives the same result
    however much padding follows it.

    Args:
        stride: The factor by which the length shrinks.
        kind: `"conv"` is a convolution, centred on every `stride`-th position. `"average"` and
            `"max"` pool the real positions in each run of `stride`.
        filters: Width of the convolution's output. By default, the input's.
        kernel_size: The convolution's window. By default `2 * stride - 1`, which skips nothing.
        activation: A Keras activation or its name, applied to the result.

    Takes `[batch, time, width]` with its mask, as from `keras.layers.Masking`, and returns
    `[batch, ceil(time / stride), filters or width]`.
    """

    def __init__(
        self,
        stride: int = 2,
        kind: str = "conv",
        *,
        filters: int | None = None,
        kernel_size: int | None = None,
        activation: Activation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(stride=stride, filters=filters, kernel_size=kernel_size)
        check_choice("kind", kind, _KINDS)
        if kind != "conv" and (filters or kernel_size):
            raise InputError(f"`filters` and `kernel_size` need kind='conv'. Received: {kind!r}")
        self.stride = stride
        self.kind = kind
        self.filters = filters
        self.kernel_size = kernel_size
        self.activation = activation and deserialize_activation(activation)
        self._activate, gated = resolve_activation(self.activation or "linear")
        if gated:
            raise InputError(f"`activation` cannot be a gated one here. Received: {activation!r}")

    def build(self, inputs_shape: Shape) -> None:
        self._width = sequence_width("inputs", inputs_shape)
        if self.kind == "conv":
            self._window = self.kernel_size or 2 * self.stride - 1
            self.convolution = keras.layers.Conv1D(
                self.filters or self._width,
                self._window,
                self.stride,
                data_format="channels_last",
                **self._child("convolution"),
            )
            self.convolution.build((None, None, self._width))

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        sequence_width("inputs", inputs.shape, self._width)
        real = ops.ones_like(inputs[:, :, 0], "bool") if mask is None else ops.cast(mask, "bool")
        shorten = self._convolve if self.kind == "conv" else self._pool
        return self._activate(shorten(inputs, real))

    def _convolve(self, inputs: Tensor, real: Tensor) -> Tensor:
        before = (self._window - 1) // 2
        zeroed = ops.where(real[:, :, None], inputs, ops.zeros_like(inputs))
        padded, layer = _pad_time(zeroed, before, self._window - 1 - before), self.convolution
        sums = layer.convolution_op(padded, layer.kernel)
        # For a batch of no rows, oneDNN returns the input's shape.
        batch, time, _ = ops.shape(inputs)
        return ops.reshape(sums, (batch, (time - 1) // self.stride + 1, layer.filters)) + layer.bias

    def _pool(self, inputs: Tensor, real: Tensor) -> Tensor:
        pool, ignored = (ops.max_pool, -1e38) if self.kind == "max" else (ops.average_pool, 0.0)
        x = ops.where(real[:, :, None], ops.cast(inputs, "float32"), ignored)
        pooled, share = self._over_runs(pool, x, ignored), self._real_share(real)
        if self.kind == "average":
            pooled /= ops.maximum(share, 1 / self.stride)
        return ops.cast(ops.where(share > 0, pooled, 0.0), self.compute_dtype)

    def _over_runs(self, pool: Any, x: Tensor, filler: float) -> Tensor:
        """Pools each run of `stride` positions. `filler` completes the last."""
        padded = _pad_time(x, 0, self.stride - 1, filler)
        return pool(padded, self.stride, self.stride, data_format="channels_last")

    def _real_share(self, real: Tensor) -> Tensor:
        """`[batch, runs, 1]`: how much of each run is not padding."""
        return self._over_runs(ops.average_pool, ops.expand_dims(ops.cast(real, "float32"), 2), 0.0)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> Tensor:
        if previous_mask is None:
            return None
        return ops.any(ops.greater(self._real_share(previous_mask), 0), axis=2)

    def start_decoding(self, decoding: Decoding, inputs: Tensor) -> tuple[LayerStep, Any]:
        raise NotCacheable("it changes the length, so it belongs on the source's side")

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        width = sequence_width("inputs", inputs_shape, self._width if self.built else None)
        batch, time, _ = inputs_shape
        return (batch, time and -(-time // self.stride), self.filters or width)


def _pad_time(x: Tensor, before: int, after: int, filler: float = 0) -> Tensor:
    return ops.pad(x, [(0, 0), (before, after), (0, 0)], constant_values=filler or None)
