"""A view of an export with fewer signatures. The time to load follows the size of the graph."""

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from keras_transformer.serving.graph_ops import reached
from keras_transformer.serving.layout import GRAPH
from keras_transformer.serving.protos import read_saved_model

__all__: list[str] = []


@contextlib.contextmanager
def without(signatures: Collection[str], export: Path) -> Iterator[Path]:
    """A folder to load, with links to the export's variables and assets."""
    if not signatures:
        yield export
        return
    saved = read_saved_model(export)
    meta_graph = saved.meta_graphs[0]
    _keep(meta_graph.signature_def, lambda entry: entry.key not in signatures)
    needed, graph = reached(meta_graph), meta_graph.graph_def
    # The loader feeds some placeholders by name, whether or not anything reads them.
    _keep(graph.node, lambda node: node.name in needed.nodes or not (node.input or _calls(node)))
    _keep(graph.library.function, lambda function: function.signature.name in needed.functions)
    with tempfile.TemporaryDirectory() as name:
        Path(name, GRAPH).write_bytes(saved.SerializeToString())
        for part in ("variables", "assets"):
            Path(name, part).symlink_to(export.resolve() / part)
        yield Path(name)


def _calls(node: Any) -> bool:
    return any(entry.value.func.name or entry.value.list.func for entry in node.attr)


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for at in reversed(range(len(items))):
        if not wanted(items[at]):
            del items[at]
