"""Looks at which ops an export would run, without running any."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from keras_transformer.errors import InputError

__all__: list[str] = []

# An op is refused if its name holds one of these: it calls Python or XLA, which the stock server
# lacks, or it reaches files or the network, which a model has no business doing.
_UNSAFE = re.compile(
    "PyFunc|Xla|File|Save|MergeV2|Print|Debug|Summary|Dataset|Reader|Rpc|Send|Recv|Remote|Abort"
    "|ImmutableConst|LoadAndRemap|GenerateVocabRemapping"
)


def reachable_ops(folder: Path) -> set[str]:
    """The ops that loading the export and calling its signatures can run."""
    saved = saved_model_pb2.SavedModel()
    try:
        saved.ParseFromString((folder / "saved_model.pb").read_bytes())
    except DecodeError:
        saved.Clear()
    if not saved.meta_graphs:
        raise InputError(f"The export at {folder} is damaged: its saved_model.pb is unreadable.")
    return {op for meta_graph in saved.meta_graphs for op in _ops(meta_graph)}


def refuse_unsafe_ops(folder: Path) -> None:
    unsafe = sorted(filter(_UNSAFE.search, reachable_ops(folder)))
    if unsafe:
        raise InputError(
            f"The model's graph holds {', '.join(unsafe)}. A served model may not call Python or "
            "XLA, or touch files: take out the layer that does."
        )


def _ops(meta_graph: Any) -> Iterator[str]:
    """Walks back from the entry points. The ops that wrote the checkpoint are never reached."""
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    functions = {f.signature.name: f for f in meta_graph.graph_def.library.function}
    waiting = _take(nodes, _entry_points(meta_graph))
    while waiting:
        node = waiting.pop()
        yield from _ops_of(node, functions)
        waiting.extend(_take(nodes, node.input))


def _take(nodes: dict[str, Any], tensors: Iterable[str]) -> list[Any]:
    """Removes the nodes behind tensor names such as "^node" and "node:1", so each comes once."""
    names = {tensor.lstrip("^").partition(":")[0] for tensor in tensors}
    return [nodes.pop(name) for name in names if name in nodes]


def _entry_points(meta_graph: Any) -> Iterator[str]:
    yield meta_graph.saver_def.restore_op_name
    for signature in meta_graph.signature_def.values():
        yield from (output.name for output in signature.outputs.values())
    for collection in meta_graph.collection_def.values():
        yield from collection.node_list.value


def _ops_of(node: Any, functions: dict[str, Any]) -> Iterator[str]:
    """A node's op, and those of the functions that it calls."""
    compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    yield "XlaLaunch" if compiled else node.op
    called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
    for name in (node.op, *called):
        for inner in functions.pop(name).node_def if name in functions else ():
            yield from _ops_of(inner, functions)
