"""What the publisher asks of a model. Each kind of export is a subclass, in `graph/`."""

import abc
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer.requests.intake import Spec
from keras_transformer.requests.limits import Limits
from keras_transformer.serving.files import DEFAULT
from keras_transformer.serving.warm_up import WarmUp

Arrays = dict[str, Any]

TEXTS = ("A dog runs.", "Zwölf Boxkämpfer, 12 €", "¿Qué?  你好", "")  # For samples.


class Servable(abc.ABC):
    """A model's signatures. Each input and output has a row for each example, and a `status` too.

    Attributes:
        inputs: What each signature takes, with `serving_default` first.
        modules: Whatever the signatures use beside the model, such as a tokenizer's tables.
        merges: Whether a server may run the rows of different requests together.
        by_chance: Whether the answers are drawn anew each time, so that none can be compared.
        pads_alike: Whether a row is padded to the same multiple of 8 positions in any batch.
        longest_unpadded: The most positions that its encoder reads, if padding has no effect.
        near_ties: The outputs that rounding alone can change, such as the best of two labels.
    """

    model: keras.Model
    limits: Limits
    inputs: dict[str, dict[str, Spec]]
    modules: list[Any]
    merges = True
    by_chance = False
    pads_alike = False
    longest_unpadded: int | None = None
    near_ties: tuple[str, ...] = ()

    @abc.abstractmethod
    def answer(self, signature: str, inputs: Arrays) -> Arrays:
        """One signature's outputs. This is traced into the export."""

    @abc.abstractmethod
    def own_answer(self, inputs: Arrays) -> Arrays:
        """What `serving_default` must give, worked out in Python."""

    @abc.abstractmethod
    def samples(self) -> Arrays:
        """The same few rows of every input that any signature takes."""

    @abc.abstractmethod
    def card(self) -> dict[str, Any]:
        """The entries that are particular to this kind. `architecture` is added to."""

    def warm_up(self) -> list[WarmUp]:
        """A request for each signature."""
        samples = self.samples()

        def sample(name: str, dtype: str) -> np.ndarray:
            return samples[name].astype(object if dtype == "string" else dtype)

        return [
            WarmUp(signature, {name: sample(name, dtype) for name, (_, dtype) in own.items()})
            for signature, own in self.inputs.items()
        ]

    @functools.cached_property
    def expected(self) -> dict[str, np.ndarray]:
        """The model's own answer to the warm-up of `serving_default`."""
        inputs = next(x.inputs for x in self.warm_up() if x.signature == DEFAULT)
        with keras.device("cpu:0"):  # A GPU's TF32 products round otherwise than the server's.
            return {name: np.asarray(x) for name, x in self.own_answer(inputs).items()}

    def write_model(self, folder: Path) -> list[np.ndarray]:
        """May put the model itself in the export, and give arrays to store after the weights."""
        return []

    def takes_one_thread(self, int8: bool) -> bool:
        """Whether the model's ops are best run in turn, by one thread of the CPU."""
        return False

    def int8_samples(self) -> dict[int, np.ndarray]:
        """Rows that some layers multiply, by each one's `id`. Those are rounded to suit them."""
        return {}

    def int8_measures(self) -> dict[str, float]:
        """For the card. The weights are in int8 while this runs."""
        return {}
