"""What a graph takes as its source: ids or features, their padding, and their limits."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Tensor, is_float
from keras_transformer.decoding.replay.graph import Call, Graph, calls_after
from keras_transformer.decoding.replay.strides import strides
from keras_transformer.errors import InputError
from keras_transformer.layers.embedding import TokenEmbedding, check_ids
from keras_transformer.layers.log_mel import LogMel
from keras_transformer.layers.positions import PositionEncoding

Arrays = dict[str, np.ndarray]


def first_embedding(calls: list[Call]) -> Any:
    """The layer that looks ids up on one side of the graph, if there is one."""
    kinds = (TokenEmbedding, keras.layers.Embedding)
    return next((call.operation for call in calls if isinstance(call.operation, kinds)), None)


def table_size(embedding: Any) -> int:
    return embedding.vocab_size if isinstance(embedding, TokenEmbedding) else embedding.input_dim


def position_limit(calls: list[Call]) -> int | None:
    """The longest input that fits every learned position table among `calls`."""
    kinds = (TokenEmbedding, PositionEncoding)
    limits = (
        (getattr(call.operation, "max_length", None) or 0) * stride
        for call, stride in strides(calls).items()
        if isinstance(call.operation, kinds)
    )
    return min(filter(None, limits), default=None)


def lengthened(sequence: Tensor, length: int, value: Any, exactly: bool = False) -> Tensor:
    """`sequence` padded to at least `length` positions. `exactly` says that it has no more."""
    batch, time, *rest = ops.shape(sequence)
    wanted = max(time, length) if isinstance(time, int) else ops.maximum(time, length)
    filler = np.asarray(value).astype(keras.backend.standardize_dtype(sequence.dtype)).item()
    widths = [[0, 0], [0, wanted - time], *([0, 0] for _ in rest)]
    padded = ops.pad(sequence, widths, constant_values=filler)
    return ops.reshape(padded, (batch, length if exactly else wanted, *rest))


def named(source: Any) -> dict[str, Any]:
    return source if isinstance(source, dict) else {"source": source}


def extents(ids: Tensor, pad_id: int) -> Tensor:
    """`[batch]`: each row's length up to its last real id, and at least 1."""
    lengths = ops.arange(ops.shape(ids)[1], dtype="int32") + 1
    return ops.max(ops.where(ops.equal(ids, pad_id), 0, lengths), axis=1, initial=1)


def pad_rows(rows: Any, value: float, dtype: str) -> np.ndarray:
    """An array as it is, or a list of rows of unequal lengths padded at the end."""
    if ops.is_tensor(rows):
        rows = ops.convert_to_numpy(rows)
    if isinstance(rows, list | tuple) and rows and all(np.ndim(row) for row in rows):
        arrays = [np.asarray(row) for row in rows]
        longest = max(arrays, key=len)
        padded = np.full((len(arrays), *longest.shape), value, dtype)
        for slot, row in zip(padded, arrays, strict=True):
            slot[: len(row)] = row.reshape(-1, *longest.shape[1:]) if len(row) else value
        return padded
    return np.asarray(rows).astype(dtype)


