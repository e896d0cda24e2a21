"""Looks at which ops an export would run, without running any."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_transformer.errors import InputError
from keras_transformer.serving.protos import read_saved_model

__all__: list[str] = []

# An op is refused if its name holds one of these: it calls Python or XLA, which the stock server
# lacks, or it reaches files or the network, which a model has no business doing.
_UNSAFE = re.compile(
    "PyFunc|Xla|File|Save|MergeV2|Print|Debug|Summary|Dataset|Reader|Rpc|Send|Recv|Remote|Abort"
    "|ImmutableConst|LoadAndRemap|GenerateVocabRemapping"
)
_COMPILED_SEARCH = {"XlaLaunch", "XlaDynamicUpdateSlice"}


class Reached(NamedTuple):
    """What loading a graph and calling its signatures can run, by name."""

    nodes: set[str]
    functions: set[str]
    ops: set[str]


def reachable_ops(folder: Path) -> set[str]:
    found = reached(read_saved_model(folder).meta_graphs[0])
    return found.ops - found.functions


def refuse_unsafe_ops(folder: Path, xla: bool = False) -> None:
    ops = reachable_ops(folder) - (_COMPILED_SEARCH if xla else set())
    unsafe = sorted(filter(_UNSAFE.search, ops))
    if unsafe:
        raise InputError(
            f"The model's graph holds {', '.join(unsafe)}. A served model may not call Python or "
            "XLA, or touch files: take out the layer that does."
        )


def reached(meta_graph: Any) -> Reached:
    """Walks back from the entry points. The ops that wrote the checkpoint are never reached."""
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    bodies = {f.signature.name: f.node_def for f in meta_graph.graph_def.library.function}
    found = Reached(set(), set(), set())
    waiting = list(_node_names(_entry_points(meta_graph)))
    while waiting:
        if (name := waiting.pop()) in nodes and name not in found.nodes:
            found.nodes.add(name)
            _add_ops(nodes[name], bodies, found)
            waiting.extend(_node_names(nodes[name].input))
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


def _add_ops(node: Any, bodies: dict[str, Any], found: Reached) -> None:
    """A node's op, and those of the functions that it calls."""
    attrs = {entry.key: entry.value for entry in node.attr}
    compiled = "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
    found.ops.add("XlaLaunch" if compiled else node.op)
    called = [f.name for value in attrs.values() for f in (value.func, *value.list.func)]
    for name in (node.op, *called):
        if name in bodies and name not in found.functions:
            found.functions.add(name)
            for inner in bodies[name]:
                _add_ops(inner, bodies, found)
