"""From a signature's inputs to what the model takes, with each row checked on the way."""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_transformer.decoding.generator import Generator
from keras_transformer.decoding.replay.inputs import first_embedding, table_size
from keras_transformer.serving.graph.limits import Limits
from keras_transformer.serving.graph.rows import Rows
from keras_transformer.status import Status
from keras_transformer.text.tokenizers.base import BaseTokenizer

Tensors = dict[str, tf.Tensor]


class Source(NamedTuple):
    """A request's sources, within their limits."""

    inputs: dict[str, Any]  # By the model's names for them. A decoder-only model's is "prompt".
    lengths: tf.Tensor


class Reader(Protocol):
    """One form in which sources arrive."""

    specs: dict[str, tf.TensorSpec]

    def read(self, inputs: Tensors, rows: Rows) -> Source: ...


class TextReader:
    """Strings, as the model's tokenizer reads them."""

    def __init__(self, tokenizer: BaseTokenizer, graph: Any, limits: Limits, prompts: bool) -> None:
        self.specs = {"text": tf.TensorSpec([None], tf.string)}
        self._tokenizer, self._graph = tokenizer, graph
        self._limits, self._prompts = limits, prompts

    def read(self, inputs: Tensors, rows: Rows) -> Source:
        tokenizer, limit = self._tokenizer, self._limits.source_tokens
        ids, cut = tokenized(inputs["text"], self._graph, self._limits, rows)
        if self._prompts:
            ids = opened(ids, tokenizer.target_start)
        else:
            rows.refuse(lengths_of(ids) == 0, Status.EMPTY)
            ids, limit = opened(ids, tokenizer.source_start), limit - 1  # less the end token
        rows.note(cut | (lengths_of(ids) > limit), Status.SOURCE_CUT)
        ids = ids[:, :limit] if self._prompts else ended(ids[:, :limit], tokenizer.end_id)
        return Source({"prompt" if self._prompts else "source": ids}, lengths_of(ids))


class IdReader:
    """Token ids, and how many of each row count: a server pads with the first id, not with ours."""

    def __init__(self, generator: Generator, limits: Limits, with_lengths: bool) -> None:
        self._generator, self._limit = generator, limits.source_tokens
        self._name = "prompt" if generator.decoder_only else "source"
        self.specs = {self._name: tf.TensorSpec([None, None], tf.int32)}
        if with_lengths:
            self.specs["length"] = tf.TensorSpec([None], tf.int32)

    def read(self, inputs: Tensors, rows: Rows) -> Source:
        generator, padded = self._generator, inputs[self._name]
        pad_id = generator.ids.pad_id if generator.decoder_only else generator.source.pad_value
        if "length" in inputs:
            lengths, width = inputs["length"], tf.shape(padded)[1]
            rows.refuse((lengths < 0) | (lengths > width), Status.BAD_INPUT)
            padded = tf.where(tf.range(width) < lengths[:, None], padded, pad_id)
        if generator.decoder_only:
            ids = _less_start(unpadded(padded, pad_id, generator.graph.vocab_size, rows), generator)
        else:
            ids = unpadded(padded, pad_id, _table_size(generator, "source"), rows)
            rows.refuse(lengths_of(ids) == 0, Status.EMPTY)
        rows.note(lengths_of(ids) > self._limit, Status.SOURCE_CUT)
        ids = ids[:, : self._limit]
        return Source({self._name: ids}, lengths_of(ids))


