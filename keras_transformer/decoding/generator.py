"""Search and scoring on one model's graph, as functions of tensors.

Nothing here leaves the graph, so all of it can be traced into an export.
"""

import functools
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import NAME, Tensor
from keras_transformer.decoding.graph import Graph
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.probe import Probe
from keras_transformer.decoding.search import rows_per_sentence, search
from keras_transformer.decoding.source import (
    Arrays,
    Source,
    extents,
    first_embedding,
    position_limit,
    table_size,
)
from keras_transformer.decoding.splitting import Splitter
from keras_transformer.decoding.step import CachedStep, UncachedStep
from keras_transformer.decoding.task import Hypotheses, Task
from keras_transformer.errors import DecodingWarning, InputError
from keras_transformer.layers.embedding import check_ids
from keras_transformer.layers.protocol import Decoding

__all__: list[str] = []

_LENGTH_ALLOWANCE = 10
_PROMPT_ALLOWANCE = 64  # A prompt's length says nothing about its continuation's.


class SpecialIds(NamedTuple):
    pad_id: int
    start_id: int
    end_id: int


class Verdict(NamedTuple):
    cacheable: bool
    ignores_padding: bool


class Generator:
    """Decodes with one model. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, model: keras.Model, ids: SpecialIds) -> None:
        self.graph = Graph(model)
        self.ids = ids
        self._model = model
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

    def check(self, options: DecodingOptions) -> None:
        check_ids(np.array(options.banned_tokens), self.graph.vocab_size, "`banned_tokens`")
        if (options.max_length or 0) > (self.max_target_length or float("inf")):
            raise InputError(
                f"max_length={options.max_length} is more than the decoder's learned position "
                f"table holds ({self.max_target_length})."
            )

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

    def request(
        self, source: dict[str, Tensor], forced: Tensor, seeds: Tensor, options: DecodingOptions
    ) -> dict[str, Any]:
        """The tensors that `search` takes. `forced` is `[batch, time]` padded with -1, or None."""
        zeros = ops.zeros_like(seeds, "int32")
        given = zeros if forced is None else ops.sum(ops.cast(forced >= 0, "int32"), axis=1)
        prompt_length = given if self.decoder_only else zeros
        caps = zeros + (options.max_length or self._default_caps(source, given, options))
        if self.max_target_length:
            caps = ops.maximum(ops.minimum(caps, self.max_target_length - prompt_length), 1)
        rows = {
            "max_length": caps,
            "length_penalty": ops.cast(zeros, "float32") + options.length_penalty,
            "seed": seeds,
        }
        if forced is not None:
            rows.update(forced=forced, prompt_length=prompt_length)
        return {"source": source, "rows": rows}

    def _default_caps(
        self, source: dict[str, Tensor], prefix_length: Tensor, options: DecodingOptions
    ) -> Any:
        if self.decoder_only:
            return _PROMPT_ALLOWANCE + options.min_length
        scaled = ops.cast(self.source.lengths(source), "float32") * options.max_length_ratio
        caps = ops.cast(scaled, "int32") + _LENGTH_ALLOWANCE
        return ops.maximum(caps, ops.maximum(prefix_length, options.min_length) + _LENGTH_ALLOWANCE)

    @staticmethod
    def steps_needed(request: dict[str, Any]) -> Tensor:
        rows = request["rows"]
        steps = rows["max_length"] + rows.get("prompt_length", 0)
        return ops.max(ops.pad(steps, [[0, 1]], constant_values=1))  # The batch may be empty.

    def search(
        self, request: dict[str, Any], options: DecodingOptions, capacity: int | None = None
    ) -> Hypotheses:
        """`capacity` fixes the number of positions, for a backend that needs static shapes."""
        longest = capacity or ops.max(ops.pad(request["rows"]["max_length"], [[0, 1]]))

        def piece(request: dict[str, Any]) -> Hypotheses:
            with kernels.tuned("search"):
                return self.search_whole(request, options, capacity, longest)

        # Not by the length allowed, which few outputs reach.
        return self._splitter.run(piece, request, ops.zeros_like(request["rows"]["max_length"]))

    def search_whole(
        self, request: dict[str, Any], options: DecodingOptions, capacity: Any, time: Any
    ) -> Hypotheses:
        """Searches all rows as one batch, and pads their tokens to `time`."""
        steps = self.steps_needed(request) if capacity is None else capacity
        task = Task(options, *self.ids, capacity=steps, **request["rows"])
        decoding = Decoding(task.batch_size, rows_per_sentence(options), steps)
        source = self.source.with_declared_shapes(request["source"])
        step: CachedStep | UncachedStep
        if self.verdict.cacheable:
            step = CachedStep(self.graph, source, decoding)
        else:
            step = UncachedStep(self.graph, source, decoding, self.ids.pad_id)
        return search(step, step.empty_cache, task, time)

    @property
    def _splitter(self) -> Splitter:
        return Splitter(self._model, self.source, self._can_trim)

    @property
    def _can_trim(self) -> bool:
        only_ids = self.source.takes_ids and list(self.source.inputs) == self.source.timed[:1]
        return self.verdict.ignores_padding and only_ids  # The trial must not run inside a piece.

    @property
    def can_compile(self) -> bool:
        """Whether a source may be padded to a fixed length, and searched with a fixed cache."""
        return self._can_trim and self.verdict.cacheable

    def shifted(self, labels: Tensor) -> Tensor:
        """The decoder's input for teacher forcing."""
        return ops.pad(labels, [[0, 0], [1, 0]], constant_values=self.ids.start_id)[:, :-1]

    def log_probs(self, source: dict[str, Tensor], labels: Tensor) -> Tensor:
        """Of each label, `[batch, time]`; zero at padding."""
        time = ops.shape(labels)[1]

        def piece(batch: dict[str, Any]) -> Tensor:
            labels = batch["labels"]
            if NAME == "tensorflow" and self.verdict.cacheable:  # So no position looks ahead.
                labels = labels[:, : ops.max(extents(labels, self.ids.pad_id))]
            found = self._log_probs(batch["source"], labels)
            return ops.pad(found, [[0, 0], [0, time - ops.shape(found)[1]]])

        batch = {"source": source, "labels": labels}
        return self._splitter.run(piece, batch, extents(labels, self.ids.pad_id))

    def _log_probs(self, source: dict[str, Tensor], labels: Tensor) -> Tensor:
        encoded = self.graph.encode(self.source.with_declared_shapes(source))
        logits = self.graph.decode(encoded, self.shifted(labels))[id(self.graph.logits)]
        rows = ops.log_softmax(ops.cast(ops.reshape(logits, (-1, logits.shape[-1])), "float32"))
        picked = ops.reshape(kernels.pick(rows, ops.reshape(labels, (-1, 1))), ops.shape(labels))
        return ops.where(ops.equal(labels, self.ids.pad_id), 0.0, picked)
