"""Replaces the ops that need Unicode data which TF Serving does not link.

`CaseFoldUTF8`, and `NormalizeUTF8` to NFKC or NFKD, each map every character by itself and then
normalize to NFC or NFD, whose data the server has. So a table of what the op does to each
character gives the same text. This works on the saved graph, since the ops come from code that is
not ours: keras-nlp's WordPiece, or a user's `standardize`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_text

_FOLDED = "case fold"
_THEN = {_FOLDED: "NFC", "NFKC": "NFC", "NFKD": "NFD"}


def carry_unicode_tables(meta_graph: Any) -> None:
    """Makes each such node a call to a function that holds the table."""
    library, used = meta_graph.graph_def.library, {}
    for node in (node for function in library.function for node in function.node_def):
        if (form := _form(node)) in _THEN:
            used[form] = by_table(form)
            _call(node, used[form].name)
    library.function.extend(function.function_def for function in used.values())
    listed = meta_graph.meta_info_def.stripped_op_list.op
    for unused in [op for op in listed if op.name == "CaseFoldUTF8"]:
        listed.remove(unused)


def _form(node: Any) -> str | None:
    if node.op == "NormalizeUTF8":
        return node.attr["normalization_form"].s.decode().upper() or "NFKC"  # The op's default.
    return _FOLDED if node.op == "CaseFoldUTF8" else None


def _call(node: Any, function: bytes) -> None:
    node.op = "PartitionedCall"  # Its result has the name that theirs have: "output".
    node.ClearField("attr")
    node.attr["f"].func.name = function
    for side in ("Tin", "Tout"):
        node.attr[side].list.type.append(tf.string.as_datatype_enum)


@functools.cache
def by_table(form: str) -> Any:
    """A concrete function of strings in any shape. It calls no other function."""
    normalize = functools.partial(tensorflow_text.normalize_utf8, normalization_form=form)
    codes, changed = _changes(tensorflow_text.case_fold_utf8 if form == _FOLDED else normalize)

    def unicode_table(texts: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(texts, [-1])
        splits, found = tf.raw_ops.UnicodeDecode(input=flat, input_encoding="UTF-8")
        places = tf.minimum(tf.searchsorted(codes, found), len(codes) - 1)
        is_changed = tf.gather(codes, places) == found
        letters = tf.where(is_changed, tf.gather(changed, places), _letters(found))
        rows = tf.searchsorted(splits[1:], tf.range(splits[-1]), side="right")
        mapped = tf.strings.unsorted_segment_join(letters, rows, tf.size(flat))
        return tf.reshape(tensorflow_text.normalize_utf8(mapped, _THEN[form]), tf.shape(texts))

    traced = tf.function(unicode_table, autograph=False)
    return traced.get_concrete_function(tf.TensorSpec(None, tf.string))


def _changes(op: Callable[[tf.Tensor], tf.Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """The characters that the op changes, in order, and the text that each becomes."""
    codes = tf.concat([tf.range(0xD800), tf.range(0xE000, 0x110000)], 0)  # Less the surrogates.
    letters = _letters(codes)
    mapped = op(letters)
    differs = mapped != letters
    return codes[differs].numpy(), mapped[differs].numpy()


def _letters(codes: tf.Tensor) -> tf.Tensor:
    splits = tf.range(tf.size(codes, tf.int64) + 1)
    return tf.raw_ops.UnicodeEncode(
        input_values=codes, input_splits=splits, output_encoding="UTF-8"
    )
