"""The "Add & Norm" around every sub-layer."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.layers.base import BaseLayer, Dropout, register

NORMALIZATIONS = ("layer", "rms")


@register
class RMSNormalization(BaseLayer):
    """x / sqrt(mean(x^2) + epsilon) times a learned scale, over the last axis, in float32.

    Unlike Keras's layer of this name, it passes the mask on.

    Args:
        epsilon: Keeps the division finite.
    """

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, inputs_shape: Shape) -> None:
        self.scale = self.add_weight(
            name="scale", shape=inputs_shape[-1:], initializer="ones", autocast=False
        )

    def call(self, inputs: Tensor) -> Tensor:
        outputs = ops.rms_normalization(inputs, self.scale, epsilon=self.epsilon)
        return ops.cast(outputs, self.compute_dtype)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


def make_normalization(kind: str, epsilon: float, use_bias: bool, **kwargs: Any) -> keras.Layer:
    if kind == "rms":
        return RMSNormalization(epsilon, **kwargs)
    return keras.layers.LayerNormalization(epsilon=epsilon, center=use_bias, **kwargs)


class Residual(BaseLayer):
    """The two ends of a residual connection: `residual(x, sublayer(residual.enter(x)))`."""

    def __init__(self, norm: keras.Layer, norm_first: bool, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm = norm
        self.norm_first = norm_first
        self.dropout = Dropout(dropout, **self._child("dropout"))

    def build(self, inputs_shape: Shape) -> None:
        self.norm.build(inputs_shape)

    def enter(self, inputs: Tensor) -> Tensor:
        return self._normalize(inputs) if self.norm_first else inputs

    def call(self, inputs: Tensor, update: Tensor, training: bool | None = None) -> Tensor:
        total = inputs + self.dropout(update, training=training)
        return total if self.norm_first else self._normalize(total)

    def _normalize(self, inputs: Tensor) -> Tensor:
        norm = self.norm
        if isinstance(norm, RMSNormalization):
            return norm(inputs)
        return kernels.layer_norm(inputs, norm.gamma, norm.beta, norm.epsilon)
