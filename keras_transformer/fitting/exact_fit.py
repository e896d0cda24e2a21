"""`fit`, `evaluate` and `predict` that give one device's result under `tf.distribute`."""

import inspect
import tempfile
from typing import TYPE_CHECKING, Any

import keras
from keras import tree

from keras_transformer.backend.tensors import HAS_TF_DISTRIBUTE
from keras_transformer.fitting.callbacks import callbacks_for, inner_optimizer
from keras_transformer.fitting.cluster import Cluster
from keras_transformer.fitting.terms import Terms

if TYPE_CHECKING:
    from keras import Model as _Steps
elif HAS_TF_DISTRIBUTE:
    from keras_transformer.fitting.tf.replicas import ReplicaSteps as _Steps
else:
    _Steps = object


class ExactFit(_Steps):
    """A mixin that makes any Keras model train exactly under `tf.distribute`.

        class Classifier(kt.ExactFit, keras.Model):
            pass

    Under MirroredStrategy and MultiWorkerMirroredStrategy, an update then equals one device's
    however the batch is split, also with clipping, loss scaling and the optimizer's
    `gradient_accumulation_steps`. Logs are exact, dropout differs between replicas, workers stop
    together, and only the chief's callbacks write files. On any backend, validation sees the
    optimizer's moving average if it keeps one, and `fit` warns at its first step if a padding mask
    is lost on the way to the loss. `Seq2Seq` includes it.
    """

    _checks_masks = True

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`."""
        Cluster.of(self)  # Refuses a strategy that cannot work.
        super().compile(*args, **kwargs)
        optimizer = inner_optimizer(self.optimizer)
        if HAS_TF_DISTRIBUTE and getattr(optimizer, "gradient_accumulation_steps", None):
            # Keras's own accumulation fails under a strategy, and weighs all batches alike.
            optimizer._batches_per_update = optimizer.gradient_accumulation_steps
            optimizer.gradient_accumulation_steps = None
        self._terms = Terms(self)
        if HAS_TF_DISTRIBUTE:
            self._renew_steps()

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        optimizer = inner_optimizer(getattr(self, "optimizer", None))
        if config and hasattr(optimizer, "_batches_per_update"):
            saved = config["optimizer"]["config"]
            saved = saved["inner_optimizer"]["config"] if "inner_optimizer" in saved else saved
            saved["gradient_accumulation_steps"] = optimizer._batches_per_update
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`."""
        arguments = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        cluster = Cluster.of(self)
        if not all(hasattr(part, "shape") for part in tree.flatten(arguments.get("x"))):
            arguments.setdefault("shuffle", False)  # Keras warns that it cannot shuffle a dataset.
        for name in arguments.keys() & {"x", "validation_data"}:
            arguments[name] = cluster.with_agreed_length(arguments[name])
        with tempfile.TemporaryDirectory() as scratch:
            given = arguments.get("callbacks")
            arguments["callbacks"] = callbacks_for(self, given, cluster, scratch)
            return super().fit(**arguments)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`."""
        return super().evaluate(Cluster.of(self).with_agreed_length(x), *args, **kwargs)

    def _shorter_step(self) -> Any:
        """A function from a batch to its gradients and items, if there is a faster one."""
        return None

    def _build_loss_and_metrics(self) -> None:
        """Where the output's shape is known, this spares Keras a trace of the whole model."""