class ArrayReader:
    """The model's own inputs, whatever they are."""

    def __init__(self, generator: Generator, limits: Limits) -> None:
        self._generator, self._limit = generator, limits.source_tokens
        self.specs = {
            # REST cannot send half precision.
            name: tf.TensorSpec(
                [None, *x.shape[1:]], "float32" if "float16" in x.dtype else x.dtype
            )
            for name, x in generator.source.inputs.items()
        }

    def read(self, inputs: Tensors, rows: Rows) -> Source:
        source = self._generator.source
        arrays = {name: tf.cast(inputs[name], x.dtype) for name, x in source.inputs.items()}
        whole = source.lengths(arrays)
        arrays.update({name: arrays[name][:, : self._limit] for name in source.timed})
        for name, array in arrays.items():
            rows.refuse(_any_in_row(self._unusable(name, array)), Status.BAD_INPUT)
        lengths = source.lengths(arrays)
        if source.takes_ids:  # Features of zero may be silence, which is input all the same.
            rows.refuse(lengths == 0, Status.EMPTY)
        rows.note(lengths < whole, Status.SOURCE_CUT)
        return Source(arrays, lengths)

    def _unusable(self, name: str, array: tf.Tensor) -> tf.Tensor:
        if size := _table_size(self._generator, name):
            return ~((array >= 0) & (array < size))
        if array.dtype.is_floating:
            return ~tf.math.is_finite(array)
        return tf.zeros_like(array, tf.bool)


def tokenized(
    texts: tf.Tensor, graph: Any, limits: Limits, rows: Rows
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Each text's ids, and whether it had more bytes than are read."""
    texts = tf.strings.strip(texts)
    head = tf.strings.substr(texts, 0, limits.text_bytes)
    rows.ration(tf.strings.length(head), limits.request_bytes)
    head = rows.or_blank(head)
    valid = tf.strings.unicode_transcode(head, "UTF-8", "UTF-8", errors="replace")
    clean = tf.strings.regex_replace(valid, r"\x00", " ")
    rows.note(clean != valid, Status.NUL)
    rows.note(valid != head, Status.INVALID_UTF8)
    return graph.encode(tf.strings.strip(clean)), tf.strings.length(texts) > limits.text_bytes


def unpadded(padded: tf.Tensor, pad_id: int, size: int | None, rows: Rows) -> tf.RaggedTensor:
    """Each row without its trailing padding. One with an id outside the table is refused."""
    if size:
        rows.refuse(_any_in_row((padded < 0) | (padded >= size)), Status.BAD_INPUT)
    ends = tf.where(padded != pad_id, tf.range(1, tf.shape(padded)[1] + 1), 0)
    return tf.RaggedTensor.from_tensor(padded, tf.maximum(tf.reduce_max(ends, axis=1), 0))


def opened(ids: tf.RaggedTensor, opening: tuple[int, ...]) -> tf.RaggedTensor:
    if not opening:
        return ids
    return tf.concat([tf.tile([opening], [ids.nrows(tf.int32), 1]), ids], axis=1)


def ended(ids: tf.RaggedTensor, end_id: int) -> tf.RaggedTensor:
    lengths = lengths_of(ids)
    width = tf.maximum(tf.reduce_max(lengths), 0) + 1
    return tf.RaggedTensor.from_tensor(
        ids.to_tensor(end_id, shape=tf.stack([-1, width])), lengths + 1
    )


def lengths_of(ids: tf.RaggedTensor) -> tf.Tensor:
    return tf.cast(ids.row_lengths(), tf.int32)


def _less_start(prompts: tf.RaggedTensor, generator: Generator) -> tf.RaggedTensor:
    opens = prompts.to_tensor(-1, shape=[None, 1]) == generator.ids.start_id
    kept = tf.ragged.range(lengths_of(prompts)) >= tf.cast(opens, tf.int32)
    return tf.ragged.boolean_mask(prompts, kept)


def _any_in_row(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(flags, axis=list(range(1, flags.shape.rank)))


def _table_size(generator: Generator, name: str) -> int | None:
    """How many ids the input can take, if a table looks them up."""
    source = generator.source
    if name == "source" and source.takes_ids:
        embedding = source.embedding
    else:
        given, calls = source.inputs[name], generator.graph.source_calls
        embedding = first_embedding([c for c in calls if any(x is given for x in c.inputs)])
    return None if embedding is None else table_size(embedding)
