"""Losses and metrics that are a mean over real tokens.

Weights come from the labels, not from a Keras mask, which JAX's `fit` loses on the way.
"""

import functools
import inspect
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.cross_entropy import cross_entropy
from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError, check_rates
from keras_transformer.layers.base import register


def token_weights(labels: Tensor, sample_weight: Tensor, *ignored_ids: int | None) -> Tensor:
    """`[batch, time]`: zero at ignored labels, elsewhere 1 or the row's or token's weight."""
    labels = ops.cast(labels, "int32")
    labels = labels[:, :, 0] if len(labels.shape) == 3 else labels
    weights = ops.ones_like(labels, "float32")
    for ignored in (each for each in ignored_ids if each is not None):
        weights *= ops.cast(ops.not_equal(labels, ignored), "float32")
    if sample_weight is None:
        return weights
    sample_weight = ops.cast(sample_weight, "float32")
    per_row = len(sample_weight.shape) < len(weights.shape)
    return weights * (sample_weight[:, None] if per_row else sample_weight)


def _for_each_token(values: Tensor, logits: Tensor) -> Tensor:
    """A user's function may give a value per token, per row, or for the whole batch."""
    values = values[:, None] if len(values.shape) == 1 else values
    return ops.broadcast_to(values, ops.shape(logits)[:2])


def _log(probabilities: Tensor) -> Tensor:
    """Logits that give these probabilities. Keras's own floor of 1e-7 would stop much learning."""
    return ops.log(ops.maximum(ops.cast(probabilities, "float32"), 1e-30))


def _logits(outputs: Tensor, from_logits: bool) -> Tensor:
    """Keras's softmax keeps its input, so one that the caller has not mentioned does no harm."""
    return getattr(outputs, "_keras_logits", outputs) if from_logits else _log(outputs)


class PerTokenLoss(keras.losses.Loss):
    """Divides by the real tokens' weight, where Keras's default divides by all positions."""

    def __init__(
        self,
        pad_id: int,
        reduction: str = "mean_with_sample_weight",
        ignore_class: int | None = None,
        from_logits: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction=reduction, **kwargs)
        self.pad_id, self.ignore_class, self.from_logits = pad_id, ignore_class, from_logits

    def _weights(self, labels: Tensor, sample_weight: Tensor = None) -> Tensor:
        return token_weights(labels, sample_weight, self.pad_id, self.ignore_class)

    def _cross_entropy(self, labels: Tensor, outputs: Tensor, smoothing: float) -> Tensor:
        counts = self._weights(labels)  # A label that does not, such as -100, may have no logit.
        labels = ops.reshape(ops.cast(labels, counts.dtype), ops.shape(counts)) * counts
        return cross_entropy(labels, _logits(outputs, self.from_logits), smoothing)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        return super().__call__(y_true, y_pred, self._weights(y_true, sample_weight))

    def get_config(self) -> dict[str, Any]:
        names = ("pad_id", "ignore_class", "from_logits")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


