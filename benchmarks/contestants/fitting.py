"""Runs a Keras model's `fit` on given batches, in the same way for ours and for keras-nlp's."""

import queue
import threading
from typing import Any

import keras
import tensorflow as tf

_IDS = tf.TensorSpec([None, None], tf.int32)


def dataset(batches: list[Any]) -> tf.data.Dataset:
    """Endless, and with free shapes, as a real corpus has."""
    signature = ({"source": _IDS, "target": _IDS}, _IDS)
    made = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=signature)
    return made.repeat().prefetch(len(batches))


class Fitter:
    """One `fit` that waits between turns, so that a turn times its steps and not its start."""

    def __init__(self, model: keras.Model, batches: list[Any]) -> None:
        self._batches = len(batches)
        self._allowed = threading.Semaphore(0)
        self._results: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._fit, args=(model, batches), daemon=True).start()

    def first_step(self) -> float:
        return self._steps(1)

    def train(self, passes: int) -> float:
        return self._steps(passes * self._batches)

    def _steps(self, count: int) -> float:
        self._allowed.release(count)
        for _ in range(count):
            if isinstance(result := self._results.get(), Exception):
                raise result
        return result

    def _fit(self, model: keras.Model, batches: list[Any]) -> None:
        gate = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda _, logs: self._allowed.acquire(),
            on_train_batch_end=lambda _, logs: self._results.put(logs["loss"]),
        )
        try:
            model.fit(
                dataset(batches), steps_per_epoch=2**30, shuffle=False, verbose=0, callbacks=[gate]
            )
        except Exception as error:
            self._results.put(error)