class SourceInputs:
    """Describes a graph's source inputs. A decoder-only graph has none.

    Attributes:
        inputs: By name; the main one is always "source".
        min_length: A shorter source is padded to this, as for a wide convolution.
        max_length: The most positions that a source may have, if there is a limit.
        front_end: The layer that makes frames of the source, if that is sound. Lengths then count
            those frames.
        fixed_length: The frames of a source of features that always has as many.
    """

    def __init__(self, graph: Graph, default_pad_id: int) -> None:
        self.inputs = graph.source_inputs
        self.min_length = 1
        self.max_length = position_limit(graph.source_calls)
        main = self.inputs.get("source")
        self.embedding = first_embedding(calls_after(main, graph.source_calls))
        self.takes_ids = (
            main is not None
            and len(main.shape) == 2
            and (self.embedding is not None or not is_float(main))
        )
        self.pad_value = self._pad_value(graph, default_pad_id)
        self.front_end = _front_end(graph)
        self.fixed_length = main.shape[1] if main is not None and len(main.shape) > 2 else None
        if self.front_end is not None:
            self.fixed_length = self.max_length = self.front_end.num_frames
        self._stride = max(strides(graph.source_calls).values(), default=1)

    def default_limit(self, tokens: int) -> int:
        """What a limit meant for text becomes: the frames that the model holds, or else as many
        as it shortens to that many positions.
        """
        if self.takes_ids or not self.inputs:
            return tokens
        return max(self.fixed_length or self.max_length or tokens * self._stride, tokens)

    def _pad_value(self, graph: Graph, default_pad_id: int) -> Any:
        if self.takes_ids:
            pad_id = getattr(self.embedding, "pad_id", 0 if self.embedding else None)
            return default_pad_id if pad_id is None else pad_id
        layers = (call.operation for call in graph.source_calls)
        return next((x.mask_value for x in layers if isinstance(x, keras.layers.Masking)), 0.0)

    @property
    def declared_length(self) -> int | None:
        """The fixed length of a source of ids. Most graphs take other lengths all the same."""
        return self.inputs["source"].shape[1] if self.takes_ids else None

    @property
    def timed(self) -> list[str]:
        """The inputs whose length may vary."""
        lengths = ((None,), (self.declared_length,)) if self.front_end is None else ()
        return [name for name, x in self.inputs.items() if x.shape[1:2] in lengths]

    def arrays(self, source: Any) -> Arrays:
        """The user's argument as one checked array per input."""
        alias = {self.inputs["source"].name: "source"} if self.inputs else {}
        given = {alias.get(name, name): value for name, value in named(source).items()}
        if set(given) != set(self.inputs):
            raise InputError(
                f"The model's source is a dict of {sorted(self.inputs)}. Received: {sorted(given)}"
            )
        return {name: self._array(name, given[name]) for name in self.inputs}

    def _array(self, name: str, given: Any) -> np.ndarray:
        expected = self.inputs[name]
        try:
            array = pad_rows(given, self._padding(name), expected.dtype)
        except (TypeError, ValueError):
            raise InputError(
                f"`{name}` must hold numbers of shape {expected.shape}; `translate` takes text. "
                f"Received: {given!r:.60}"
            ) from None
        if array.ndim != len(expected.shape) or not _fits(array.shape[2:], expected.shape[2:]):
            raise InputError(f"`{name}` must have shape {expected.shape}. Received: {array.shape}")
        if name == "source":
            self._check_values(array)
        return array

    def _check_values(self, array: np.ndarray) -> None:
        if self.front_end is not None:
            self.front_end.compute_output_shape(array.shape)
        if self.takes_ids and self.embedding is not None:
            check_ids(array, table_size(self.embedding), f"layer '{self.embedding.name}'")
        if self.max_length and self.takes_ids and array.shape[1] > self.max_length:
            fixed = self.max_length == self.declared_length
            limit = "input's fixed length" if fixed else "learned position table"
            raise InputError(
                f"A source of length {array.shape[1]} is longer than the {limit} "
                f"(max_length={self.max_length})."
            )

    def _padding(self, name: str) -> Any:
        return self.pad_value if name == "source" else 0

    def padded(self, arrays: Arrays, extra: int) -> Arrays:
        """`arrays` with `extra` more positions of padding."""

        def pad(name: str) -> np.ndarray:
            widths = [(0, extra if axis == 1 else 0) for axis in range(arrays[name].ndim)]
            return np.pad(arrays[name], widths, constant_values=self._padding(name))

        return {**arrays, **{name: pad(name) for name in self.timed}}

    def lengths(self, source: dict[str, Tensor]) -> Tensor:
        """Real positions per sentence, `[batch]`."""
        if self.front_end is not None:  # The model reads its padding too.
            return ops.full(ops.shape(source["source"])[:1], self.fixed_length, "int32")
        if "source_mask" in source:
            real = ops.cast(source["source_mask"], "bool")
        else:
            real = ops.not_equal(source["source"], self.pad_value)
        while len(real.shape) > 2:
            real = ops.any(real, axis=-1)
        return ops.sum(ops.cast(real, "int32"), axis=1)

    def cut(self, arrays: Arrays, length: int) -> Arrays:
        """The first `length` positions of `arrays`."""
        return {**arrays, **{name: arrays[name][:, :length] for name in self.timed}}

    def fitted(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        """The source as the graph needs it: long enough, and with the sizes that tracing forgot."""

        def fit(name: str) -> Tensor:
            tensor, shape = source[name], self.inputs[name].shape[1:]
            if name not in self.timed:
                return tensor if None in shape else ops.reshape(tensor, (-1, *shape))
            if self.min_length == 1:
                return tensor
            exactly = self.min_length == self.max_length
            return lengthened(tensor, self.min_length, self._padding(name), exactly)

        return {name: fit(name) for name in source}

    def sample(self, batch_size: int, length: int, rng: np.random.Generator) -> Arrays:
        """Random input without padding, to try the graph on."""

        def draw(name: str, spec: keras.KerasTensor) -> np.ndarray:
            shape = (batch_size, *(size or length for size in spec.shape[1:]))
            if name == "source" and self.takes_ids:
                size = table_size(self.embedding) if self.embedding else 2
                return rng.choice(np.delete(np.arange(size), self.pad_value), shape)
            return (
                rng.normal(size=shape) if is_float(spec) and "mask" not in name else np.ones(shape)
            )

        return {name: draw(name, spec).astype(spec.dtype) for name, spec in self.inputs.items()}


def _front_end(graph: Graph) -> LogMel | None:
    """Only if all that the model learns of its source comes through that layer."""
    given = set(map(id, graph.source_inputs.values()))
    readers = [call.operation for call in graph.calls if given & set(map(id, call.inputs))]
    only_one = len(given) == len(readers) == 1
    return readers[0] if only_one and isinstance(readers[0], LogMel) else None


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return all(wanted in (None, size) for size, wanted in zip(shape, expected, strict=True))
