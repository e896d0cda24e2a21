"""`ExactFit` on `tf.distribute`: each replica's steps, and how workers add up their values."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.backend import kernels
from keras_transformer.backend.tf.tracing import without_grappler
from keras_transformer.errors import InputError
from keras_transformer.fitting.terms import Term
from keras_transformer.fitting.tf.updates import Updates

Logs = dict[str, tf.Tensor]

_STREAM_STRIDE = 1_000_003


class ReplicaSteps:
    """The methods of a Keras model that `ExactFit` replaces. They hand the work to `Replicas`."""

    distribute_strategy: Any
    train_function: Any
    test_function: Any
    predict_function: Any
    _replicas: "Replicas"

    def _renew_steps(self: Any) -> None:
        self._replicas = Replicas(self)

    def train_step(self, data: Any) -> Logs:
        return self._replicas.train_step(data)

    def test_step(self, data: Any) -> Logs:
        return self._replicas.test_step(data)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self.train_function = self._replicas.train_function()
        self._replicas.separate_random_streams()

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            self.test_function = self._replicas.test_function()

    def make_predict_function(self: Any, force: bool = False) -> None:
        if self.distribute_strategy.num_replicas_in_sync == 1:
            super().make_predict_function(force)  # type: ignore[misc]
        elif self.predict_function is None or force:
            self.predict_function = Replicas(self).predict_function()

    # Private in Keras. Its own averages the first batch over the replicas, and so crashes.
    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        if self._replicas.built:
            return
        if iterator is not None:
            _, _, batches = next(iter(iterator))
            data_batch = self._replicas.first_local(next(batches, None))
        with self.distribute_strategy.scope():
            self._build_loss_and_metrics()
            self._symbolic_build(data_batch=data_batch)
        self._replicas.built = True


class Replicas:
    """One compiled model's steps. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._strategy = model.distribute_strategy
        self._count = self._strategy.num_replicas_in_sync
        self._updates: Updates | None = None
        self.built = False

    def first_local(self, batch: Any) -> Any:
        if batch is None:
            raise InputError("The dataset is empty: it gave no batch.")
        return _without_optionals(self._strategy.experimental_local_results(batch)[0])

    def train_step(self, data: Any) -> Logs:
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        updates = self._updates or Updates(model)
        with kernels.tuned("training" if self._is_tuned() else None):
            if shortcut := self._shortcut():
                updates.add(*shortcut(x, y, sample_weight))
                return model.get_metrics_result()
            with tf.GradientTape() as tape:
                y_pred = model(x, training=True)
                loss = self._share_of_loss(x, y, y_pred, sample_weight, training=True)
                scaled = model.optimizer.scale_loss(loss.value)
        updates.add(tape.gradient(scaled, model.trainable_weights), loss.items, loss.is_mean)
        return model.compute_metrics(x, y, y_pred, sample_weight)

    def _is_tuned(self) -> bool:
        return not self._model.jit_compile and not _has_accelerator()

    def _shortcut(self) -> Any:
        return self._is_tuned() and self._count == 1 and self._model._shorter_step()

    def test_step(self, data: Any) -> Logs:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = self._model(x, training=False)
        self._share_of_loss(x, y, y_pred, sample_weight, training=False)
        return self._model.compute_metrics(x, y, y_pred, sample_weight)

    def _share_of_loss(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
    ) -> Term:
        """This replica's share of the whole batch's loss, with the whole batch's count of items.

        Keras gives each replica's mean an equal share. Here each output's loss counts by its items
        (tokens, say), and the regularizers, which are means over rows, by the rows.
        """
        model, count = self._model, self._count
        model._terms.latest.clear()
        loss = model._compute_loss(x, y, y_pred, sample_weight, training=training)
        main, *others = model._terms.main_first(y_pred)
        items = main.items
        if count > 1:
            # Read before the all-reduce, during which another replica resets the layers' losses.
            penalties = [tf.reduce_sum(tf.cast(term, loss.dtype)) for term in model.losses]
            rows = tf.shape(next(part for part in tf.nest.flatten(x) if part is not None))[0]
            penalty = sum(penalties, tf.zeros_like(loss)) / count
            others.append(Term(penalty, tf.cast(rows, tf.float32)))
            others = [term._replace(value=tf.cast(term.value, loss.dtype)) for term in others]
            # What a model's own `compute_loss` adds goes with the main term.
            main = main._replace(value=loss - sum(term.value for term in others))
            loss, items = _shared_out([main, *others], count)
        # The tracker sums over replicas, so that it logs the sum of their shares.
        model._loss_tracker.update_state(loss * count, sample_weight=items / count)
        return Term(loss, items, main.is_mean)

    def train_function(self) -> Callable[[Iterator[Any]], Logs]:
        updates = self._updates = Updates(self._model)
        function = self._function(self._model.train_step, after_each=updates.apply_when_due)
        # Grappler finds nothing to gain in that step, and takes seconds to find it.
        return without_grappler(function) if self._shortcut() else function

    def test_function(self) -> Callable[[Iterator[Any]], Logs]:
        return self._function(self._model.test_step, after_each=lambda: None)

    def _function(
        self, step: Callable[[Any], Logs], after_each: Callable[[], None]
    ) -> Callable[[Iterator[Any]], Logs]:
        model = self._model

        def run(data: Any) -> Logs:
            local = self._strategy.run(lambda part: step(_without_optionals(part)), args=(data,))
            # Read outside the replicas, a metric is summed over all of them.
            return {**self.first_local(local), **model.get_metrics_result()}

        compiled = _Traces(run, model)

        def function(iterator: Iterator[Any]) -> Logs:
            logs = None
            for _, data in zip(range(model.steps_per_execution), iterator, strict=False):
                logs = compiled(data, getattr(iterator, "element_spec", None))
                after_each()
            if logs is None:
                raise StopIteration
            return logs

        return function

    def predict_function(self) -> Callable[[list[Any]], Any]:
        def run(data: Any) -> Any:
            outputs = self._strategy.run(self._model.predict_step, args=(data,))
            return self._strategy.gather(outputs, axis=0)

        compiled = _Traces(run, self._model)

        def function(batches: list[Any]) -> Any:
            outputs = [compiled(data, None) for data in batches]
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *outputs)

        return function

    def separate_random_streams(self) -> None:
        """Gives each replica its own dropout masks, derived from the first replica's seeds."""
        weights = set(map(id, self._model.weights))
        states = [v for v in self._model.variables if id(v) not in weights]
        if self._count == 1 or not states:
            return

        def offset() -> None:
            context = tf.distribute.get_replica_context()
            own = tf.stack([tf.convert_to_tensor(state.value) for state in states])
            replica = tf.cast(context.replica_id_in_sync_group, own.dtype)
            first = context.all_reduce("SUM", own * tf.cast(replica == 0, own.dtype))
            for state, seed in zip(states, tf.unstack(first), strict=True):
                state.assign(seed + tf.stack([replica * _STREAM_STRIDE, 0]))

        tf.function(lambda: self._strategy.run(offset), autograph=False)()


