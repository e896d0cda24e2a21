"""`fit`, `evaluate` and `predict` that give one device's result under `tf.distribute`."""

import inspect
import tempfile
from typing import TYPE_CHECKING, Any

import keras
from keras import ops, tree

from keras_transformer.backend.tensors import NAME, Tensor
from keras_transformer.fitting.callbacks import callbacks_for, inner_optimizer
from keras_transformer.fitting.cluster import Cluster
from keras_transformer.layers.masks import mask_of

if TYPE_CHECKING:
    from keras import Model as _Model

    from keras_transformer.fitting.tf.replicas import Replicas
else:
    _Model = object


_ON_TENSORFLOW = NAME == "tensorflow"


class ExactFit(_Model):
    """A mixin that makes any Keras model train exactly under `tf.distribute`.

        class Classifier(kt.ExactFit, keras.Model):
            pass

    Under MirroredStrategy and MultiWorkerMirroredStrategy, an update then equals one device's
    however the batch is split, also with clipping, loss scaling and the optimizer's
    `gradient_accumulation_steps`. Logs are exact, dropout differs between replicas, workers stop
    together, and only the chief's callbacks write files. On any backend, validation sees the
    optimizer's moving average if it keeps one. `Seq2Seq` includes it.
    """

    train_function: Any
    test_function: Any
    predict_function: Any
    _replicas_made: "Replicas | None" = None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`."""
        Cluster.of(self)  # Refuses a strategy that cannot work.
        super().compile(*args, **kwargs)
        optimizer = inner_optimizer(self.optimizer)
        if _ON_TENSORFLOW and getattr(optimizer, "gradient_accumulation_steps", None):
            # Keras's own accumulation fails under a strategy, and weighs all batches alike.
            optimizer._batches_per_update = optimizer.gradient_accumulation_steps
            optimizer.gradient_accumulation_steps = None
        self._replicas_made = None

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

    def _loss_items(self, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        """What the loss of this batch is a mean over, which sets the batch's share in an update."""
        first, weights = tree.flatten(y_pred)[0], tree.flatten(sample_weight)[0]
        by_weight = getattr(self.loss, "reduction", None) == "mean_with_sample_weight"
        mask, ignored = mask_of(first), getattr(self.loss, "ignore_class", None)
        items = ops.ones(ops.shape(first)[: max(len(first.shape) - 1, 1)], "float32")
        factors = [mask, weights if by_weight else None]
        if ignored is not None:
            factors.append(ops.reshape(ops.not_equal(y, ignored), ops.shape(items)))
        for factor in (ops.cast(x, "float32") for x in factors if x is not None):
            items = ops.transpose(ops.transpose(items) * ops.transpose(factor))
        return ops.sum(items)

    def _shorter_step(self) -> Any:
        """A function from a batch to its gradients and items, if there is a faster one."""
        return None

    def _build_loss_and_metrics(self) -> None:
        """Where the output's shape is known, this spares Keras a trace of the whole model."""

    if _ON_TENSORFLOW:

        def _replicas(self) -> "Replicas":
            from keras_transformer.fitting.tf.replicas import Replicas

            if self._replicas_made is None:
                self._replicas_made = Replicas(self)
            return self._replicas_made

        def train_step(self, data: Any) -> dict[str, Tensor]:
            return self._replicas().train_step(data)

        def test_step(self, data: Any) -> dict[str, Tensor]:
            return self._replicas().test_step(data)

        def make_train_function(self, force: bool = False) -> None:
            if self.train_function is None or force:
                self.train_function = self._replicas().train_function()
            self._replicas().separate_random_streams()

        def make_test_function(self, force: bool = False) -> None:
            if self.test_function is None or force:
                self.test_function = self._replicas().test_function()

        def make_predict_function(self, force: bool = False) -> None:
            if self.distribute_strategy.num_replicas_in_sync == 1:
                super().make_predict_function(force)
            elif self.predict_function is None or force:
                self.predict_function = self._replicas().predict_function()

        # Private in Keras. Its own averages the first batch over the replicas, and so crashes.
        def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
            replicas = self._replicas()
            if replicas.built:
                return
            if iterator is not None:
                _, _, batches = next(iter(iterator))
                data_batch = replicas.first_local(next(batches, None))
            with self.distribute_strategy.scope():
                self._build_loss_and_metrics()
                self._symbolic_build(data_batch=data_batch)
            replicas.built = True
