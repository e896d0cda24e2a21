"""What a `TextVectorization` does, as TensorFlow ops that TF Serving links.

Its `standardize` and `split` may be a user's own Python, which a model's file must not hold. Such
a function is traced, and stored as the string ops that it came to, so that the file opens anywhere.
"""

import base64
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
import tensorflow_text  # noqa: F401 (It registers the ops that normalize Unicode.)
from google.protobuf.message import DecodeError

from keras_transformer.errors import InputError, cause
from keras_transformer.tokenizers.tf.calling import TEXTS, keep, without_end

Step = Callable[[tf.Tensor], Any]

_NAMED = tf.TensorSpec([None], tf.string, "texts")  # Whatever the user calls the parameter.
_PUNCTUATION = "[[:punct:]]"  # ASCII's
_BY_NAME: dict[str | None, Step] = {
    None: tf.identity,
    "lower": tf.strings.lower,
    "strip_punctuation": lambda texts: tf.strings.regex_replace(texts, _PUNCTUATION, ""),
    "lower_and_strip_punctuation": lambda x: _BY_NAME["strip_punctuation"](tf.strings.lower(x)),
    "whitespace": tf.strings.split,
    "character": lambda texts: tf.strings.unicode_split(texts, "UTF-8"),
}

# All that a stored function may hold. None of these loops, calls a function, keeps state or
# reaches a file.
_PLAIN_OPS = frozenset(
    """
    StringLower StringUpper StringStrip StringJoin StringLength Substr ReduceJoin StringSplit
    StringSplitV2 RegexReplace StaticRegexReplace RegexFullMatch StaticRegexFullMatch
    UnicodeTranscode UnicodeDecode UnicodeDecodeWithOffsets UnicodeEncode UnicodeScript
    NormalizeUTF8 CaseFoldUTF8 RaggedTensorToTensor Placeholder Const Identity Cast Shape Size Rank
    Reshape ExpandDims Squeeze Pack ConcatV2 StridedSlice GatherV2 Where Range Fill ZerosLike
    Select SelectV2 Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr
    LogicalNot Add AddV2 Sub Mul Maximum Minimum Max Sum Prod Cumsum Bincount DenseBincount
    """.split()  # noqa: SIM905
)


def stored(name: str, step: Any) -> Any:
    """A layer's `standardize` or `split` as JSON: as it is, as plain ops, or by registered name."""
    if not callable(step):
        return step
    traced = _trace(name, getattr(step, "python_function", step))
    graph = traced.graph.as_graph_def()
    if not (others := _other_ops(graph)):
        encoded = base64.b64encode(graph.SerializeToString(deterministic=True)).decode()
        return {"ops": encoded, "outputs": [tensor.name for tensor in traced.outputs]}
    for registered, function in keras.saving.get_custom_objects().items():
        if function is step:
            return {"registered": registered}
    raise InputError(
        f"`{name}` uses {others}, which a model's file cannot hold. Decorate it with "
        "`@keras.saving.register_keras_serializable()`, and import it before loading the model."
    )


def _trace(name: str, step: Step) -> Any:
    try:
        traced = tf.function(step, autograph=False).get_concrete_function(_NAMED)
    except Exception as error:  # A user's function can fail in any way.
        raise InputError(
            f"`{name}` must work on a batch of strings inside `tf.function`, as `tf.strings` "
            f"does, so that it can be saved and served. It gave: {cause(error)}"
        ) from error
    result, rank = traced.structured_outputs, 1 if name == "standardize" else 2
    is_tensor = isinstance(result, tf.Tensor | tf.RaggedTensor)
    if not is_tensor or result.dtype != tf.string or result.shape.rank != rank:
        wanted = "one string" if rank == 1 else "one list of strings"
        raise InputError(f"`{name}` must give {wanted} for each text.")
    return traced


def _other_ops(graph: tf.compat.v1.GraphDef) -> str:
    return ", ".join(sorted({node.op for node in graph.node} - _PLAIN_OPS))


def _restored(step: Any) -> Step:
    """The inverse of `stored`."""
    if not isinstance(step, dict):
        return _BY_NAME[step]
    if "ops" in step:
        return _from_ops(step["ops"], list(step["outputs"]))
    if (function := keras.saving.get_registered_object(step["registered"])) is None:
        raise InputError(
            f"The tokenizer needs the function {step['registered']!r}. Before loading the model, "
            "import the module that registers it."
        )
    return function


def _from_ops(encoded: str, outputs: list[str]) -> Step:
    try:
        graph = tf.compat.v1.GraphDef.FromString(base64.b64decode(encoded))
    except (DecodeError, ValueError):
        raise InputError("The tokenizer's stored function is damaged.") from None
    if others := _other_ops(graph):
        raise InputError(f"The tokenizer's stored function uses {others}, which is never run.")
    graph.ClearField("library")  # No plain op calls a function, so none may take an op's name.

    @tf.function(input_signature=[TEXTS], autograph=False)
    def run(texts: tf.Tensor) -> Any:
        strings, *splits = tf.graph_util.import_graph_def(graph, {"texts": texts}, outputs)
        if splits:
            return tf.RaggedTensor.from_row_splits(strings, splits[0], validate=False)
        return strings

    return run


class Words:
    """From texts to their words. A plain object, so that neither Keras nor an export tracks it."""

    def __init__(self, standardize: Any, split: Any) -> None:
        self.config = {"standardize": standardize, "split": split}
        self._standardize, self._split = _restored(standardize), _restored(split)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        words = self._split(self._standardize(texts))
        if not isinstance(words, tf.RaggedTensor):
            words = tf.RaggedTensor.from_tensor(words, padding="")
        return words.with_row_splits_dtype(tf.int64)

    def of(self, texts: list[str]) -> list[list[str]]:
        rows = self(tf.constant(texts)).to_list()
        return [[word.decode(errors="replace") for word in row] for row in rows]


class VectorizerGraph(tf.Module):
    """`encode` leaves out `opening` and `closing` at a row's ends; `decode` the start token."""

    def __init__(
        self,
        words: Words,
        pieces: list[str],
        unknown_id: int,
        opening: Sequence[int],
        closing: Sequence[int],
        start_id: int,
        separator: str,
    ) -> None:
        super().__init__()
        ids = {piece: token for token, piece in enumerate(pieces)}
        entries = tf.lookup.KeyValueTensorInitializer(list(ids), list(ids.values()))
        self._ids = tf.lookup.StaticHashTable(entries, unknown_id)
        self._words, self._pieces = words, tf.constant(pieces)
        self._opening, self._closing = opening, closing
        self._start_id, self._separator = start_id, separator

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        words = self._words(texts)
        ids = words.with_values(self._ids.lookup(words.values))
        ids = without_end(without_end(ids, self._opening), self._closing, last=True)
        # A `split` of the user's may make a word of "", whose id is the padding's.
        has_words = tf.math.unsorted_segment_max(ids.values, ids.value_rowids(), ids.nrows()) > 0
        return keep(ids, tf.gather(has_words, ids.value_rowids()))

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        words = tf.gather(self._pieces, keep(ids, ids.values != self._start_id))
        return tf.strings.reduce_join(words, axis=1, separator=self._separator)
