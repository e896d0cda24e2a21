"""The functions that an export serves: tokenizer, search and detokenizer in one graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.search.task import Hypotheses, is_possible
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.graph.engine import Engine, finite
from keras_transformer.serving.graph.limits import Limits
from keras_transformer.serving.graph.plan import Plan
from keras_transformer.serving.graph.readers import (
    ArrayReader,
    IdReader,
    Reader,
    Source,
    Tensors,
    TextReader,
    opened,
)
from keras_transformer.serving.graph.rows import Rows
from keras_transformer.serving.graph.targets import IdTargets, Targets, TextTargets
from keras_transformer.status import Status

_PER_ROW = {"max_length": tf.int32, "length_penalty": tf.float32, "seed": tf.int32}


class Signatures:
    """Traces a plan's signatures. It is not saved itself: a saved Keras model breaks the server.

    Attributes:
        tokenizers: The graphs that the signatures use, which must be saved with them.
    """

    def __init__(self, model: Seq2Seq, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._generator = model.translator.generator
        self._engine = Engine(self._generator, plan.limits)
        used = {id(t): t for t in (model.source_tokenizer, model.tokenizer) if t is not None}
        self._graphs = {key: tokenizer.to_graph() for key, tokenizer in used.items()}
        self.tokenizers = list(self._graphs.values())
        self._reader, self._targets = self._own_reader(plan.limits), self._own_targets(plan.limits)

    def trace(self) -> dict[str, Any]:
        """The concrete functions, by name."""
        return {name: getattr(self, f"_{name}")() for name in self._plan.signatures}

    def _serving_default(self) -> Any:
        return self._search(self._plan.default, self._reader, self._targets)

    def _n_best(self) -> Any:
        return self._search(self._plan.ranked, self._reader, self._targets, ranked=True)

    def _with_options(self) -> Any:
        per_row = ("max_length", "length_penalty", "prefix")
        return self._search(self._plan.ranked, self._reader, self._targets, per_row)

    def _sample(self) -> Any:
        per_row = ("max_length", "seed", "prefix")
        return self._search(self._plan.sampled, self._reader, self._targets, per_row)

    def _tokens(self) -> Any:
        reader = IdReader(self._generator, self._plan.limits, with_lengths=True)
        targets = IdTargets(self._generator, self._plan.limits)
        return self._search(self._plan.default, reader, targets)

    def _score(self) -> Any:
        def serve(inputs: Tensors, rows: Rows) -> Tensors:
            source = Source({}, tf.zeros([rows.count], tf.int32))
            if not self._generator.decoder_only:
                source = self._reader.read(inputs, rows)
            labels = self._targets.labels(inputs["target"], rows)
            outputs = self._engine.log_probs(source, labels, rows)
            score = finite(outputs["score"])
            return {**outputs, "score": score, "status": _status(score)}

        sources = {} if self._generator.decoder_only else self._reader.specs
        return self._concrete(serve, {**sources, "target": self._targets.spec})

    def _search(
        self,
        options: DecodingOptions,
        reader: Reader,
        targets: Targets,
        per_row: Sequence[str] = (),
        ranked: bool = False,
    ) -> Any:
        def serve(inputs: Tensors, rows: Rows) -> Tensors:
            source = reader.read(inputs, rows)
            if "prefix" in specs:
                prefixes = targets.prefixes(inputs["prefix"], rows)
            else:
                prefixes = self._openings(rows, always=ranked)
            settings = {name: inputs[name] for name in per_row if name in _PER_ROW}
            found = self._engine.generate(source, prefixes, settings, options, rows, xla)
            return _outputs(found, targets, ranked)

        xla = self._plan.xla and not (per_row or ranked)
        specs = {
            name: tf.TensorSpec([None], _PER_ROW[name]) for name in per_row if name in _PER_ROW
        }
        if "prefix" in per_row and not self._generator.decoder_only:
            specs["prefix"] = targets.spec
        return self._concrete(serve, {**reader.specs, **specs})

    def _openings(self, rows: Rows, always: bool) -> tf.RaggedTensor | None:
        """What opens every target. `always` gives empty ones, to share the search that forces."""
        opening = getattr(self._model.tokenizer, "target_start", ())
        if self._generator.decoder_only or not (opening or always):
            return None
        lengths = tf.zeros([rows.count], tf.int64)
        return opened(tf.RaggedTensor.from_row_lengths(tf.zeros([0], tf.int32), lengths), opening)

    def _concrete(
        self, serve: Callable[[Tensors, Rows], Tensors], specs: dict[str, tf.TensorSpec]
    ) -> Any:
        def signature(**inputs: tf.Tensor) -> Tensors:
            rows = Rows(next(iter(inputs.values())), self._plan.limits.request_rows)
            outputs = serve({name: rows.head(tensor) for name, tensor in inputs.items()}, rows)
            return rows.spread(outputs, {"tokens": self._generator.ids.pad_id})

        named = {name: tf.TensorSpec.from_spec(spec, name) for name, spec in specs.items()}
        return tf.function(signature, autograph=False).get_concrete_function(**named)

    def _own_reader(self, limits: Limits) -> Reader:
        tokenizer, generator = self._model.source_tokenizer, self._generator
        if tokenizer is not None:
            graph = self._graphs[id(tokenizer)]
            return TextReader(tokenizer, graph, limits, prompts=generator.decoder_only)
        if generator.decoder_only:
            return IdReader(generator, limits, with_lengths=False)
        return ArrayReader(generator, limits)

    def _own_targets(self, limits: Limits) -> Targets:
        tokenizer = self._model.tokenizer
        if tokenizer is None:
            return IdTargets(self._generator, limits)
        return TextTargets(tokenizer, self._graphs[id(tokenizer)], limits)


def _outputs(found: Hypotheses, targets: Targets, ranked: bool) -> Tensors:
    if not ranked:
        found = Hypotheses(*(part[:, :1] for part in found))
    outputs = {**targets.write(found.tokens), "score": found.scores, "truncated": found.truncated}
    if not ranked:
        outputs = {name: tensor[:, 0] for name, tensor in outputs.items()}
    return {**outputs, "status": _status(found.scores[:, 0])}


def _status(scores: tf.Tensor) -> tf.Tensor:
    return tf.where(is_possible(scores), int(Status.OK), int(Status.NO_ANSWER))
