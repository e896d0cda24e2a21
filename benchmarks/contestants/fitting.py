"""Runs a Keras model's `fit` on given batches, in the same way for ours and for keras-nlp's."""

from typing import Any

import keras
import tensorflow as tf

_IDS = tf.TensorSpec([None, None], tf.int32)


def dataset(batches: list[Any]) -> tf.data.Dataset:
    """With free shapes, as a real corpus has."""
    signature = ({"source": _IDS, "target": _IDS}, _IDS)
    made = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=signature)
    return made.apply(tf.data.experimental.assert_cardinality(len(batches)))


class Fitter:
    def __init__(self, model: keras.Model, batches: list[Any]) -> None:
        self._model, self._batches = model, batches

    def first_step(self) -> float:
        return self._fit(self._batches[:1])

    def train(self, passes: int) -> float:
        return self._fit(self._batches * passes)

    def _fit(self, batches: list[Any]) -> float:
        return self._model.fit(dataset(batches), shuffle=False, verbose=0).history["loss"][-1]
