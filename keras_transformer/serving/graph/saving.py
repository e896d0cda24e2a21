"""Traces signatures, and saves them as a SavedModel without what nothing needs to run it."""

import itertools
import keyword
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_transformer.backend.tensors import nested_layers
from keras_transformer.serving.files import GRAPH
from keras_transformer.serving.graph.int8.steady import make_steady
from keras_transformer.serving.graph.one_thread import run_on_one_thread
from keras_transformer.serving.graph.prepared.loading import Releaser, leave_to_signatures
from keras_transformer.serving.graph.prepared.model import PreparedModel
from keras_transformer.serving.graph.unicode_tables import carry_unicode_tables
from keras_transformer.serving.servable import Servable

TENSORFLOW_VERSION: str = tf.__version__


def traced(servable: Servable, name: str) -> Any:
    """One signature as a concrete function."""
    names = _parameters(servable.inputs[name])

    def signature(**inputs: tf.Tensor) -> Any:
        return servable.answer(name, {key: inputs[own] for key, own in names.items()})

    specs = {own: tf.TensorSpec(*servable.inputs[name][key], own) for key, own in names.items()}
    return tf.function(signature, autograph=False).get_concrete_function(**specs)


def _parameters(inputs: Iterable[str]) -> dict[str, str]:
    """Python's name for each input, which may be "from" or "unit price". The server has its own."""

    def plain(at: int, name: str) -> str:
        is_a_word = re.fullmatch(r"[A-Za-z]\w*", name, re.A)
        return name + "_" * keyword.iskeyword(name) if is_a_word else f"input_{at}_"

    return {name: plain(at, name) for at, name in enumerate(inputs)}


def at_most(rows: int, batch: tf.Tensor) -> tf.Tensor:
    """Fails a larger request as a whole, where even a refused row's answer would take much room."""
    check = tf.Assert(tf.shape(batch)[0] <= rows, [f"A request may have at most {rows} rows."])
    with tf.control_dependencies([check]):
        return tf.identity(batch)


def save_graph(folder: Path, servable: Servable, weights: list[Any], int8: bool = False) -> None:
    one_thread = servable.takes_one_thread(int8)
    prepared = PreparedModel(servable.model, servable.longest_unpadded, one_thread)
    with prepared.in_use():
        signatures = {name: traced(servable, name) for name in servable.inputs}
    root = tf.Module()
    root.prepared = prepared.used
    root.tokenizers = servable.modules
    root.releaser = Releaser(tf.nest.flatten([prepared.used, servable.modules]))
    root.borrowed = _of_inner_exports(servable.model)
    # The bare variables and no others: Keras's wrappers are lost on the server's loader, and a
    # model would bring its optimizer's slots along.
    root.weights = [x if isinstance(x, tf.Variable) else tf.Variable(x) for x in weights]
    root.captured = [v for function in signatures.values() for v in function.variables]
    no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures, no_gradients)
    _rewrite(folder, servable, int8, one_thread)


def _of_inner_exports(model: keras.Model) -> list[Any]:
    """The tables, tokenizers and prepared weights of any SavedModel that is one of its layers."""
    inner = (x for x in nested_layers(model) if isinstance(x, keras.layers.TFSMLayer))
    parts = (part for layer in inner for part in tf.train.TrackableView(layer).descendants())
    return [x for x in parts if isinstance(x, tf.saved_model.experimental.TrackableResource)]


def _rewrite(folder: Path, servable: Servable, int8: bool, one_thread: bool) -> None:
    """Fits the graph to the server, and halves its size."""
    saved = SavedModel.FromString((folder / GRAPH).read_bytes())
    carry_unicode_tables(saved.meta_graphs[0])
    leave_to_signatures("releaser", saved.meta_graphs[0].object_graph_def)
    for signature, inputs in servable.inputs.items():
        stored = saved.meta_graphs[0].signature_def[signature].inputs
        for name, own in _parameters(inputs).items():
            if name != own:
                stored[name].CopyFrom(stored[own])
                del stored[own]
    library = saved.meta_graphs[0].graph_def.library
    for function in library.function if int8 else ():
        make_steady(function, servable.pads_alike)
    run_on_one_thread(saved.meta_graphs[0], with_pieces=one_thread)
    for function in library.function:
        for node in function.node_def:
            node.attr.pop("_output_shapes", None)  # Every loader infers them anew.
        for place, argument in enumerate(function.signature.input_arg):
            if argument.type == tf.resource.as_datatype_enum and place in function.arg_attr:
                function.arg_attr[place].attr.pop("_user_specified_name", None)
        _rename(function, _merge_constants(function))
        # A node's name spells out all the layers around it, and each of its readers repeats that.
        names = (f"n.{np.base_repr(number, 36)}" for number in itertools.count())
        _rename(function, {node.name: next(names) for node in function.node_def})
    (folder / GRAPH).write_bytes(saved.SerializeToString(deterministic=True))
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and of the longer graph.


def _merge_constants(function: Any) -> dict[str, str]:
    """Removes all but the first of equal constants, and gives the name that stands for each."""
    firsts: dict[bytes, str] = {}
    names, kept = {}, []
    for node in function.node_def:
        name = node.name
        if node.op == "Const":
            nameless = type(node)(device=node.device, input=node.input, attr=node.attr)
            names[name] = firsts.setdefault(nameless.SerializeToString(deterministic=True), name)
        if names.get(name, name) == name:
            kept.append(node)
    del function.node_def[:]
    function.node_def.extend(kept)
    return names


def _rename(function: Any, names: dict[str, str]) -> None:
    def renamed(tensor: str) -> str:
        name = tensor.lstrip("^").partition(":")[0]
        return tensor.replace(name, names.get(name, name), 1)

    for node in function.node_def:
        node.name, node.input[:] = renamed(node.name), [renamed(name) for name in node.input]
        if "_class" in node.attr:  # It names the nodes whose device this one must share.
            places = node.attr["_class"].list.s
            places[:] = [b"loc:@" + renamed(place[5:].decode()).encode() for place in places]
    for results in (function.ret, function.control_ret):
        results.update({key: renamed(tensor) for key, tensor in results.items()})
