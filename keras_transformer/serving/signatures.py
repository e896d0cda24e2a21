"""The function that an export serves: tokenizer, search and detokenizer in one graph."""

import enum
from typing import Any

import tensorflow as tf

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.runner import row_seeds
from keras_transformer.decoding.task import Hypotheses
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.status import Status

__all__: list[str] = []

Outputs = dict[str, tf.Tensor]


class Server:
    """Builds the module to save. It is not that module: a saved Keras model breaks the server."""

    def __init__(self, model: Seq2Seq, options: DecodingOptions) -> None:
        self._translator = translator = model._translator
        self._generator = translator.generator
        self._options = options
        self._reader, self._writer = translator.source_tokenizer, model.tokenizer
        self._write_graph: Any = self._writer and self._writer.to_graph()
        self._read_graph: Any = self._write_graph
        if self._reader is not self._writer:
            self._read_graph = self._reader and self._reader.to_graph()

    def module(self) -> tuple[tf.Module, Any]:
        """What to save, and its default signature."""
        signature = tf.function(self._serve, autograph=False).get_concrete_function(**self._specs())
        module = tf.Module()
        # The bare variables and no others: Keras's wrappers are lost on the server's loader, and
        # the model would bring its optimizer's slots along.
        module.weights = list(signature.variables)
        module.tokenizers = [graph for graph in (self._read_graph, self._write_graph) if graph]
        return module, signature

    def _specs(self) -> dict[str, tf.TensorSpec]:
        if self._reader is not None:
            return {"text": tf.TensorSpec([None], tf.string, "text")}
        if self._generator.decoder_only:
            return {"prompt": tf.TensorSpec([None, None], tf.int32, "prompt")}
        inputs = self._generator.source.inputs
        return {
            name: tf.TensorSpec([None, *x.shape[1:]], x.dtype, name) for name, x in inputs.items()
        }

    def _serve(self, **inputs: tf.Tensor) -> Outputs:
        if self._reader is not None:
            return self._serve_text(inputs["text"])
        if self._generator.decoder_only:
            prompts = tf.RaggedTensor.from_tensor(
                inputs["prompt"], padding=self._generator.ids.pad_id
            )
            opens = tf.reduce_any(prompts[:, :1] == self._generator.ids.start_id, axis=1)
            starts = tf.ragged.range(prompts.row_lengths()) >= tf.cast(opens, tf.int64)[:, None]
            return self._serve_prompts(tf.ragged.boolean_mask(prompts, starts))
        batch_size = tf.shape(inputs["source"])[0]
        return self._answer(
            self._search(inputs, None, batch_size), tf.zeros([batch_size], tf.int32)
        )

    def _serve_text(self, text: tf.Tensor) -> Outputs:
        assert self._reader is not None
        valid = tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace")
        clean = tf.strings.strip(valid)
        if self._generator.decoder_only:
            ids = self._read_graph.encode(clean)
            outputs = self._serve_prompts(_opened(ids, self._reader.target_start))
        else:
            outputs = self._serve_sentences(self._read_graph.encode(clean))
        return {**outputs, "status": _flag(valid != text, Status.INVALID_UTF8, outputs["status"])}

    def _serve_prompts(self, prompts: tf.RaggedTensor) -> Outputs:
        limit = self._translator.source_limit(self._options)
        found = self._search({}, prompts[:, :limit].to_tensor(-1), prompts.nrows(tf.int32))
        return self._answer(found, _flag(prompts.row_lengths() > limit, Status.SOURCE_CUT))

    def _serve_sentences(self, ids: tf.RaggedTensor) -> Outputs:
        assert self._reader is not None
        blank, rows = ids.row_lengths() == 0, ids.nrows(tf.int32)
        room = self._translator.source_limit(self._options) - 1  # less the end token
        ids = _opened(ids, self._reader.source_start)
        ended = tf.concat([ids[:, :room], tf.fill([rows, 1], self._reader.end_id)], axis=1)
        source = tf.cast(ended.to_tensor(self._reader.pad_id), self._source_dtype)
        status = _flag(blank, Status.EMPTY, _flag(ids.row_lengths() > room, Status.SOURCE_CUT))
        found = self._search({"source": source}, None, rows)
        blanked = Hypotheses(
            tokens=tf.where(blank[:, None, None], self._generator.ids.pad_id, found.tokens),
            scores=tf.where(blank[:, None], 0.0, found.scores),
            truncated=found.truncated & ~blank[:, None],
        )
        return self._answer(blanked, status)

    @property
    def _source_dtype(self) -> str:
        return self._generator.source.inputs["source"].dtype

    def _search(self, source: dict[str, tf.Tensor], forced: Any, rows: tf.Tensor) -> Hypotheses:
        options = self._options
        if forced is None and self._writer is not None and self._writer.target_start:
            forced = tf.tile([self._writer.target_start], [rows, 1])
        if options.samples and options.seed is None:
            seeds = tf.random.uniform([rows], maxval=tf.int32.max, dtype=tf.int32)
        else:  # The same for every row, so that an answer does not depend on its place in a batch.
            seeds = tf.fill([rows], row_seeds(options.seed or 0, 1)[0])
        request = self._generator.request(source, forced, seeds, options)
        return self._generator.search(request, options)

    def _answer(self, found: Hypotheses, status: tf.Tensor) -> Outputs:
        tokens = found.tokens[:, 0]
        outputs = {
            "score": found.scores[:, 0],
            "truncated": found.truncated[:, 0],
            "status": status,
        }
        if self._writer is None:
            return {"tokens": tokens, **outputs}
        content = (tokens != self._writer.pad_id) & (tokens != self._writer.end_id)
        text = self._write_graph.decode(tf.ragged.boolean_mask(tokens, content))
        return {"text": tf.ensure_shape(text, [None]), **outputs}


def _opened(ids: tf.RaggedTensor, opening: tuple[int, ...]) -> tf.RaggedTensor:
    if not opening:
        return ids
    return tf.concat([tf.tile([opening], [ids.nrows(tf.int32), 1]), ids], axis=1)


def _flag(applies: tf.Tensor, status: enum.IntEnum, otherwise: Any = 0) -> tf.Tensor:
    return tf.where(applies, int(status), otherwise)
