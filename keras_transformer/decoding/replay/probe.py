"""Tries a graph on a tiny input, since a step derived from it can be wrong without any error."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend.tensors import Tensor, is_float, nested_layers
from keras_transformer.decoding.replay.graph import Call, Graph, Values
from keras_transformer.decoding.replay.inputs import Arrays, SourceInputs, position_limit
from keras_transformer.decoding.replay.step import CachedStep
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.masks import mask_of
from keras_transformer.layers.protocol import Decoding, NotCacheable

_SENTENCES, _WIDTH, _TARGET_LENGTH, _EXTRA_PADDING = 2, 2, 4, 3
_SOURCE_LENGTHS = (6, 48, 384)

# Keras's layers that are known to treat each position alone.
_PER_POSITION = (
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.LayerNormalization,
    keras.layers.Rescaling,
)


def is_known(call: Call) -> bool:
    """Whether the call is one whose treatment of positions and masks no weights can change."""
    if not isinstance(call.operation, keras.Layer):  # Keras records the making of masks as ops.
        return not any(map(is_float, call.outputs))
    kinds = map(type, nested_layers(call.operation))
    return all(x in _PER_POSITION or x.__module__.startswith("keras_transformer.") for x in kinds)


def keeps_its_mask(graph: Graph, source: SourceInputs) -> bool:
    """True where it needs no trial to see that the source's padding stays masked."""
    masks = isinstance(source.embedding, TokenEmbedding) and source.embedding.pad_id is not None
    if source.inputs and not (masks and len(source.inputs) == 1):
        return False
    layers = [call.operation for call in graph.source_calls]
    passed_on = all(getattr(layer, "supports_masking", True) for layer in layers)
    return passed_on and all(map(is_known, graph.source_calls + graph.target_calls))


