"""Makes `compile`, `fit` and `evaluate` count real tokens."""

import dataclasses
import inspect
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import HAS_TF_DISTRIBUTE, Tensor
from keras_transformer.fitting.exact_fit import ExactFit
from keras_transformer.fitting.loss import (
    Perplexity,
    SequenceLoss,
    TokenAccuracy,
    per_token,
    per_token_metric,
)
from keras_transformer.fitting.terms import taken_over

_MEAN = "mean_with_sample_weight"


@dataclasses.dataclass(frozen=True)
class _Untracked:
    """Keras lets a built model gain no metric."""

    metrics: tuple[keras.Metric, ...]


class TokenFit(ExactFit):
    """The training side of `Seq2Seq`."""

    _checks_masks = False  # The loss needs no mask, and `Seq2Seq.fit` tries the graph itself.
    _log_loss: Any = None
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
        metrics = [per_token_metric(metric, self.pad_id) for metric in metrics]
        if HAS_TF_DISTRIBUTE and arguments.get("jit_compile", "auto") == "auto":
            arguments["jit_compile"] = False
        if arguments.get("auto_scale_loss", True):
            arguments["optimizer"] = self._with_loss_scaling(optimizer)
        super().compile(**arguments, weighted_metrics=metrics or None)
        if not HAS_TF_DISTRIBUTE:  # Keras's own steps run, which weigh the logged loss by rows.
            self._log_loss = taken_over(self._loss_tracker)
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

    def _logits_part(self, y: Any) -> Any:
        """The logits' own, out of labels or sample weights for all outputs."""
        return y

    @property
    def _ignored_label(self) -> int | None:
        """A label that the loss leaves out besides the padding."""
        return getattr(self.loss, "ignore_class", None)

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
        if self._log_loss is not None:
            self._log_loss(loss, self._terms.main_first(y_pred)[0].items)
        return loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        labels = ops.maximum(y, 0)  # A loss may ignore a negative label, which no metric can read.
        return super().compute_metrics(x, labels, y_pred, self.loss._weights(y, sample_weight))
