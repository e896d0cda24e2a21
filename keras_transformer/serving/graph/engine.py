"""Runs the model on the good rows of a request. Every signature's search is called from here."""

import functools
from typing import Any

import tensorflow as tf

from keras_transformer.backend.tensors import fresh_seeds
from keras_transformer.decoding.generator import Generator
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.runner import row_seeds
from keras_transformer.decoding.search.task import IMPOSSIBLE, Hypotheses
from keras_transformer.serving.graph.compiled import compiled_search
from keras_transformer.serving.graph.limits import Limits, work
from keras_transformer.serving.graph.readers import Source, Tensors, lengths_of
from keras_transformer.serving.graph.rows import Rows
from keras_transformer.status import Status


class Engine:
    """Signatures that search alike share one traced copy of the search."""

    def __init__(self, generator: Generator, limits: Limits) -> None:
        self._generator, self._limits = generator, limits
        self._traced: dict[Any, Any] = {}

    def generate(
        self,
        source: Source,
        prefixes: tf.RaggedTensor | None,
        per_row: Tensors,
        options: DecodingOptions,
        rows: Rows,
        xla: bool = False,
    ) -> Hypotheses:
        """The hypotheses of the rows that are run. `per_row` overrides `options`."""
        inputs = self._dense(source.inputs)
        forced = inputs.pop("prompt", None)
        if prefixes is not None:
            rows.refuse(lengths_of(prefixes) > self._limits.output_tokens, Status.BAD_INPUT)
            forced = prefixes[:, : self._limits.output_tokens].to_tensor(-1)
        request = self._generator.request(inputs, forced, _seeds(per_row, options, rows), options)
        self._override(request["rows"], per_row, rows)
        self._ration(source.lengths + request["rows"]["max_length"], rows)
        return self._search(self._trimmed(rows.chosen(request), source), options, xla)

    def log_probs(self, source: Source, labels: tf.RaggedTensor, rows: Rows) -> Tensors:
        """The summed log-probability of each row that is run, and its count of tokens."""
        lengths = lengths_of(labels)
        rows.refuse(lengths > self._limits.output_tokens, Status.BAD_INPUT)
        self._ration(source.lengths + lengths, rows)
        inputs = self._dense(rows.chosen(source.inputs))
        padded = _padded(rows.chosen(labels), self._generator.ids.pad_id)
        total = tf.reduce_sum(self._generator.log_probs(inputs, padded), axis=1)
        return {"score": total, "length": rows.chosen(lengths)}

    def _search(self, request: dict[str, Any], options: DecodingOptions, xla: bool) -> Hypotheses:
        specs = tf.nest.map_structure(_relaxed, request)
        key = (options, xla, repr(specs))
        if key not in self._traced:
            search = functools.partial(
                compiled_search if xla else Generator.search, self._generator, options=options
            )
            self._traced[key] = tf.function(search, [specs], autograph=False)
        tokens, scores, truncated = self._traced[key](request)
        return Hypotheses(
            tf.ensure_shape(tokens, [None, options.n_best, None]),
            tf.ensure_shape(finite(scores), [None, options.n_best]),
            tf.ensure_shape(truncated, [None, options.n_best]),
        )

    def _dense(self, inputs: dict[str, Any]) -> Tensors:
        source, dense = self._generator.source, dict(inputs)
        if "prompt" in inputs and self._generator.decoder_only:
            dense["prompt"] = inputs["prompt"].to_tensor(-1)
        elif isinstance(inputs.get("source"), tf.RaggedTensor):
            ids = _padded(inputs["source"], source.pad_value)
            dense["source"] = tf.cast(ids, source.inputs["source"].dtype)
        return dense

    def _trimmed(self, request: dict[str, Any], source: Source) -> dict[str, Any]:
        """Without the columns that only the refused rows needed."""
        if not isinstance(source.inputs.get("source"), tf.RaggedTensor):
            return request
        ids = request["source"]["source"]
        used = tf.reduce_any(ids != self._generator.source.pad_value, axis=0)
        width = tf.reduce_max(tf.where(used, tf.range(tf.size(used)), 0)) + 1
        return {**request, "source": {"source": ids[:, :width]}}

    def _override(self, settings: Tensors, per_row: Tensors, rows: Rows) -> None:
        most = self._limits.output_tokens
        if "max_length" in per_row:
            asked = per_row["max_length"]
            rows.refuse((asked < 0) | (asked > most), Status.BAD_INPUT)
            if table := self._generator.max_target_length:
                asked = tf.minimum(asked, table - settings.get("prompt_length", 0))
            settings["max_length"] = tf.where(asked > 0, asked, settings["max_length"])
        if "length_penalty" in per_row:
            asked = settings["length_penalty"] = per_row["length_penalty"]
            rows.refuse(~((asked > -10) & (asked <= 10)), Status.BAD_INPUT)  # NaN fails both.
        settings["max_length"] = tf.minimum(settings["max_length"], most)

    def _ration(self, tokens: tf.Tensor, rows: Rows) -> None:
        rows.ration(work(tf.cast(tokens, tf.int64)), self._limits.request_work)


def finite(scores: tf.Tensor) -> tf.Tensor:
    """REST would write NaN and infinity as invalid JSON."""
    return tf.where(tf.math.is_finite(scores), scores, IMPOSSIBLE)


def _seeds(per_row: Tensors, options: DecodingOptions, rows: Rows) -> tf.Tensor:
    """Never from a row's place in its batch: each gets the seed of a row that comes first."""
    if "seed" in per_row:
        return per_row["seed"] * row_seeds(1, 1)[0]
    if options.samples and options.seed is None:
        return fresh_seeds(rows.count)
    return tf.fill([rows.count], row_seeds(options.seed or 0, 1)[0])


def _padded(ids: tf.RaggedTensor, pad_id: int) -> tf.Tensor:
    """At least one column wide, even if there are no rows."""
    width = tf.maximum(tf.reduce_max(lengths_of(ids)), 1)
    return ids.to_tensor(pad_id, shape=tf.stack([-1, width]))


def _relaxed(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
