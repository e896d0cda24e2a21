"""Cuts a request into pieces of sentences of like length, each without its spare padding."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor
from keras_transformer.decoding.replay.inputs import Source, extents

_MOST_ROWS, _MOST_POSITIONS = 32, 2048  # In a piece, padding included.

Batch = dict[str, Any]  # Tensors with one row for each sentence; its source is at "source".


@dataclasses.dataclass(frozen=True)
class Splitter:
    model: keras.Model
    source: Source
    trims: bool

    def run(self, function: Callable[[Batch], Any], batch: Batch, target_sizes: Tensor) -> Any:
        """`function(batch)`. Off TensorFlow, `Runner` has cut a large request up already."""
        if NAME != "tensorflow":
            return function(batch)
        from keras_transformer.backend.tf.loops import in_pieces

        # Read once, out here: pieces that touched variables would have to wait for each other.
        weights = [(weight, ops.copy(weight)) for weight in self.model.weights]

        def on_piece(piece: Batch) -> Any:
            with keras.StatelessScope(weights, initialize_variables=False):
                return function({**piece, "source": self._trimmed(piece["source"])})

        sizes = target_sizes + self._sizes(batch["source"])
        return in_pieces(on_piece, batch, sizes, _MOST_ROWS, _MOST_POSITIONS)

    def _sizes(self, source: dict[str, Tensor]) -> Any:
        if self.trims:
            return extents(source["source"], self.source.pad_value)
        return ops.shape(source["source"])[1] if "source" in self.source.timed else 0

    def _trimmed(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.trims:
            return source
        return {"source": source["source"][:, : ops.max(self._sizes(source))]}