class _Traces:
    """Traces a function once per dataset layout, not again for each new batch shape."""

    def __init__(self, function: Callable[[Any], Any], model: keras.Model) -> None:
        self._function = tf.autograph.experimental.do_not_convert(function)
        self._model = model
        self._by_spec: list[tuple[Any, Any]] = []

    def __call__(self, data: Any, spec: Any) -> Any:
        if self._model.run_eagerly:
            return self._function(data)
        for known, traced in self._by_spec:
            if known == spec:
                return traced(data)
        signature = None if spec is None else [spec]
        traced = tf.function(
            self._function, signature, jit_compile=self._model.jit_compile, reduce_retracing=True
        )
        self._by_spec.append((spec, traced))
        return traced(data)


def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def _shared_out(terms: list[Term], count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The terms' sum, each by this replica's share of its items; and all items of the first."""
    own = tf.stack([term.items for term in terms])
    total = tf.distribute.get_replica_context().all_reduce("SUM", own)
    shares = tf.unstack(tf.math.divide_no_nan(own, total) * count)
    # A replica with an empty batch has no share, and its mean may be NaN.
    parts = (
        tf.math.multiply_no_nan(term.value, tf.cast(share if term.is_mean else 1, term.value.dtype))
        for term, share in zip(terms, shares, strict=True)
    )
    return sum(parts), total[0]


def _without_optionals(data: Any) -> Any:
    """Keras's data adapters stand an empty Optional in for an input that is None."""
    return tf.nest.map_structure(
        lambda part: None if isinstance(part, tf.experimental.Optional) else part, data
    )


# What `Cluster` and `make_strategy` need of `tf.distribute`.

# What an all-reduce raises once a worker is gone.
LOST_CONTACT = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def strategy_named(name: str) -> tf.distribute.Strategy:
    if name == "multi-worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "mirrored" or len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def sum_over_workers(strategy: tf.distribute.Strategy, local_replicas: int, dtype: str) -> Any:
    """A function from each worker's vector to their sum."""

    def once_per_worker(own: tf.Tensor) -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        counts = tf.equal(context.replica_id_in_sync_group % local_replicas, 0)
        return context.all_reduce("SUM", own * tf.cast(counts, own.dtype))

    def reduce(own: tf.Tensor) -> tf.Tensor:
        return strategy.experimental_local_results(strategy.run(lambda: once_per_worker(own)))[0]

    return tf.function(reduce, [tf.TensorSpec([None], dtype)], autograph=False)