class Probe:
    """One full pass over random input, to which other ways of computing it are compared."""

    def __init__(self, graph: Graph, source: SourceInputs, pad_id: int) -> None:
        rng = np.random.default_rng(0)
        self._graph, self._source = graph, source
        self._extra = min(_EXTRA_PADDING, (source.max_length or 2**31) - 1)
        length = min(_TARGET_LENGTH, position_limit(graph.target_calls) or _TARGET_LENGTH)
        real_ids = np.delete(np.arange(graph.vocab_size, dtype="int32"), pad_id)
        self._target = rng.choice(real_ids, (_SENTENCES * _WIDTH, length))
        self.sample, self._full = self._shortest_working_sample(rng)
        dtypes = {x.dtype for call in graph.target_calls for x in call.outputs}
        self._tolerance = 1e-1 if dtypes & {"float16", "bfloat16"} else 3e-3

    def _shortest_working_sample(self, rng: np.random.Generator) -> tuple[Arrays, Values]:
        """A wide or strided convolution cannot take a short source."""

        def attempt(length: int) -> tuple[Arrays, Values]:
            room = (self._source.max_length or 2**31) - self._extra
            sample = self._source.sample(_SENTENCES, min(length, room), rng)
            return sample, self._full_pass(sample)

        for length in _SOURCE_LENGTHS[:-1]:
            with contextlib.suppress(Exception):
                return attempt(length)
        return attempt(_SOURCE_LENGTHS[-1])

    def _full_pass(self, sample: Arrays) -> Values:
        tiled = {name: np.repeat(array, _WIDTH, axis=0) for name, array in sample.items()}
        encoded = self._graph.encode(tree.map_structure(ops.convert_to_tensor, tiled))
        return self._graph.decode(encoded, ops.convert_to_tensor(self._target))

    def gives_probabilities(self) -> bool:
        """Whether the output at every position is at least 0 and sums to 1."""
        output = _numpy(self._full[id(self._graph.logits)])
        return bool(output.min() >= 0 and np.allclose(output.sum(-1), 1, atol=self._tolerance))

    def why_not_cacheable(self) -> str | None:
        """None if the cached step gives the full pass's logits."""
        for call in self._graph.target_calls:
            if _mixes_positions(call.operation):
                return f"layer '{call.name}' mixes positions and has no `start_decoding`"
        try:
            return self._compare_steps()
        except NotCacheable as reason:
            return str(reason)
        except Exception as error:  # Any layer may fail in any way on a single position.
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            return f"the graph fails on a single position ({' '.join(lines[:2]):.200})"

    def _compare_steps(self) -> str | None:
        length = self._target.shape[1]
        source = tree.map_structure(ops.convert_to_tensor, self.sample)
        step = CachedStep(self._graph, source, Decoding(_SENTENCES, _WIDTH, length))
        cache = step.empty_cache
        for index in range(length):
            tokens = ops.convert_to_tensor(self._target[:, index])
            values, cache = step.values(tokens, ops.convert_to_tensor(index, "int32"), cache)
            for call, tensor in self._sequences(self._graph.target_calls, self._target.shape):
                if self._differ(self._full[id(tensor)][:, index : index + 1], values[id(tensor)]):
                    return f"layer '{call.name}' gives another result position by position"
        return None

    def why_padding_matters(self) -> str | None:
        """None if more padding on the source leaves the logits as they are."""
        if "source" not in self._source.timed:
            return None
        padded = self._full_pass(self._source.padded(self.sample, self._extra))
        logits = id(self._graph.logits)
        if not self._differ(self._full[logits], padded[logits]):
            return None
        return self._lost_mask() or self._first_change(padded)

    def _lost_mask(self) -> str | None:
        """Names the first layer that takes a masked sequence and returns an unmasked one."""
        masked_anywhere = False
        for call in self._graph.source_calls:
            takes, gives = self._masked(call.inputs), self._masked(call.outputs)
            masked_anywhere |= any(gives)
            if any(takes) and gives and not any(gives):
                return f"layer '{call.name}' loses the padding mask"
        return None if masked_anywhere else "no layer masks the source's padding"

    def _masked(self, tensors: list[keras.KerasTensor]) -> list[bool]:
        sequences = [x for x in tensors if len(x.shape) == 3 and is_float(x)]
        return [mask_of(self._full[id(x)]) is not None for x in sequences]

    def _first_change(self, padded: Values) -> str:
        calls = self._graph.source_calls + self._graph.target_calls
        for call, tensor in self._sequences(calls, (len(self._target),)):
            plain = self._full[id(tensor)]
            if self._differ(plain, padded[id(tensor)][tuple(map(slice, plain.shape))]):
                return f"layer '{call.name}' ignores the padding mask"
        return "a layer ignores the padding mask"

    def _sequences(self, calls: list[Call], leading: Any) -> Iterator[tuple[Call, Any]]:
        """The float outputs of `calls` whose shape begins with `leading`."""
        for call in calls:
            for tensor in filter(is_float, call.outputs):
                if tuple(self._full[id(tensor)].shape[: len(leading)]) == tuple(leading):
                    yield call, tensor

    def _differ(self, expected: Tensor, actual: Tensor) -> bool:
        first, second = _numpy(expected), _numpy(actual)
        if first.shape != second.shape:
            return True
        # Logits may hold huge values that ban tokens, which must not set the scale.
        scale = np.abs(first[np.abs(first) < 1e6]).max(initial=0.0)
        return not np.allclose(first, second, rtol=self._tolerance, atol=self._tolerance * scale)


def _numpy(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def _mixes_positions(layer: Any) -> bool:
    """Known by kind, because a wide dilation or weights still at zero would pass the probe."""
    if hasattr(layer, "start_decoding"):
        return False
    if isinstance(layer, keras.Model):
        return any(map(_mixes_positions, layer.layers))
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        return True
    return any(size > 1 for size in tree.flatten(getattr(layer, "kernel_size", ())))
