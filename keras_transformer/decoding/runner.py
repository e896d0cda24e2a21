"""Calls a `Generator` from Python: checks the arguments, compiles, and returns NumPy."""

import functools
import operator
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import NAME, Tensor, fresh_seeds, is_traced
from keras_transformer.decoding.generator import Generator
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.inputs import Arrays, named, pad_rows
from keras_transformer.decoding.search.task import Hypotheses
from keras_transformer.errors import InputError
from keras_transformer.layers.embedding import check_ids

_SEARCHED_AT_ONCE = 64  # Rows. On TensorFlow, the graph itself works in pieces.
_SCORED_AT_ONCE = 32  # Rows; each holds logits for its whole length.
_SEED_STRIDE = 0x9E3779B1  # Odd and large: neighbouring seeds share no row's seed.


class Scores(NamedTuple):
    """The result of `score`.

    Attributes:
        per_token: `[batch, time]`, each target token's log-probability; zero at padding.
        per_sentence: `[batch]`, their sums.
    """

    per_token: Any
    per_sentence: Any


def row_seeds(seed: int | None, count: int, first: int = 0) -> np.ndarray:
    """An int32 seed for each of the rows from `first` on."""
    base = (secrets.randbits(32) if seed is None else int(seed)) * _SEED_STRIDE % 2**32
    return (base + first + np.arange(count)).astype("int32")


