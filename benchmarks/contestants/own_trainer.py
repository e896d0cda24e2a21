"""Our `fit`, with the recipe's Adam and the default loss and metrics."""

from pathlib import Path
from typing import Any

import numpy as np

import keras_transformer as kt
from contestants.fitting import Fitter, dataset

_FIRST_ORDINARY_ID = 4


class Trainer(Fitter):
    def __init__(self, job: dict[str, Any]) -> None:
        config, tokenizer = kt.TransformerConfig(**job["config"]), kt.Tokenizer(job["vocabulary"])
        model = kt.build_transformer(config, tokenizer)
        model.compile(kt.Recipe(**job["recipe"]).optimizer())
        super().__init__(model, job["batches"])


class RandomTrainer:
    """Trains a saved model on random ids of any shape."""

    def __init__(self, path: Path) -> None:
        self._model = kt.load_model(path)
        self._model.compile(kt.Recipe().optimizer())

    def train(self, rows: int, length: int, steps: int) -> float:
        size, rng = self._model.outputs[0].shape[-1], np.random.default_rng(0)
        source, target, labels = rng.integers(_FIRST_ORDINARY_ID, size, (3, rows, length), "int32")
        batches = dataset([({"source": source, "target": target}, labels)])
        return self._model.fit(batches, steps_per_epoch=steps, verbose=0).history["loss"][-1]
