"""Scores the model on the dev set, and keeps the best one as the run's `model.keras`."""

from pathlib import Path
from typing import Any

import keras

from keras_transformer.fitting.callbacks import averaged_weights
from keras_transformer.model.saving import MODEL_FILE
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import replacing
from keras_transformer.text.quality import corpus_scores
from keras_transformer.training.preparation import copy_of

DEV_SENTENCES = 2000


class Publisher:
    """Works on a float32 copy outside any strategy, so the chief can do all of this alone."""

    def __init__(self, model: Seq2Seq, folder: Path, dev_pairs: list[tuple[str, str]]) -> None:
        self._model = model
        self._copy = copy_of(model, "float32")
        self._dev_pairs = dev_pairs
        self.path = folder / MODEL_FILE
        self.unsaved: list[Any] | None = None

    def take_weights(self) -> None:
        with averaged_weights(self._model):
            self._copy.set_weights(self._model.get_weights())

    def dev_scores(self) -> dict[str, float]:
        """By greedy search, which ranks checkpoints as a beam does at a fraction of the time."""
        if not self._dev_pairs:
            return {}
        sources, references = zip(*self._dev_pairs, strict=True)
        found = self._copy.translate_n_best(sources, beam_size=1, n_best=1)
        scores = corpus_scores([best.text for best, *_ in found], references)
        return {"val_bleu": scores["bleu"], "val_chrf": scores["chrf"]}

    def keep(self) -> None:
        """Marks the weights last taken as the best."""
        self.unsaved = self._copy.get_weights()

    def save(self) -> None:
        """Writes the best weights, if that is still to do. After a failure, call it again."""
        if self.unsaved is not None:
            self._copy.set_weights(self.unsaved)
            with replacing(self.path) as partial:
                keras.saving.save_model(self._copy, partial)
            self.unsaved = None
