"""Tries a graph on a tiny input, since a step derived from it can be wrong without any error."""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend.loops import check_shapes
from keras_transformer.backend.tensors import Tensor, is_float, nested_layers
from keras_transformer.decoding.replay.graph import Call, Graph, Values
from keras_transformer.decoding.replay.inputs import Arrays, SourceInputs, position_limit
from keras_transformer.decoding.replay.step import CachedStep, logits_in
from keras_transformer.errors import InputError, cause
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.blocks import EncoderBlock
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.masks import mask_of
from keras_transformer.layers.padding_probe import padding_effect
from keras_transformer.layers.protocol import Decoding, NotCacheable

_SENTENCES, _WIDTH, _TARGET_LENGTH = 2, 2, 4
# Real positions and padding. A wide convolution needs a long source; much padding, and an odd
# amount of it, shows through any stride; a graph that stacks frames needs a multiple.
_SOURCE_LENGTHS = ((6, 7), (48, 49), (384, 385), (384, 384))
_LEAST_PADDING = 3
_LONGEST_TABLE = 4096  # Of positions, in a user's own layer.

# Keras's layers that are known to treat each position alone.
_PER_POSITION = (
    keras.layers.Activation,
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
    return passed_on and all(map(is_known, graph.calls))


def may_look_ahead(graph: Graph) -> bool:
    """Of our layers, these can read later positions."""
    kinds = (EncoderBlock, MultiHeadAttention)
    return any(isinstance(call.operation, kinds) for call in graph.target_calls)


def own_position_limit(calls: list[Call]) -> int | None:
    """The most positions that users' layers take, found by trial: one may hold a table of them."""
    limits = (_longest_input(call) for call in calls if _may_hold_positions(call))
    return min(filter(None, limits), default=None)


def _may_hold_positions(call: Call) -> bool:
    """A user's layer on one sequence. One that attends or recurs would take long to try."""
    if not isinstance(call.operation, keras.Layer) or len(call.inputs) != 1:
        return False
    stock = type(call.operation).__module__.partition(".")[0] in ("keras", "keras_transformer")
    slow = (MultiHeadAttention, keras.layers.MultiHeadAttention, keras.layers.RNN)
    return not (stock or any(isinstance(x, slow) for x in nested_layers(call.operation)))


def _longest_input(call: Call) -> int | None:
    (given,) = call.inputs

    def fails(length: int) -> bool:
        with contextlib.suppress(Exception):
            values = {id(given): ops.ones((1, length, *given.shape[2:]), given.dtype)}
            call.run(values)
            return not np.isfinite(_numpy(values[id(call.outputs[0])])).all()  # JAX raises nothing.
        return True

    # One that fails on short input too needs some other kind of length, such as a multiple.
    if not fails(_LONGEST_TABLE + 1) or fails(2) or fails(3):
        return None
    return bisect.bisect(range(1, _LONGEST_TABLE + 1), False, lo=3, key=fails)


class Probe:
    """One full pass over random, padded input, to which other ways of computing it are compared."""

    def __init__(self, graph: Graph, source: SourceInputs, pad_id: int) -> None:
        rng = np.random.default_rng(0)
        self._graph, self._source = graph, source
        length = min(_TARGET_LENGTH, position_limit(graph.target_calls) or _TARGET_LENGTH)
        real_ids = np.delete(np.arange(graph.vocab_size, dtype="int32"), pad_id)
        self._target = rng.choice(real_ids, (_SENTENCES * _WIDTH, graph.target.shape[1] or length))
        dtypes = {x.dtype for call in graph.target_calls for x in call.outputs}
        self._tolerance = 1e-1 if dtypes & {"float16", "bfloat16"} else 3e-3
        for lengths in _SOURCE_LENGTHS[:-1]:
            with contextlib.suppress(Exception):
                if self._try_source(*lengths, rng):
                    return
        self._try_source(*_SOURCE_LENGTHS[-1], rng)

    def _try_source(self, length: int, padding: int, rng: np.random.Generator) -> bool:
        """Makes the full pass, and says whether the source was long enough to show a fault."""
        source = self._source
        if declared := source.declared_length:
            length = max(declared // 2, 1)
            padding = declared - length
        elif source.max_length:
            length = max(min(length, source.max_length - _LEAST_PADDING), 1)
            padding = min(padding, source.max_length - length)
        self.sample = source.sample(_SENTENCES, length, rng)
        self._unpadded = source.cut(self.sample, length)
        self._padded, self._padding = source.padded(self._unpadded, padding), padding
        self._full = self._full_pass(self._padded)
        if declared or "source" not in source.timed:
            return True
        encoded = self._encode(self._checked(self._unpadded))
        outputs = [x for call in self._graph.source_calls for x in call.outputs]
        return all(encoded[id(x)].shape[1] > 1 for x in outputs if x.shape[1:2] == (None,))

    def _encode(self, sample: Arrays, graph: Graph | None = None) -> Values:
        tiled = {name: np.repeat(array, _WIDTH, axis=0) for name, array in sample.items()}
        encoded = (graph or self._graph).encode(tree.map_structure(ops.convert_to_tensor, tiled))
        if any(0 in tuple(tensor.shape) for tensor in encoded.values()):
            raise InputError("The encoder leaves no position of its source.")
        return encoded

    def _checked(self, sample: Arrays) -> Arrays:
        """Refuses a sample that is too short for a convolution, which may not say so itself."""
        operations = (call.operation for call in self._graph.source_calls)
        if any(len(w.shape) > 2 for x in operations for w in getattr(x, "weights", ())):
            check_shapes(self._graph.encode, tree.map_structure(ops.convert_to_tensor, sample))
        return sample

    def _full_pass(self, sample: Arrays, graph: Graph | None = None, target: Any = None) -> Values:
        target = ops.convert_to_tensor(self._target if target is None else target)
        return (graph or self._graph).decode(self._encode(sample, graph), target)

    def agrees_with(self, other: Graph) -> bool:
        """Whether another graph with the same inputs gives the same output."""
        output = self._full_pass(self._padded, other)[id(other.logits)]
        return not self._differ(output, self._full[id(self._graph.logits)])

    def least_source_length(self) -> int:
        """The shortest source that the encoder takes."""
        longest = self._padded["source"].shape[1] if "source" in self._source.timed else 1
        for length in range(1, longest):
            with contextlib.suppress(Exception):
                self._encode(self._checked(self._source.cut(self._padded, length)))
                return length
        return longest

    def takes_a_longer_target(self) -> bool:
        with contextlib.suppress(Exception):
            self._full_pass(self._padded, target=np.tile(self._target, 2))
            return True
        return False

    def gives_probabilities(self) -> bool:
        """Whether the output at every position is at least 0 and sums to 1."""
        output = _numpy(self._full[id(self._graph.logits)])
        return bool(output.min() >= 0 and np.allclose(output.sum(-1), 1, atol=self._tolerance))

    def why_not_cacheable(self) -> str | None:
        """None if the cached step gives the full pass's logits."""
        for call in self._graph.target_calls:
            if mixes_positions(call.operation):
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
        source = tree.map_structure(ops.convert_to_tensor, self._padded)
        step = CachedStep(self._graph, source, Decoding(_SENTENCES, _WIDTH, length))
        cache = step.empty_cache
        for index in range(min(length, _TARGET_LENGTH)):
            tokens = ops.convert_to_tensor(self._target[:, index : index + 1])
            values, cache = step.values(tokens, ops.convert_to_tensor(index, "int32"), cache)
            for call, tensor in self._sequences(self._graph.target_calls, self._target.shape):
                if self._differ(self._full[id(tensor)][:, index : index + 1], values[id(tensor)]):
                    return _changed_by_steps(call)
        return None

    def why_it_sees_the_future(self) -> str | None:
        """None if other tokens after the first leave the first position's logits as they are."""
        target = np.concatenate([self._target[:, :1], self._target[::-1, 1:]], axis=1)
        other = self._full_pass(self._padded, target=target)

        def changed(tensor: keras.KerasTensor) -> bool:
            return self._differ(self._full[id(tensor)][:, :1], other[id(tensor)][:, :1])

        if not changed(self._graph.logits):
            return None
        sequences = self._sequences(self._graph.target_calls, self._target.shape)
        name = next(call.name for call, tensor in sequences if changed(tensor))
        return f"layer '{name}' reads later positions of the target"

    def reads_as_it_runs(self, compile_: Callable[[Any], Any], take_log: bool) -> bool:
        """Whether prompts of unequal lengths, and a step after them, give the full pass's logits.

        It is compiled, since a user's layer may take any length but need to know it in Python.
        """
        targets = self._target[::_WIDTH, :_TARGET_LENGTH]  # Those of each first hypothesis.
        time = targets.shape[1] - 1
        counts, rows = np.array([time, time // 2], "int32"), np.arange(_SENTENCES).repeat(_WIDTH)

        padding = time - counts

        def read_and_step(given: Any) -> tuple[Tensor, Tensor]:
            source, prompts, last = given
            step = CachedStep(self._graph, source, Decoding(_SENTENCES, _WIDTH, time + 1), take_log)
            start, end = (ops.convert_to_tensor(index, "int32") for index in (0, time))
            empty = tree.map_structure(lambda x: x[::_WIDTH], step.empty_cache)
            step.pad(ops.convert_to_tensor(padding))
            read, cache = step.read(prompts, start, empty, scored=True)
            cache = tree.map_structure(lambda x: ops.repeat(x, _WIDTH, axis=0), cache)
            return read, step(last, end, cache)[0]

        prompts = np.stack(list(map(np.roll, targets[:, :time], padding)))
        given = self._padded, prompts, targets[rows, counts[rows]]
        try:
            read, stepped = compile_(read_and_step)(
                tree.map_structure(ops.convert_to_tensor, given)
            )
        except Exception:  # Any layer may fail in any way.
            return False
        full = _numpy(logits_in(self._full, self._graph, take_log))[::_WIDTH]
        expected = [*full[0, :time], *full[1, : counts[1]], *full[rows, counts[rows]]]
        found = ops.concatenate([read[:time], read[time + padding[1] :], stepped])
        return not self._differ(np.stack(expected), found)

    def why_padding_matters(self) -> str | None:
        """None if more padding on the source leaves the logits as they are."""
        if "source" not in self._source.timed:
            return None
        try:
            unpadded = self._full_pass(self._unpadded)
        except Exception as error:  # As a layer does that needs the declared length.
            return f"the graph fails on a shorter source ({cause(error):.200})"
        logits = id(self._graph.logits)
        passes = {0: unpadded[logits], self._padding: self._full[logits]}
        if not padding_effect(passes.get, [self._padding], self._tolerance):
            return None
        return self._lost_mask() or self._first_change(unpadded)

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

    def _first_change(self, unpadded: Values) -> str:
        for call, tensor in self._sequences(self._graph.calls, (len(self._target),)):
            plain = unpadded[id(tensor)]
            if self._differ(plain, self._full[id(tensor)][tuple(map(slice, plain.shape))]):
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


def _changed_by_steps(call: Call) -> str:
    reason = f"layer '{call.name}' gives another result position by position"
    if call.why_closed:
        reason += f", and its `call` fails on symbolic tensors ({call.why_closed:.200})"
    return reason


def _numpy(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def mixes_positions(layer: Any) -> bool:
    """Known by kind, because a wide dilation or weights still at zero would pass the probe."""
    if hasattr(layer, "start_decoding"):
        return False
    if isinstance(layer, keras.Model):
        return any(map(mixes_positions, layer.layers))
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        return True
    return any(size > 1 for size in tree.flatten(getattr(layer, "kernel_size", ())))
