"""What a cluster of workers needs of `tf.distribute`."""

from typing import Any

import tensorflow as tf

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
