"""A bias for logits that come from a tied table, which has none."""

from typing import Any

import keras

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.layers.base import register


@register
class LogitBias(keras.Layer):
    """Adds a learned number to each token's logit, as Marian does.

    Takes and returns `[..., vocabulary]`, and passes the mask on.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, logits_shape: Shape) -> None:
        self.bias = self.add_weight(name="bias", shape=logits_shape[-1:], initializer="zeros")

    def call(self, logits: Tensor) -> Tensor:
        return logits + self.bias

    def compute_output_shape(self, logits_shape: Shape) -> Shape:
        return logits_shape
