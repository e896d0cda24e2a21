"""One model's graph as search and scoring need it: a step, and a full pass."""

import functools
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.replay.graph import Graph
from keras_transformer.decoding.replay.inputs import (
    Arrays,
    Source,
    first_embedding,
    position_limit,
    table_size,
)
from keras_transformer.decoding.replay.probe import Probe
from keras_transformer.decoding.replay.step import CachedStep, UncachedStep
from keras_transformer.errors import DecodingWarning
from keras_transformer.layers.embedding import check_ids
from keras_transformer.layers.protocol import Decoding


class SpecialIds(NamedTuple):
    pad_id: int
    start_id: int
    end_id: int


class Verdict(NamedTuple):
    cacheable: bool
    ignores_padding: bool


class Replay:
    """Runs one model in parts. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, model: keras.Model, ids: SpecialIds) -> None:
        self.graph = Graph(model)
        self.ids = ids
        self.model = model
        self.source = Source(self.graph, ids.pad_id)
        self.max_target_length = position_limit(self.graph.target_calls)
        self.sample: Arrays = {}  # A source that the graph is known to take, once it was tried.
        self._warned: set[str] = set()

    @property
    def decoder_only(self) -> bool:
        return not self.source.inputs

    @functools.cached_property
    def verdict(self) -> Verdict:
        """What a trial on a tiny input showed. Each fault is warned of once."""
        with loops.eager_scope():
            probe = Probe(self.graph, self.source, self.ids.pad_id)
            slow, padding = probe.why_not_cacheable(), probe.why_padding_matters()
        self.sample = probe.sample
        if slow:
            self._warn(f"Decoding without a cache, which is correct but slow: {slow}.")
        if padding:
            self._warn(f"Answers depend on the source's padding, and so on the batch: {padding}.")
        return Verdict(cacheable=not slow, ignores_padding=not padding)

    def forget_verdict(self) -> None:
        """Training can wake a layer that the trial saw do nothing."""
        self.__dict__.pop("verdict", None)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, DecodingWarning, stacklevel=2)

    def check_arrays(self, inputs: Any, labels: Any, ignored_label: int | None) -> None:
        """Compiled code cannot see ids out of range, and on JAX it would read them as NaN."""
        named = inputs if isinstance(inputs, dict) else {}
        sides = {"target": self.graph.target_calls}
        if self.source.takes_ids:
            sides["source"] = self.graph.source_calls
        for name, calls in sides.items():
            embedding = first_embedding(calls)
            if embedding is not None and isinstance(named.get(name), np.ndarray):
                check_ids(named[name], table_size(embedding), f"layer '{embedding.name}'")
        if isinstance(labels, np.ndarray):
            check_ids(labels[labels != ignored_label], self.graph.vocab_size, "the labels")

    def step(self, source: dict[str, Tensor], decoding: Decoding) -> CachedStep | UncachedStep:
        """Encodes the source, and gives the step that search runs on."""
        source = self.source.with_declared_shapes(source)
        if self.verdict.cacheable:
            return CachedStep(self.graph, source, decoding)
        return UncachedStep(self.graph, source, decoding, self.ids.pad_id)

    def logits(self, source: dict[str, Tensor], labels: Tensor) -> Tensor:
        """`[batch, time, vocab]`: the logits for each of `labels`, given those before it."""
        target = ops.pad(labels, [[0, 0], [1, 0]], constant_values=self.ids.start_id)[:, :-1]
        encoded = self.graph.encode(self.source.with_declared_shapes(source))
        return self.graph.decode(encoded, target)[id(self.graph.logits)]
