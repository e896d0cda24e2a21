"""Search and scoring on one model's graph, as functions of tensors.

Nothing here leaves the graph, so all of it can be traced into an export.
"""

from typing import Any

import numpy as np
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import NAME, Tensor
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.inputs import (
    extents,
)
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.run import rows_per_sentence, search
from keras_transformer.decoding.search.task import Hypotheses, Task
from keras_transformer.decoding.splitting import Splitter
from keras_transformer.errors import InputError
from keras_transformer.layers.embedding import check_ids
from keras_transformer.layers.protocol import Decoding

_LENGTH_ALLOWANCE = 10
_PROMPT_ALLOWANCE = 64  # A prompt's length says nothing about its continuation's.


class Generator:
    """Decodes with one model. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self._model = replay, replay.model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.replay, name)

    def check(self, options: DecodingOptions) -> None:
        check_ids(np.array(options.banned_tokens), self.graph.vocab_size, "`banned_tokens`")
        if (options.max_length or 0) > (self.max_target_length or float("inf")):
            raise InputError(
                f"max_length={options.max_length} is more than the decoder's learned position "
                f"table holds ({self.max_target_length})."
            )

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
        task = Task(options, *self.replay.ids, capacity=steps, **request["rows"])
        decoding = Decoding(task.batch_size, rows_per_sentence(options), steps)
        step = self.replay.step(request["source"], decoding)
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
        logits = self.replay.logits(source, labels)
        rows = ops.log_softmax(ops.cast(ops.reshape(logits, (-1, logits.shape[-1])), "float32"))
        picked = ops.reshape(kernels.pick(rows, ops.reshape(labels, (-1, 1))), ops.shape(labels))
        return ops.where(ops.equal(labels, self.ids.pad_id), 0.0, picked)
