"""Reads `saved_model.pb`: its signatures, and the ops that they would run."""

import contextlib
import dataclasses
import functools
import importlib.util
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from keras_transformer.errors import InputError
from keras_transformer.serving.files import GRAPH, damaged
from keras_transformer.serving.runtime.session import DTYPES


@functools.cache
def _protos(name: str) -> Any:
    """One of TensorFlow's generated modules, without the seconds that its `__init__.py` takes."""
    is_bare = "tensorflow" not in sys.modules
    if is_bare and (spec := importlib.util.find_spec("tensorflow")):
        sys.modules["tensorflow"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(f"tensorflow.core.protobuf.{name}")
    finally:  # A later `import tensorflow` must find the real package.
        for module in [x for x in sys.modules if is_bare and x.split(".")[0] == "tensorflow"]:
            del sys.modules[module]


def only_inlining() -> bytes:
    """A Session's config. Grappler's other work doubles the loading, and speeds up no search."""
    once = {"meta_optimizer_iterations": "ONE", "disable_tfg_optimizer": True}
    options = {"rewrite_options": {"optimizers": ["function"], **once}}
    return _protos("config_pb2").ConfigProto(graph_options=options).SerializeToString()


def read_saved_model(folder: Path) -> Any:
    """It has one meta graph. With more, the one that is checked might not be the one loaded."""
    with contextlib.suppress(DecodeError):
        saved = _protos("saved_model_pb2").SavedModel.FromString((folder / GRAPH).read_bytes())
        if len(saved.meta_graphs) == 1:
            return saved
    raise damaged(folder, f"its {GRAPH} is unreadable.")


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
    for name, own in sorted(read_saved_model(folder).meta_graphs[0].signature_def.items()):
        if name.startswith("__"):  # The loader's own.
            continue
        if not (own.inputs and own.outputs and all(x.dtype in DTYPES for x in _tensors(own))):
            raise InputError(
                f"`{name}` of the export at {folder} cannot be called: its inputs and outputs "
                "must be strings, booleans or numbers of NumPy's own types."
            )
        outputs = {key: own.outputs[key].name for key in sorted(own.outputs)}
        signatures[name] = Signature(name, dict(own.inputs), outputs)
    return signatures


def _tensors(signature: Any) -> list[Any]:
    return [*signature.inputs.values(), *signature.outputs.values()]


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
    return {node.op for node in reachable_nodes(folder)}


def reachable_nodes(folder: Path) -> list[Any]:
    """Those that loading an export and calling its signatures can run."""
    nodes, functions = _reached(read_saved_model(folder).meta_graphs[0])
    every = [*nodes.values(), *(node for body in functions.values() for node in body)]
    for node in every:
        node.op = "XlaLaunch" if node.attr["_XlaMustCompile"].b else node.op  # As it will be run.
    return [node for node in every if node.op not in functions]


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
    return nodes, _closure(callees(nodes.values()), bodies, callees)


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
    for signature in meta_graph.signature_def.values():
        yield from (tensor.name for tensor in _tensors(signature))
    for collection in meta_graph.collection_def.values():
        yield from collection.node_list.value


def callees(nodes: Iterable[Any]) -> list[str]:
    """A node may call a function by its attributes, or have one as its op."""
    return [name for node in nodes for name in (node.op, *named_functions(node))]


def named_functions(node: Any) -> list[str]:
    return [f.name for x in node.attr.values() for f in (x.func, *x.list.func) if f.name]


@contextlib.contextmanager
def without(signatures: Collection[str], export: Path) -> Iterator[Path]:
    """A folder to load that lacks those signatures. It links to the variables and assets."""
    if not signatures:
        yield export
        return
    saved = read_saved_model(export)
    meta_graph = saved.meta_graphs[0]
    for name in signatures:
        del meta_graph.signature_def[name]
    (nodes, functions), graph = _reached(meta_graph), meta_graph.graph_def
    # The loader feeds some placeholders by name, whether or not anything reads them.
    keep_only(
        graph.node, lambda node: node.name in nodes or not (node.input or named_functions(node))
    )
    keep_only(graph.library.function, lambda function: function.signature.name in functions)
    with tempfile.TemporaryDirectory() as name:
        Path(name, GRAPH).write_bytes(saved.SerializeToString())
        for part in ("variables", "assets"):
            Path(name, part).symlink_to(export.resolve() / part)
        yield Path(name)


def keep_only(items: Any, wanted: Callable[[Any], bool]) -> None:
    for at in reversed(range(len(items))):
        if not wanted(items[at]):
            del items[at]
