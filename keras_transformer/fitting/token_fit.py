"""Makes `compile`, `fit` and `evaluate` count real tokens."""

import dataclasses
import inspect
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor
from keras_transformer.fitting.exact_fit import ExactFit
from keras_transformer.fitting.loss import Perplexity, SequenceLoss, TokenAccuracy, per_token

_MEAN = "mean_with_sample_weight"


@dataclasses.dataclass(frozen=True)
class _Untracked:
    """Keras lets a built model gain no metric."""

    metrics: tuple[keras.Metric, ...]


class TokenFit(ExactFit):
    _loss_by_token: _Untracked | None = None
    _only_our_metrics: _Untracked | None = None

    @property
    def pad_id(self) -> int:
        raise NotImplementedError

    def compile(self, optimizer: Any = "adam", *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, with these differences.

        The loss is a weighted mean over real tokens; by default, `SequenceLoss`. Metrics leave
        padding out and follow sample weights; by default, accuracy and perplexity. On TensorFlow,
        XLA is off unless asked for, since each new batch shape would be compiled again.
        """
        given = inspect.signature(keras.Model.compile).bind(self, optimizer, *args, **kwargs)
        arguments = {name: value for name, value in given.arguments.items() if name != "self"}
        arguments["loss"] = per_token(arguments.get("loss"), self.pad_id)
        groups = (arguments.pop(name, None) for name in ("metrics", "weighted_metrics"))
        chosen = [group for group in groups if group is not None]
        metrics = keras.tree.flatten(chosen) if chosen else [TokenAccuracy(), Perplexity()]
        if NAME == "tensorflow" and arguments.get("jit_compile", "auto") == "auto":
            arguments["jit_compile"] = False
        if arguments.get("auto_scale_loss", True):
            arguments["optimizer"] = self._with_loss_scaling(optimizer)
        super().compile(**arguments, weighted_metrics=metrics or None)
        if NAME != "tensorflow":  # There, Keras's steps log a loss that is weighted by rows.
            self._loss_by_token = _Untracked((keras.metrics.Mean(name="loss"),))
        ours = all(type(metric) in (TokenAccuracy, Perplexity) for metric in metrics)
        plain = ours and arguments.get("loss_weights") is None
        self._only_our_metrics = _Untracked(tuple(metrics)) if plain else None

    def _with_loss_scaling(self, optimizer: Any) -> Any:
        """Keras looks only at the model's own policy, which a loaded model does not keep."""
        optimizer = keras.optimizers.get(optimizer)
        half = any(layer.dtype_policy.name == "mixed_float16" for layer in self.layers)
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        wraps = half and optimizer is not None and not scaled
        return keras.optimizers.LossScaleOptimizer(optimizer) if wraps else optimizer

    def _loss_items(self, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        return ops.sum(self.loss._weights(y, sample_weight))

    def _tied_trunk(self) -> Any:
        raise NotImplementedError

    def _shorter_step(self) -> Any:
        """Only where nobody asks to see the logits."""
        from keras_transformer.fitting.tf.tied_step import TiedStep

        hooks = ("call", "compute_loss", "compute_metrics")
        owners = {getattr(self, name).__module__.partition(".")[0] for name in hooks}
        our_loss = type(self.loss) is SequenceLoss and self.loss.reduction == _MEAN
        if not (our_loss and self._only_our_metrics and owners <= {"keras", "keras_transformer"}):
            return None
        parts = self._tied_trunk()
        return parts and TiedStep(self, parts[0], parts[1], self._only_our_metrics.metrics)

    def _build_loss_and_metrics(self) -> None:
        logits = self.outputs[0]
        for part in (self._compile_loss, self._compile_metrics):
            if self._only_our_metrics and part is not None and not part.built:
                part.build(keras.KerasTensor(logits.shape[:2], "int32"), logits)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if self._loss_by_token is not None:
            self._loss_by_token.metrics[0].update_state(
                loss, self._loss_items(y, y_pred, sample_weight)
            )
        return loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        labels = ops.maximum(y, 0)  # A loss may ignore a negative label, which no metric can read.
        return super().compute_metrics(x, labels, y_pred, self.loss._weights(y, sample_weight))

    @property
    def metrics(self) -> list[keras.Metric]:
        metrics = super().metrics
        return [*self._loss_by_token.metrics, *metrics[1:]] if self._loss_by_token else metrics
