"""Metrics per token. `Seq2Seq` weights them so that padding does not count."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend.cross_entropy import cross_entropy
from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers.base import register

__all__ = ["Perplexity", "TokenAccuracy"]


@register
class TokenAccuracy(keras.metrics.Mean):
    """The share of tokens whose label has the highest logit."""

    def __init__(self, name: str = "accuracy", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self._direction = "up"

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        best = ops.cast(ops.top_k(y_pred, 1)[1], "int32")[..., 0]  # Far faster than `argmax`.
        labels = ops.reshape(ops.cast(y_true, "int32"), ops.shape(best))
        super().update_state(ops.cast(ops.equal(best, labels), "float32"), sample_weight)


@register
class Perplexity(keras.metrics.Mean):
    """exp of the mean cross-entropy per token, without label smoothing."""

    def __init__(self, name: str = "perplexity", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self._direction = "down"

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        super().update_state(cross_entropy(y_true, y_pred), sample_weight)

    def result(self) -> Tensor:
        return ops.exp(super().result())