@register
class SequenceLoss(PerTokenLoss):
    """Label-smoothed cross-entropy, averaged over the tokens that are not padding.

    Args:
        label_smoothing: The probability spread evenly over the vocabulary.
        pad_id: The label to leave out. `Seq2Seq.compile` puts its own in; a negative one, such as
            -100, is then left out as well.
        from_logits: False for a model that gives probabilities. `Seq2Seq.compile` sets it.
    """

    def __init__(
        self,
        label_smoothing: float = 0.1,
        pad_id: int = 0,
        *,
        from_logits: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(pad_id, from_logits=from_logits, **kwargs)
        check_rates(label_smoothing=label_smoothing)
        self.label_smoothing = label_smoothing

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self._cross_entropy(y_true, y_pred, self.label_smoothing)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


@register
class RDrop(SequenceLoss):
    """R-Drop: two passes under different dropout are pulled together.

    A `Seq2Seq` gives this loss both passes' outputs, side by side on the last axis.

    Args:
        weight: On the mean of the two divergences, beside the mean of the two cross-entropies.
    """

    def __init__(self, weight: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = weight

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        passes = ops.split(y_pred, 2, axis=-1)
        p, q = (ops.log_softmax(_logits(x, self.from_logits)) for x in passes)
        divergences = ops.sum((ops.exp(p) - ops.exp(q)) * (p - q), axis=-1)
        entropies = (self._cross_entropy(y_true, x, self.label_smoothing) for x in passes)
        return (sum(entropies) + self.weight * divergences) / 2

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "weight": self.weight}


@register
class WrappedLoss(PerTokenLoss):
    """A user's loss, as a mean over real tokens."""

    def __init__(self, loss: Any, pad_id: int, **kwargs: Any) -> None:
        self.loss = keras.losses.get(loss)
        if getattr(self.loss, "reduction", None) == "sum":
            kwargs["reduction"] = "sum"
        kwargs.setdefault("ignore_class", getattr(self.loss, "ignore_class", None))
        super().__init__(pad_id, **kwargs)
        stock = self.loss is keras.losses.sparse_categorical_crossentropy
        self._is_stock = stock or type(self.loss) is keras.losses.SparseCategoricalCrossentropy
        self._takes_logits = False if stock else getattr(self.loss, "from_logits", None)
        if self.from_logits and self._takes_logits is False:
            raise InputError(
                f"The model gives logits, and the loss {loss!r} takes probabilities. Leave `loss` "
                "out, or use keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
            )

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if self._is_stock:
            return self._cross_entropy(y_true, y_pred, smoothing=0.0)
        if self._takes_logits and not self.from_logits:
            y_pred = _log(y_pred)
        unreduced = self.loss.call if isinstance(self.loss, keras.losses.Loss) else self.loss
        return _for_each_token(unreduced(y_true, y_pred), y_pred)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": keras.saving.serialize_keras_object(self.loss)}


def per_token(loss: Any, pad_id: int, from_logits: bool) -> PerTokenLoss:
    """What `Seq2Seq.compile` makes of the loss on its logits."""
    own: dict[str, Any] = {"pad_id": pad_id, "from_logits": from_logits}
    if loss is None:
        return SequenceLoss(**own)
    if not isinstance(loss, PerTokenLoss):
        return WrappedLoss(loss, **own)
    if (loss.pad_id, loss.from_logits) == (pad_id, from_logits):
        return loss
    also = {"ignore_class": loss.pad_id} if loss.pad_id < 0 else {}
    return type(loss).from_config({**loss.get_config(), **own, **also})


class PerTokenMetric(keras.metrics.Mean):
    """A mean over the labels that are neither padding nor negative."""

    def __init__(self, name: str, pad_id: int | None = 0, **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.pad_id = pad_id

    def _of_tokens(self, labels: Tensor, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels = ops.reshape(ops.cast(y_true, "int32"), ops.shape(y_pred)[:-1])
        weights = token_weights(ops.maximum(labels, -1), sample_weight, self.pad_id, -1)
        values = self._of_tokens(ops.maximum(labels, 0), y_pred)
        # Flat, since Keras would first average each row, and so favour batches of short rows.
        super().update_state(ops.reshape(values, (-1,)), ops.reshape(weights, (-1,)))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pad_id": self.pad_id}


@register
class TokenAccuracy(PerTokenMetric):
    """The share of real tokens whose label has the highest logit.

    Args:
        name: Its name in the logs.
        pad_id: The label to leave out, or None. `Seq2Seq.compile` puts its own in. Negative labels
            are always left out.
    """

    def __init__(self, name: str = "accuracy", pad_id: int | None = 0, **kwargs: Any) -> None:
        super().__init__(name, pad_id, **kwargs)
        self._direction = "up"

    def _of_tokens(self, labels: Tensor, logits: Tensor) -> Tensor:
        best = ops.cast(ops.top_k(logits, 1)[1], "int32")[..., 0]  # Far faster than `argmax`.
        return ops.cast(ops.equal(best, labels), "float32")


@register
class Perplexity(PerTokenMetric):
    """exp of the mean cross-entropy per real token, without label smoothing.

    Args:
        name, pad_id: As in `TokenAccuracy`.
        from_logits: False for a model that gives probabilities. `Seq2Seq.compile` sets it.
    """

    def __init__(
        self,
        name: str = "perplexity",
        pad_id: int | None = 0,
        *,
        from_logits: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, pad_id, **kwargs)
        self.from_logits = from_logits
        self._direction = "down"

    def _of_tokens(self, labels: Tensor, logits: Tensor) -> Tensor:
        return cross_entropy(labels, _logits(logits, self.from_logits))

    def result(self) -> Tensor:
        return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}


@register
class WrappedMetric(PerTokenMetric):
    """A user's function of labels and logits, as a mean over real tokens."""

    def __init__(self, function: Any, name: str | None = None, **kwargs: Any) -> None:
        self.function = keras.metrics.get(function)
        super().__init__(name or self.function.__name__, **kwargs)

    def _of_tokens(self, labels: Tensor, logits: Tensor) -> Tensor:
        return _for_each_token(ops.cast(self.function(labels, logits), "float32"), logits)

    def get_config(self) -> dict[str, Any]:
        function = keras.saving.serialize_keras_object(self.function)
        return {**super().get_config(), "function": function}


def per_token_metric(metric: Any, pad_id: int, from_logits: bool) -> Any:
    """What `Seq2Seq.compile` makes of one of its metrics."""
    if isinstance(metric, str):
        name, short = metric, metric.lower() in ("accuracy", "acc")
        metric = keras.metrics.get("sparse_categorical_accuracy" if short else name)
        metric = WrappedMetric(metric) if inspect.isfunction(metric) else metric
        metric.name = name
    if inspect.isfunction(metric):
        metric = WrappedMetric(metric)
    if isinstance(metric, Perplexity):
        metric.from_logits = from_logits
    if isinstance(metric, PerTokenMetric):
        metric.pad_id = pad_id
    elif isinstance(metric, keras.metrics.MeanMetricWrapper):
        metric.update_state = functools.partial(_update_by_tokens, metric)
    return metric


def _update_by_tokens(
    metric: Any, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None
) -> None:
    """Keras's metrics divide a row's weights by the batch's width. This undoes that."""
    if sample_weight is not None:
        sample_weight = sample_weight * ops.cast(ops.shape(y_pred)[1], "float32")
    type(metric).update_state(metric, y_true, y_pred, sample_weight)
