"""Reads `saved_model.pb` without importing TensorFlow, which takes seconds.

The schema is the part of TensorFlow's that is needed here. Field numbers never change, other
fields are kept as they are, and a map is read as the list of entries that it is on the wire.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from keras_transformer.errors import InputError
from keras_transformer.serving.layout import GRAPH

__all__: list[str] = []

# Each field's number and type; a type in a list is repeated.
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    "SavedModel": {"meta_graphs": (2, ["MetaGraph"])},
    "MetaGraph": {
        "graph_def": (2, "Graph"),
        "saver_def": (3, "Saver"),
        "collection_def": (4, ["CollectionEntry"]),
        "signature_def": (5, ["SignatureEntry"]),
    },
    "Saver": {"restore_op_name": (3, "string")},
    "CollectionEntry": {"value": (2, "Collection")},
    "Collection": {"node_list": (1, "NodeList")},
    "NodeList": {"value": (1, ["string"])},
    "SignatureEntry": {"key": (1, "string"), "value": (2, "Signature")},
    "Signature": {"inputs": (1, ["TensorEntry"]), "outputs": (2, ["TensorEntry"])},
    "TensorEntry": {"key": (1, "string"), "value": (2, "TensorInfo")},
    "TensorInfo": {"name": (1, "string"), "dtype": (2, "int32"), "tensor_shape": (3, "Shape")},
    "Shape": {"dim": (2, ["Dim"])},
    "Dim": {"size": (1, "int64")},
    "Graph": {"node": (1, ["Node"]), "library": (2, "Library")},
    "Library": {"function": (1, ["Function"])},
    "Function": {"signature": (1, "Named"), "node_def": (3, ["Node"])},
    "Named": {"name": (1, "string")},
    "Node": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, ["string"]),
        "attr": (5, ["AttrEntry"]),
    },
    "AttrEntry": {"key": (1, "string"), "value": (2, "Attr")},
    "Attr": {"list": (1, "AttrList"), "b": (5, "bool"), "func": (10, "Named")},
    "AttrList": {"func": (9, ["Named"])},
}


def read_saved_model(folder: Path) -> Any:
    """It has one meta graph. With more, the one that is checked might not be the one loaded."""
    with contextlib.suppress(DecodeError):
        saved = _saved_model().FromString((folder / GRAPH).read_bytes())
        if len(saved.meta_graphs) == 1:
            return saved
    raise InputError(f"The export at {folder} is damaged: its {GRAPH} is unreadable.")


@functools.cache
def _saved_model() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    # proto3 would drop an attribute that is false when the graph is written again.
    file = descriptor_pb2.FileDescriptorProto(name="saved_model.proto", syntax="proto2")
    for message, fields in _SCHEMA.items():
        declared = file.message_type.add(name=message)
        for name, (number, kind) in fields.items():
            field = declared.field.add(name=name, number=number, label=field_type.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = field_type.LABEL_REPEATED, kind[0]
            if kind in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SavedModel"))
