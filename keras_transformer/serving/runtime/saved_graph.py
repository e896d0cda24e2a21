"""Reads `saved_model.pb`: its signatures, and the ops that they would run.

Importing TensorFlow takes seconds, so the part of its schema that is needed stands here. Field
numbers never change, other fields are kept as they are, and a map is read as the list of entries
that it is on the wire.
"""

import contextlib
import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from keras_transformer.errors import InputError
from keras_transformer.serving.files import GRAPH
from keras_transformer.serving.runtime.session import DTYPES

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
    raise damaged(folder, f"its {GRAPH} is unreadable.")


def damaged(folder: Path, how: str) -> InputError:
    return InputError(f"The export at {folder} is damaged: {how}")


@functools.cache
def _saved_model() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    # proto3 would drop an attribute that is false when the graph is written again, and proto2
    # would let through a name that is not UTF-8.
    file = descriptor_pb2.FileDescriptorProto(
        name="saved_model.proto", syntax="editions", edition="EDITION_2023"
    )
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


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, Any]  # Each one's `TensorInfo`.
    outputs: dict[str, str]  # Each one's tensor in the graph.

    def feeds(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A checked array for each of the graph's input tensors."""
        if set(given) != set(self.inputs):
            raise InputError(
                f"`{self.name}` takes {sorted(self.inputs)}. Received: {sorted(given)}"
            )
        arrays = {name: _array(name, given[name], info) for name, info in self.inputs.items()}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"Every input needs one row per sentence. Received: {counts}")
        return {self.inputs[name].name: array for name, array in arrays.items()}


def read_signatures(folder: Path) -> dict[str, Signature]:
    signatures = {}
    for entry in read_saved_model(folder).meta_graphs[0].signature_def:
        if entry.key.startswith("__"):  # The loader's own.
            continue
        inputs, outputs = entry.value.inputs, entry.value.outputs
        if not (inputs and outputs and all(x.value.dtype in DTYPES for x in (*inputs, *outputs))):
            raise InputError(
                f"`{entry.key}` of the export at {folder} cannot be called: its inputs and outputs "
                "must be strings, booleans or numbers of NumPy's own types."
            )
        tensors = dict(sorted((x.key, x.value.name) for x in outputs))
        signatures[entry.key] = Signature(entry.key, {x.key: x.value for x in inputs}, tensors)
    return signatures


def _array(name: str, given: Any, info: Any) -> np.ndarray:
    dtype, shape = DTYPES[info.dtype], [dim.size for dim in info.tensor_shape.dim]
    try:
        array = _strings(given) if dtype.hasobject else _numbers(given, dtype)
        if all(size in (-1, actual) for size, actual in zip(shape, array.shape, strict=True)):
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    kind = "strings" if dtype.hasobject else dtype.name
    sizes = ", ".join(["batch", *("any" if size < 0 else str(size) for size in shape[1:])])
    raise InputError(f"`{name}` must be {kind} of shape [{sizes}]. Received: {given!r:.60}")


def _strings(given: Any) -> np.ndarray:
    if isinstance(given, str | bytes) or not all(isinstance(x, str | bytes) for x in given):
        raise TypeError
    # A lone surrogate goes on as the invalid UTF-8 that it is. NumPy's own type would drop NULs.
    encoded = [x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in given]
    return np.array(encoded, object)


def _numbers(given: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise ValueError
    return converted


# An op is refused if its name holds one of these: it calls Python or XLA, which the stock server
# lacks, or it reaches files or the network, which a model has no business doing.
_UNSAFE = re.compile(
    "PyFunc|Xla|File|Save|MergeV2|Print|Debug|Summary|Dataset|Reader|Rpc|Send|Recv|Remote|Abort"
    "|ImmutableConst|LoadAndRemap|GenerateVocabRemapping"
)
_COMPILED_SEARCH = {"XlaLaunch", "XlaDynamicUpdateSlice"}


def refuse_unsafe_ops(folder: Path, xla: bool = False) -> None:
    ops = reachable_ops(folder) - (_COMPILED_SEARCH if xla else set())
    if unsafe := sorted(filter(_UNSAFE.search, ops)):
        raise InputError(
            f"The model's graph holds {', '.join(unsafe)}. A served model may not call Python or "
            "XLA, or touch files: take out the layer that does."
        )


def reachable_ops(folder: Path) -> set[str]:
    """The ops that loading an export and calling its signatures can run."""
    nodes, functions = _reached(read_saved_model(folder).meta_graphs[0])
    inner = (node for body in functions.values() for node in body)
    return {_op(node) for node in (*nodes.values(), *inner)} - functions.keys()


def _reached(meta_graph: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The nodes that the entry points need, and the bodies of the functions that those call.

    The ops that wrote the checkpoint are never reached.
    """
    graph = meta_graph.graph_def
    nodes = _closure(
        _node_names(_entry_points(meta_graph)),
        {node.name: node for node in graph.node},
        lambda node: _node_names(node.input),
    )
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    return nodes, _closure(_callees(nodes.values()), bodies, _callees)


def _closure(
    names: Iterable[str], items: dict[str, Any], needs: Callable[[Any], Iterable[str]]
) -> dict[str, Any]:
    """The items of those names, and all that they need in turn."""
    found, waiting = {}, list(names)
    while waiting:
        if (name := waiting.pop()) in items and name not in found:
            found[name] = items[name]
            waiting.extend(needs(items[name]))
    return found


def _node_names(tensors: Iterable[str]) -> Iterator[str]:
    """The nodes behind tensor names such as "^node" and "node:1"."""
    return (tensor.lstrip("^").partition(":")[0] for tensor in tensors)


def _entry_points(meta_graph: Any) -> Iterator[str]:
    yield meta_graph.saver_def.restore_op_name
    for signature in meta_graph.signature_def:
        yield from (x.value.name for x in (*signature.value.inputs, *signature.value.outputs))
    for collection in meta_graph.collection_def:
        yield from collection.value.node_list.value


def _callees(nodes: Iterable[Any]) -> Iterator[str]:
    """A node may call a function by its attributes, or have one as its op."""
    for node in nodes:
        yield from (node.op, *_named_functions(node))


def _named_functions(node: Any) -> list[str]:
    return [f.name for x in node.attr for f in (x.value.func, *x.value.list.func) if f.name]


def _op(node: Any) -> str:
    compiled = any(entry.key == "_XlaMustCompile" and entry.value.b for entry in node.attr)
    return "XlaLaunch" if compiled else node.op


@contextlib.contextmanager
def without(signatures: Collection[str], export: Path) -> Iterator[Path]:
    """A folder to load that lacks those signatures. It links to the variables and assets."""
    if not signatures:
        yield export
        return
    saved = read_saved_model(export)
    meta_graph = saved.meta_graphs[0]
    _keep(meta_graph.signature_def, lambda entry: entry.key not in signatures)
    (nodes, functions), graph = _reached(meta_graph), meta_graph.graph_def
    # The loader feeds some placeholders by name, whether or not anything reads them.
    _keep(graph.node, lambda node: node.name in nodes or not (node.input or _named_functions(node)))
    _keep(graph.library.function, lambda function: function.signature.name in functions)
    with tempfile.TemporaryDirectory() as name:
        Path(name, GRAPH).write_bytes(saved.SerializeToString())
        for part in ("variables", "assets"):
            Path(name, part).symlink_to(export.resolve() / part)
        yield Path(name)


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for at in reversed(range(len(items))):
        if not wanted(items[at]):
            del items[at]
