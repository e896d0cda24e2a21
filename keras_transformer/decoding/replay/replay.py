"""One model's graph as search and scoring need it: a step, and a full pass."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor, concrete_values
from keras_transformer.decoding.replay.graph import Graph
from keras_transformer.decoding.replay.inputs import (
    Arrays,
    SourceInputs,
    first_embedding,
    position_limit,
    table_size,
)
from keras_transformer.decoding.replay.probe import Probe, keeps_its_mask
from keras_transformer.decoding.replay.step import CachedStep, UncachedStep, logits_in
from keras_transformer.errors import DecodingWarning
from keras_transformer.layers.embedding import PositionalEmbedding, TokenEmbedding, check_ids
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

    def __init__(self, model: keras.Model, graph: Graph, ids: SpecialIds) -> None:
        self.model, self.graph, self.ids = model, graph, ids
        self.logits_index = 0  # Of the logits among the model's outputs.
        self.source = SourceInputs(graph, ids.pad_id)
        self.max_target_length = position_limit(graph.target_calls)
        self.sample: Arrays = {}  # A source that the graph is known to take, once it was tried.
        self._known = keeps_its_mask(graph, self.source)
        self._verdict: Verdict | None = None
        self._tried_with: Any = None  # The fingerprint of the weights behind `_verdict`.
        self._warned: set[str] = set()

    @property
    def decoder_only(self) -> bool:
        return not self.source.inputs

    @functools.cached_property
    def gives_probabilities(self) -> bool:
        """Whether the model's output is a distribution. Steps and `logits` then take its log."""
        head = self.graph.target_calls[-1].operation
        linear = type(head) is keras.layers.Dense and head.activation is keras.activations.linear
        if linear or type(head) in (TokenEmbedding, PositionalEmbedding):
            return False
        with _at_once():
            return self._probe().gives_probabilities()

    @property
    def verdict(self) -> Verdict:
        """What a trial on a tiny input showed. Each fault is warned of once.

        New weights can wake a layer that the trial saw do nothing, so they cause a new one.
        """
        with _at_once():
            weights = self._fingerprint()
            if self._verdict is None or weights not in (None, self._tried_with):
                self._verdict = self._judge()
                self._tried_with = self._fingerprint()
        return self._verdict

    def _fingerprint(self) -> Any:
        """Changes with any weight that could change the verdict; None while JAX traces."""
        weights = self.model.weights
        if not weights or (self._known and all(self._verdict or ())):
            return len(weights)  # LoRA and quantization add some.
        sums = concrete_values(ops.stack([ops.sum(ops.cast(w, "float32")) for w in weights]))
        return None if sums is None else sums.tobytes()

    def _judge(self) -> Verdict:
        probe = self._probe()
        slow, padding = probe.why_not_cacheable(), probe.why_padding_matters()
        self.sample = probe.sample
        if slow:
            self._warn(f"Decoding without a cache, which is correct but slow: {slow}.")
        if padding:
            self._warn(f"Answers depend on the source's padding, and so on the batch: {padding}.")
        if "gives_probabilities" not in vars(self):  # A trace on JAX could not find it out.
            self.gives_probabilities = probe.gives_probabilities()
        return Verdict(cacheable=not slow, ignores_padding=not padding)

    def _probe(self) -> Probe:
        return Probe(self.graph, self.source, self.ids.pad_id)

    def warn_of_a_lost_mask(self) -> None:
        """For `fit`, which would otherwise spend hours on a model that reads its padding."""
        if self._known:
            return
        padding = None
        # A graph that cannot take random input may still train on its own.
        with contextlib.suppress(Exception), _at_once():
            padding = self._probe().why_padding_matters()
        if padding:
            self._warn(f"The model will learn from the source's padding: {padding}.")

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
        if not self.verdict.cacheable:
            return UncachedStep(self._full_pass, source, decoding, self.ids.pad_id)
        source = self.source.with_declared_shapes(source)
        return CachedStep(self.graph, source, decoding, self.gives_probabilities)

    def logits(self, source: dict[str, Tensor], labels: Tensor) -> Tensor:
        """`[batch, time, vocab]`: the logits for each of `labels`, given those before it."""
        target = ops.pad(labels, [[0, 0], [1, 0]], constant_values=self.ids.start_id)[:, :-1]
        return self._full_pass(source)(target)

    def _full_pass(self, source: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """Encodes the source, and gives a function from a whole target to its logits."""
        graph, take_log = self.graph, self.gives_probabilities
        encoded = graph.encode(self.source.with_declared_shapes(source))
        return lambda target: logits_in(graph.decode(encoded, target), graph, take_log)


@contextlib.contextmanager
def _at_once() -> Iterator[None]:
    """Runs code on the model's own variables, even in the middle of a trace that has stand-ins."""
    with loops.eager_scope(), keras.StatelessScope(initialize_variables=False):
        yield
