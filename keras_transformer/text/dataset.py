"""Batches in the form that `model.fit` takes: `tf.data` on TensorFlow, a `PyDataset` elsewhere."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_transformer.backend.tensors import NAME
from keras_transformer.text.batching import Batch, Batches
from keras_transformer.text.tokenizers.keras_nlp import as_tokenizer

_PREFETCHED = 4


def make_dataset(
    pairs: Any,
    tokenizer: Any,
    batch_tokens: int = 4096,
    *,
    source_tokenizer: Any = None,
    max_length: int = 256,
    shuffle: bool = True,
    seed: int = 0,
) -> Any:
    """Batches of `({"source": ids, "target": shifted ids}, label ids)`, one pass per epoch.

    The pairs are read once, here, and kept on disk as ids. Those with an empty side, or longer
    than `max_length`, are left out and reported in a `DataWarning`.

    Args:
        pairs: `(source, target)` strings: a list or other iterable, `read_pairs(...)`, or a
            `tf.data.Dataset`.
        tokenizer: For both sides, unless `source_tokenizer` is given.
        batch_tokens: The most tokens on either side of a batch, padding included. Under a
            strategy, the replicas share one such batch.
        source_tokenizer: For a separate source vocabulary.
        max_length: The most tokens on either side of a pair.
        shuffle: Whether each epoch draws new batches in a new order.
        seed: Decides those draws. All workers of a job must use the same.

    Returns:
        A `tf.data.Dataset`; on other backends than TensorFlow, a `keras.utils.PyDataset`.
    """
    tokenizer = as_tokenizer(tokenizer)
    source_tokenizer = source_tokenizer and as_tokenizer(source_tokenizer)
    batches = Batches(pairs, tokenizer, source_tokenizer, batch_tokens, max_length, seed)
    return by_epoch(batches, shuffle, seed)


def by_epoch(batches: Batches, shuffle: bool, seed: int = 0) -> Any:
    def batch(epoch: int, index: int) -> Batch:
        return batches.batch(epoch if shuffle else None, index)

    if NAME != "tensorflow":
        return _PyDataset(batch, len(batches))
    import tensorflow as tf

    # Drawn when an iterator is made, so workers agree even if one prefetched and another did not.
    epochs = tf.data.Dataset.random(seed % 2**31, rerandomize_each_iteration=True).take(1)
    keys = epochs.flat_map(
        lambda epoch: tf.data.Dataset.range(len(batches)).map(lambda index: (epoch, index))
    )
    return _tf_batches(keys.apply(tf.data.experimental.assert_cardinality(len(batches))), batch)


def from_position(batches: Batches, position: int, strategy: Any = None) -> Any:
    """The endless run of epochs from `position` on. Each replica reads only its own rows."""
    if NAME != "tensorflow":
        return (batches.at(position + step) for step in range(2**62))
    import tensorflow as tf

    def for_worker(context: Any) -> Any:
        replicas = context.num_replicas_in_sync
        local = replicas // context.num_input_pipelines

        def batch(count: int) -> Batch:  # A worker's replicas take consecutive elements.
            replica = context.input_pipeline_id * local + count % local
            return batches.at(position + count // local, replica, replicas)

        return _tf_batches(tf.data.Dataset.counter(), batch)

    if strategy is None or strategy.num_replicas_in_sync == 1:
        return for_worker(tf.distribute.InputContext())
    return strategy.distribute_datasets_from_function(for_worker)


def _tf_batches(keys: Any, batch: Callable[..., Batch]) -> Any:
    import tensorflow as tf

    def flat(*key: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs, labels = batch(*map(int, key))
        return inputs["source"], inputs["target"], labels

    def load(*key: Any) -> Any:
        parts = tf.numpy_function(flat, key, [tf.int32] * 3, stateful=False)
        source, target, labels = (tf.ensure_shape(part, [None, None]) for part in parts)
        return {"source": source, "target": target}, labels

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    load = tf.autograph.experimental.do_not_convert(load)
    return keys.map(load).prefetch(_PREFETCHED).with_options(options)


class _PyDataset(keras.utils.PyDataset):
    def __init__(self, batch: Callable[[int, int], Batch], length: int) -> None:
        super().__init__()
        self._batch, self._length, self._epoch = batch, length, 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        if index >= self._length:
            raise IndexError(index)
        return self._batch(self._epoch, index)

    def on_epoch_end(self) -> None:
        self._epoch += 1
