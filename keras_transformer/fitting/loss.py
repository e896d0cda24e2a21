"""Losses that are a mean over real tokens.

Weights come from the labels, not from a Keras mask, which JAX's `fit` loses on the way.
"""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend.cross_entropy import cross_entropy
from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError, check_rates
from keras_transformer.layers.base import register


def token_weights(labels: Tensor, sample_weight: Tensor, *ignored_ids: int) -> Tensor:
    """`[batch, time]`: zero at ignored labels, elsewhere 1 or the row's or token's weight."""
    labels = ops.cast(labels, "int32")
    labels = labels[:, :, 0] if len(labels.shape) == 3 else labels
    weights = ops.ones_like(labels, "float32")
    for ignored in ignored_ids:
        weights *= ops.cast(ops.not_equal(labels, ignored), "float32")
    if sample_weight is None:
        return weights
    sample_weight = ops.cast(sample_weight, "float32")
    return weights * (sample_weight[:, None] if len(sample_weight.shape) == 1 else sample_weight)


class PerTokenLoss(keras.losses.Loss):
    """Divides by the real tokens' weight, where Keras's default divides by all positions."""

    def __init__(
        self, pad_id: int, reduction: str = "mean_with_sample_weight", **kwargs: Any
    ) -> None:
        super().__init__(reduction=reduction, **kwargs)
        self.pad_id = pad_id

    def _weights(self, labels: Tensor, sample_weight: Tensor) -> Tensor:
        return token_weights(labels, sample_weight, self.pad_id)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        return super().__call__(y_true, y_pred, self._weights(y_true, sample_weight))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pad_id": self.pad_id}


@register
class SequenceLoss(PerTokenLoss):
    """Label-smoothed cross-entropy from logits, averaged over the tokens that are not padding.

    Args:
        label_smoothing: The probability spread evenly over the vocabulary.
        pad_id: The label to leave out. `Seq2Seq.compile` puts its own in.
    """

    def __init__(self, label_smoothing: float = 0.1, pad_id: int = 0, **kwargs: Any) -> None:
        super().__init__(pad_id, **kwargs)
        check_rates(label_smoothing=label_smoothing)
        self.label_smoothing = label_smoothing

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return cross_entropy(y_true, y_pred, self.label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


@register
class WrappedLoss(PerTokenLoss):
    """A user's loss, which may give a value per token, per row, or for the whole batch."""

    def __init__(self, loss: Any, pad_id: int, **kwargs: Any) -> None:
        self.loss = keras.losses.get(loss)
        if getattr(self.loss, "reduction", None) == "sum":
            kwargs["reduction"] = "sum"
        super().__init__(pad_id, **kwargs)
        self.ignore_class = getattr(self.loss, "ignore_class", None)
        stock = self.loss is keras.losses.sparse_categorical_crossentropy
        if stock or getattr(self.loss, "from_logits", True) is False:
            raise InputError(
                f"The model gives logits, and the loss {loss!r} takes probabilities. Leave `loss` "
                "out, or use keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
            )

    def _weights(self, labels: Tensor, sample_weight: Tensor) -> Tensor:
        also = () if self.ignore_class is None else (self.ignore_class,)
        return token_weights(labels, sample_weight, self.pad_id, *also)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        unreduced = self.loss.call if isinstance(self.loss, keras.losses.Loss) else self.loss
        values = unreduced(y_true, y_pred)
        values = values[:, None] if len(values.shape) == 1 else values
        return ops.broadcast_to(values, ops.shape(y_pred)[:2])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": keras.saving.serialize_keras_object(self.loss)}


def per_token(loss: Any, pad_id: int) -> PerTokenLoss:
    """What `Seq2Seq.compile` makes of its `loss` argument."""
    if loss is None:
        return SequenceLoss(pad_id=pad_id)
    if not isinstance(loss, PerTokenLoss):
        return WrappedLoss(loss, pad_id)
    if loss.pad_id == pad_id:
        return loss
    return type(loss).from_config({**loss.get_config(), "pad_id": pad_id})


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
