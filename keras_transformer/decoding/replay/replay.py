"""One model's graph as search and scoring need it: a step, and a full pass."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor, concrete_values
from keras_transformer.decoding.replay.graph import Graph, replay
from keras_transformer.decoding.replay.inputs import (
    Arrays,
    SourceInputs,
    first_embedding,
    lengthened,
    position_limit,
    table_size,
)
from keras_transformer.decoding.replay.nested import holds_values, is_container, opened
from keras_transformer.decoding.replay.probe import (
    Probe,
    keeps_its_mask,
    may_look_ahead,
    own_position_limit,
)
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
    """Runs one model in parts. It is a plain object, so Keras neither tracks nor saves it.

    Attributes:
        outline: The graph as Keras holds it, in which a nested model is one call.
        graph: The graph that is run: the outline, opened if that gives the same output.
        logits_index: The place of the logits among the model's outputs.
        sample: A source that the graph is known to take, once it was tried.
        adds_start: Whether a prompt follows the start token, or begins at position 0 itself.
    """

    def __init__(
        self, model: keras.Model, outline: Graph, ids: SpecialIds, logits_index: int = 0
    ) -> None:
        self.model, self.outline, self.ids, self.logits_index = model, outline, ids, logits_index
        self.graph = opened(outline)
        self.source = SourceInputs(self.graph, ids.pad_id)
        self.max_target_length = position_limit(self.graph.target_calls)
        self.sample: Arrays = {}
        self.adds_start = True
        self._reads_at_once: bool | None = None
        self._nested = any(is_container(call.operation) for call in outline.calls)
        self._known = keeps_its_mask(self.graph, self.source)
        self._fixed_target = False
        self._verdict: Verdict | None = None
        self._tried_with: Any = None  # The fingerprint of the weights behind `_verdict`.
        self._summing: tuple[list[int], Any] = [], None  # Some weights, and `_sums` of them.
        self._warned: set[str] = set()
        if not self._known:
            with contextlib.suppress(Exception), _at_once():  # Search would report the failure.
                self._keep_to_own_tables()
                if self.declares_lengths:
                    self._keep_to_declared_lengths()

    @property
    def declares_lengths(self) -> bool:
        """Whether an input of ids has a fixed length."""
        return bool(self.source.declared_length or self.graph.target.shape[1])

    def _keep_to_own_tables(self) -> None:
        def least(limit: int | None, calls: Any) -> int | None:
            return min(filter(None, (limit, own_position_limit(calls))), default=None)

        self.source.max_length = least(self.source.max_length, self.graph.source_calls)
        self.max_target_length = least(self.max_target_length, self.graph.target_calls)

    def _keep_to_declared_lengths(self) -> None:
        """Only where the graph needs them: other lengths are less work."""
        probe, source, target_length = self._probe(), self.source, self.graph.target.shape[1]
        if source.declared_length and probe.why_padding_matters():
            source.min_length = source.max_length = source.declared_length
        if target_length and not probe.takes_a_longer_target():
            self._fixed_target, self.max_target_length = True, target_length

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

    @property
    def reads_at_once(self) -> bool:
        """Whether a prompt can be read in one pass. That has a trial of its own, on first need."""
        if not self.verdict.cacheable:
            return False
        if self._reads_at_once is None:
            compiled = functools.partial(loops.compile_inference, model=self.model)
            compile_ = (lambda function: function) if self._known else compiled
            with _at_once():
                probe = self._probe()
                self._reads_at_once = probe.reads_as_it_runs(compile_, self.gives_probabilities)
        return self._reads_at_once

    def _fingerprint(self) -> Any:
        """Changes with any weight that could change the verdict; None while JAX traces."""
        weights = self.model.weights
        if not weights or (self._known and all(self._verdict or ())):
            return len(weights)  # LoRA and quantization add some.
        if (ids := list(map(id, weights))) != self._summing[0]:
            sum_up = functools.partial(_sums, weights)
            self._summing = ids, loops.compile_inference(sum_up, self.model)
        sums = concrete_values(self._summing[1](ops.zeros(1)))
        return None if sums is None else sums.tobytes()

    def _judge(self) -> Verdict:
        probe = self._probe()
        slow, padding = probe.why_not_cacheable(), probe.why_padding_matters()
        self.sample = probe.sample if self.source.front_end is None else {}
        self._reads_at_once = None
        if self.source.min_length == self.source.max_length:  # Every source is padded alike.
            padding = None
        elif not self._known:
            self.source.min_length = probe.least_source_length()
        if slow:
            self._warn(f"Decoding without a cache, which is correct but slow: {slow}.")
        if padding:
            self._warn(f"Answers depend on the source's padding, and so on the batch: {padding}.")
        if "gives_probabilities" not in vars(self):  # A trace on JAX could not find it out.
            self.gives_probabilities = probe.gives_probabilities()
        return Verdict(cacheable=not slow, ignores_padding=not padding)

    def _probe(self) -> Probe:
        """Also decides whether the opened graph may stand for the model."""
        if self._nested:
            with contextlib.suppress(Exception):
                graph = opened(self.outline) if self.graph is self.outline else self._up_to_date()
                probe = Probe(graph, self.source, self.ids.pad_id)
                if probe.agrees_with(self.outline):
                    self.graph = graph
                    return probe
            self.graph, self._known = self.outline, False
        if self.source.front_end is not None and (decoder := _decoder_of(self.graph)):
            # Even the shortest sound costs a whole window, and has no padding that could be missed.
            return Probe(decoder, SourceInputs(decoder, self.ids.pad_id), self.ids.pad_id)
        return Probe(self.graph, self.source, self.ids.pad_id)

    def _up_to_date(self) -> Graph:
        """The graph, opened anew if it holds what was computed from earlier weights."""
        calls = self.graph.calls if self._nested and self.graph is not self.outline else []
        if not holds_values(calls):
            return self.graph
        graph = opened(self.outline)
        if len(graph.calls) != len(calls):
            raise RuntimeError("A layer's `call` makes other calls than when the model was tried.")
        return graph

    def agrees_with(self, other: "Replay") -> bool:
        """Whether another model with the same inputs gives the same output on random input."""
        with _at_once():
            return Probe(self.outline, self.source, self.ids.pad_id).agrees_with(other.outline)

    def warn_of_leaks(self) -> None:
        """For `fit`, which would spend hours on a model that reads its padding or its answers."""
        if self._known and not self._nested and not may_look_ahead(self.graph):
            return
        padding = future = None
        # A graph that cannot take random input may still train on its own.
        with contextlib.suppress(Exception), _at_once():
            probe = self._probe()
            padding, future = probe.why_padding_matters(), probe.why_it_sees_the_future()
        if padding:
            self._warn(f"The model will learn from the source's padding: {padding}.")
        if future:
            self._warn(
                f"The model will learn to copy the next token, which search cannot give it: "
                f"{future}. Use `DecoderBlock`, or a causal mask."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, DecodingWarning, stacklevel=2)

    def check_arrays(self, inputs: dict[str, Any], labels: Any, ignored_label: int | None) -> None:
        """Compiled code cannot see ids out of range, and on JAX it would read them as NaN."""
        sides = {"target": self.graph.target_calls}
        if self.source.takes_ids:
            sides["source"] = self.graph.source_calls
        for name, calls in sides.items():
            embedding = first_embedding(calls)
            if embedding is not None and isinstance(inputs.get(name), np.ndarray):
                check_ids(inputs[name], table_size(embedding), f"layer '{embedding.name}'")
        if isinstance(labels, np.ndarray):
            check_ids(labels[labels != ignored_label], self.graph.vocab_size, "the labels")

    def step(self, source: dict[str, Tensor], decoding: Decoding) -> CachedStep | UncachedStep:
        """Encodes the source, and gives the step that search runs on."""
        if not self.verdict.cacheable:
            return UncachedStep(self._full_pass, source, decoding, self.ids.pad_id)
        graph, take_log = self._up_to_date(), self.gives_probabilities
        return CachedStep(graph, self.source.fitted(source), decoding, take_log)

    def without_head(self) -> tuple["Replay", Callable[[Tensor], Tensor]]:
        """The model up to where it widens to the vocabulary, and the function from there on."""
        _ = self.verdict
        graph, take_log, body = self._up_to_date(), self.gives_probabilities, copy.copy(self)
        hidden, calls = graph.head()
        body.graph = Graph(graph.inputs, [x for x in graph.calls if x not in calls], hidden)
        body._nested, body.gives_probabilities = False, False
        return body, lambda x: logits_in(replay(calls, {id(hidden): x}), graph, take_log)

    def logits(self, source: dict[str, Tensor], labels: Tensor) -> Tensor:
        """`[batch, time, vocab]`: the logits for each of `labels`, given those before it."""
        target = ops.pad(labels, [[0, 0], [1, 0]], constant_values=self.ids.start_id)[:, :-1]
        return self.next_logits(source, target)

    def next_logits(self, source: dict[str, Tensor], target: Tensor) -> Tensor:
        """`[batch, time, vocab]`: the logits for the token after each of `target`."""
        _ = self.verdict  # The trial settles which graph is run, and how short a source may be.
        return self._full_pass(source)(target)

    def _full_pass(self, source: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """Encodes the source, and gives a function from a whole target to its logits."""
        graph, take_log = self._up_to_date(), self.gives_probabilities
        encoded = graph.encode(self.source.fitted(source))

        def decode(target: Tensor) -> Tensor:
            if not self._fixed_target:
                return logits_in(graph.decode(encoded, target), graph, take_log)
            length = graph.target.shape[1]  # A history of a fixed size may have more room.
            whole = lengthened(target[:, :length], length, self.ids.pad_id, exactly=True)
            logits = logits_in(graph.decode(encoded, whole), graph, take_log)
            return logits[:, : ops.shape(target)[1]]

        return decode

    def with_declared_lengths(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """A batch of any lengths, padded for nested models, which insist on their inputs' own."""
        batch, source = dict(batch), self.source
        if length := source.declared_length:
            exactly = source.min_length == length
            batch["source"] = lengthened(batch["source"], length, source.pad_value, exactly)
        if length := self.graph.target.shape[1]:
            pad_id = self.ids.pad_id
            batch["target"] = lengthened(batch["target"], length, pad_id, self._fixed_target)
        return batch


def _decoder_of(graph: Graph) -> Graph | None:
    """The target's side alone, if it reads just one tensor of the source's, of a fixed shape."""
    made = {id(x) for call in graph.source_calls for x in call.outputs}
    read = {id(x): x for call in graph.target_calls for x in call.inputs if id(x) in made}
    if len(read) != 1 or None in (memory := read.popitem()[1]).shape[1:]:
        return None
    return Graph({"source": memory, "target": graph.target}, graph.target_calls, graph.logits)


def _sums(weights: list[keras.Variable], unused: Tensor) -> Tensor:
    """Reads each weight once, which is less than one step of decoding does."""
    return ops.stack([ops.sum(ops.cast(weight, "float32")) for weight in weights])


@contextlib.contextmanager
def _at_once() -> Iterator[None]:
    """Runs code on the model's own variables, even in the middle of a trace that has stand-ins."""
    with loops.eager_scope(), keras.StatelessScope(initialize_variables=False):
        yield