class Runner:
    """Holds one model's compiled functions."""

    def __init__(self, model: keras.Model, generator: Generator) -> None:
        self._model = model
        self._generator = generator
        self._compiled: dict[Any, Callable[[Any], Any]] = {}

    def generate(
        self, source: Any, prefix: Any, options: DecodingOptions, seeds: np.ndarray | None = None
    ) -> Hypotheses:
        generator = self._generator
        generator.check(options)
        if generator.decoder_only:
            if prefix is not None:
                raise InputError("A decoder-only model takes no `prefix`: extend the prompt.")
            source, prefix = {}, source
        if any(map(is_traced, tree.flatten([source, prefix]))):
            return self._generate_in_graph(source, prefix, options)
        inputs = {"source": generator.source.arrays(source)}
        if prefix is not None:
            inputs["forced"] = self._forced(prefix)
        count = _batch_size(inputs)
        if not count:
            return _no_hypotheses(options)
        seeds = row_seeds(options.seed, count) if seeds is None else seeds
        inputs["seeds"] = seeds
        size = count if NAME == "tensorflow" else _SEARCHED_AT_ONCE
        pieces = [self._search(piece, options) for piece in _pieces(inputs, size)]
        return _joined(pieces, generator.ids.pad_id)

    def _search(self, inputs: dict[str, Any], options: DecodingOptions) -> Hypotheses:
        generator = self._generator
        tensors = tree.map_structure(ops.convert_to_tensor, self._bucketed(inputs))
        source, forced, seeds = tensors["source"], tensors.get("forced"), tensors["seeds"]
        request = generator.request(source, forced, seeds, options)
        capacity = _bucket(int(generator.steps_needed(request))) if loops.FIXED_SHAPES else None
        if capacity and generator.max_target_length:
            capacity = min(capacity, generator.max_target_length)
        # What reaches the search as a tensor must not cause another compilation.
        static = options.replace(max_length=None, length_penalty=0.0, seed=None)
        search = functools.partial(generator.search, options=static, capacity=capacity)
        found = self._run((static, capacity), search, request)
        longest = ops.convert_to_numpy(request["rows"]["max_length"]).max(initial=0)
        found = found._replace(tokens=found.tokens[:, :, :longest])
        return Hypotheses(*(part[: _batch_size(inputs)] for part in found))

    def _generate_in_graph(self, source: Any, prefix: Any, options: DecodingOptions) -> Hypotheses:
        """Inside the caller's own `tf.function`."""
        generator = self._generator
        source = named(source)
        count = ops.shape(tree.flatten(source or prefix)[0])[0]
        if prefix is not None:
            prefix = ops.where(
                ops.equal(prefix, generator.ids.pad_id), -1, ops.cast(prefix, "int32")
            )
        if options.samples and options.seed is None and NAME == "tensorflow":
            seeds = fresh_seeds(count)
        else:
            seeds = ops.arange(count, dtype="int32") + int(row_seeds(options.seed, 1)[0])
        return generator.search(generator.request(source, prefix, seeds, options), options)

    def score(self, source: Any, labels: Any) -> Scores:
        generator = self._generator
        if any(map(is_traced, tree.flatten([source, labels]))):
            per_token = generator.log_probs(named(source), ops.cast(labels, "int32"))
            return Scores(per_token, ops.sum(per_token, axis=1))
        labels = self._target_ids("target", labels, room=0)
        inputs = {"source": generator.source.arrays(source), "labels": labels}
        pieces = map(self._score, _pieces(inputs, _SCORED_AT_ONCE))
        per_token = np.concatenate([np.zeros((0, labels.shape[1]), "float32"), *pieces])
        return Scores(per_token, per_token.sum(axis=1))

    def _score(self, inputs: dict[str, Any]) -> np.ndarray:
        count, length = inputs["labels"].shape
        tensors = tree.map_structure(ops.convert_to_tensor, self._bucketed(inputs))
        return self._run("score", lambda x: self._generator.log_probs(**x), tensors)[
            :count, :length
        ]

    def _run(self, key: Any, function: Callable[[Any], Any], inputs: Any) -> Any:
        # The count of variables changes when LoRA is turned on, which calls for a new trace.
        key = (key, self._generator.verdict.cacheable, len(self._model.variables))
        if key not in self._compiled:
            self._compiled[key] = loops.compile_inference(function, self._model)
        return tree.map_structure(ops.convert_to_numpy, self._compiled[key](inputs))

    def _target_ids(self, name: str, rows: Any, room: int) -> np.ndarray:
        generator = self._generator
        try:
            ids = pad_rows(rows, generator.ids.pad_id, "int32")
        except (TypeError, ValueError):
            raise InputError(f"`{name}` must hold token ids. Received: {rows!r:.60}") from None
        if ids.ndim != 2:
            raise InputError(f"`{name}` must have shape [batch, time]. Received: {ids.shape}")
        check_ids(ids, generator.graph.vocab_size, f"`{name}`")
        limit, longest = generator.max_target_length, (ids != generator.ids.pad_id).sum(1)
        if limit and longest.max(initial=0) + room > limit:
            raise InputError(
                f"A {name} of length {longest.max()} is too long for the decoder's learned "
                f"position table (max_length={limit})."
            )
        return ids[:, :limit]

    def _forced(self, prefix: Any) -> np.ndarray:
        """Each row's tokens from column 0 on, without padding or a leading start token."""
        ids = self._generator.ids
        name = "prompt" if self._generator.decoder_only else "prefix"
        rows = [row[row != ids.pad_id] for row in self._target_ids(name, prefix, room=1)]
        if self._generator.decoder_only:
            rows = [row[1:] if ids.start_id in row[:1] else row for row in rows]
        return pad_rows(rows, -1, "int32") if rows else np.zeros((0, 0), "int32")

    def _bucketed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Where every shape is compiled anew, pads to one of a few shapes."""
        if not loops.FIXED_SHAPES:
            return inputs
        generator = self._generator
        inputs = {**inputs, "source": self._bucketed_source(inputs["source"])}
        for name, padding in {"forced": -1, "labels": generator.ids.pad_id}.items():
            if name in inputs:
                length = inputs[name].shape[1]
                extra = min(_bucket(length), generator.max_target_length or 2**31) - length
                inputs[name] = np.pad(inputs[name], [(0, 0), (0, extra)], constant_values=padding)
        count = _batch_size(inputs)
        rows = np.minimum(np.arange(_bucket(count, least=1)), count - 1)
        return tree.map_structure(lambda array: array[rows], inputs)

    def _bucketed_source(self, arrays: Arrays) -> Arrays:
        source = self._generator.source
        if "source" not in source.timed or not self._generator.verdict.ignores_padding:
            return arrays
        length = arrays["source"].shape[1]
        return source.padded(
            arrays, max(min(_bucket(length), source.max_length or 2**31) - length, 0)
        )


def _pieces(inputs: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    for start in range(0, _batch_size(inputs), size):
        yield tree.map_structure(operator.itemgetter(slice(start, start + size)), inputs)


def _joined(pieces: list[Hypotheses], pad_id: int) -> Hypotheses:
    tokens, *rest = zip(*pieces, strict=True)
    time = max(part.shape[2] for part in tokens)
    padded = [
        np.pad(part, [(0, 0), (0, 0), (0, time - part.shape[2])], constant_values=pad_id)
        for part in tokens
    ]
    return Hypotheses(*map(np.concatenate, (padded, *rest)))


def _no_hypotheses(options: DecodingOptions) -> Hypotheses:
    shape = (0, options.n_best)
    tokens = np.zeros((*shape, options.max_length or 0), "int32")
    return Hypotheses(tokens, np.zeros(shape, "float32"), np.zeros(shape, bool))


def _bucket(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _batch_size(inputs: dict[str, Tensor]) -> int:
    sizes = [len(array) for array in tree.flatten(inputs)]
    if len(set(sizes)) > 1:
        raise InputError(f"Every argument needs one row per sentence. Received {sizes} rows.")
    return sizes[0]
