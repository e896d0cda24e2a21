"""NumPy batches as `tf.data` datasets, which prefetch them and share them among replicas."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_transformer.data.batching import Batch, Batches

_PREFETCHED = 4


def epochs(
    batches: Batches, batch: Callable[[int, int], Batch], seed: int, arrange: Callable[..., Any]
) -> tf.data.Dataset:
    """Each pass gives `arrange(*batch(epoch, index))` for each index, with a new epoch."""
    length = len(batches)
    # Drawn when an iterator is made, so workers agree even if one prefetched and another did not.
    drawn = tf.data.Dataset.random(seed % 2**31, rerandomize_each_iteration=True).take(1)
    keys = drawn.flat_map(lambda epoch: tf.data.Dataset.range(length).map(lambda at: (epoch, at)))
    keys = keys.apply(tf.data.experimental.assert_cardinality(length))
    return _loaded(keys, batch, batches.inputs, arrange)


def endless(batches: Batches, position: int, strategy: Any) -> Any:
    """The batches from `position` on, of which each replica gets its own shard."""

    def for_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
        replicas = context.num_replicas_in_sync
        local = replicas // context.num_input_pipelines

        def batch(count: int) -> Batch:  # A worker's replicas take consecutive elements.
            replica = context.input_pipeline_id * local + count % local
            return batches.at(position + count // local, replica, replicas)

        return _loaded(tf.data.Dataset.counter(), batch, batches.inputs)

    if strategy is None or strategy.num_replicas_in_sync == 1:
        return for_worker(tf.distribute.InputContext())
    return strategy.distribute_datasets_from_function(for_worker)


def _loaded(
    keys: tf.data.Dataset,
    batch: Callable[..., Batch],
    names: tuple[str, ...],
    arrange: Callable[..., Any] = lambda *batch: batch,
) -> tf.data.Dataset:
    def flat(*key: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs, labels = batch(*map(int, key))
        return *(inputs[name] for name in names), labels

    @tf.autograph.experimental.do_not_convert
    def load(*key: tf.Tensor) -> Any:
        parts = tf.numpy_function(flat, key, [tf.int32] * (len(names) + 1), stateful=False)
        *inputs, labels = (tf.ensure_shape(part, [None, None]) for part in parts)
        return arrange(dict(zip(names, inputs, strict=True)), labels)

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return keys.map(load).prefetch(_PREFETCHED).with_options(options)
