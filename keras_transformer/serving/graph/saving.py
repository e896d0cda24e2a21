"""Saves functions and their variables as a SavedModel, without what nothing needs to run it."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_transformer.serving.files import GRAPH
from keras_transformer.serving.graph.int8.steady import make_steady

TENSORFLOW_VERSION: str = tf.__version__


def save_graph(
    folder: Path,
    signatures: dict[str, Any],
    weights: list[Any],
    modules: list[tf.Module],
    steady: bool = False,
) -> None:
    root = tf.Module()
    root.tokenizers = modules
    # The bare variables and no others: Keras's wrappers are lost on the server's loader, and a
    # model would bring its optimizer's slots along.
    root.weights = [x if isinstance(x, tf.Variable) else tf.Variable(x) for x in weights]
    root.captured = [v for function in signatures.values() for v in function.variables]
    no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures, no_gradients)
    _compact(folder, steady)


def _compact(folder: Path, steady: bool) -> None:
    """Takes a third off the graph's size."""
    saved = SavedModel.FromString((folder / GRAPH).read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        if steady:
            make_steady(function)
        _shorten_names(function)
        for node in function.node_def:
            node.attr.pop("_output_shapes", None)  # Every loader infers them anew.
    (folder / GRAPH).write_bytes(saved.SerializeToString(deterministic=True))
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and of the longer graph.


def _shorten_names(function: Any) -> None:
    """A node's name spells out all the layers around it, and each of its readers repeats that."""
    short = {node.name: f"n.{number}" for number, node in enumerate(function.node_def)}

    def renamed(tensor: str) -> str:
        name = tensor.lstrip("^").partition(":")[0]
        return tensor.replace(name, short.get(name, name), 1)

    for node in function.node_def:
        node.name, node.input[:] = short[node.name], [renamed(name) for name in node.input]
        if "_class" in node.attr:  # It names the nodes whose device this one must share.
            places = node.attr["_class"].list.s
            places[:] = [b"loc:@" + renamed(place[5:].decode()).encode() for place in places]
    for results in (function.ret, function.control_ret):
        results.update({key: renamed(tensor) for key, tensor in results.items()})
