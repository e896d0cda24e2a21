"""Has parts of a request run on TensorFlow's single-threaded executor.

The usual one counts each op's inputs and weighs handing it to another thread, and turns a loop into
several ops for each tensor that it carries. That tells on the work around a search, and on all of
a small model's. Pieces still run side by side, as do requests.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_transformer.backend.tf.loops import PIECE, computed_captures, traced_as, with_captures
from keras_transformer.serving.runtime.saved_graph import callees, keep_only, named_functions

_STAGE = "stage"
_EXECUTOR = b"SINGLE_THREADED_EXECUTOR"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")

Functions = dict[str, Any]  # Each `FunctionDef` by its name.


def in_stages(begin: Callable[[], Any]) -> Any:
    """`finish(middle())` for the two functions that `begin` gives. It and `finish` are stages.

    They are traced inside `begin`, whose graph then returns the tensors that they have captured.
    """
    later = []

    def first() -> list[list[tf.Tensor]]:
        middle, finish = begin()
        later.append(tf.function(middle, autograph=False).get_concrete_function())
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, later[0].structured_outputs)
        later.append(traced_as(_STAGE, finish, specs))
        return list(map(computed_captures, later))

    computed = zip(traced_as(_STAGE, first)(), later, strict=True)
    middle, finish = (with_captures(x, x.captured_inputs, own) for own, x in computed)
    return finish(middle())


def run_on_one_thread(meta_graph: Any, with_pieces: bool) -> None:
    """Rewrites the stages in a `MetaGraphDef`, and perhaps the model's pieces."""
    names = tuple(f"__inference_{name}_" for name in (_STAGE, PIECE)[: 1 + with_pieces])
    library, used = meta_graph.graph_def.library.function, _in_use(meta_graph)
    functions = {function.signature.name: function for function in library}
    for function in library:
        for node in function.node_def:
            if node.op in _CALLS and node.attr["f"].func.name.startswith(names):
                _settle(node, function, functions)
    inlined = used - _in_use(meta_graph)
    keep_only(library, lambda function: function.signature.name not in inlined)


def _in_use(meta_graph: Any) -> set[str]:
    graph = meta_graph.graph_def
    nodes = itertools.chain(graph.node, *(x.node_def for x in graph.library.function))
    return {*callees(nodes), *meta_graph.object_graph_def.concrete_functions}


def _settle(node: Any, owner: Any, functions: Functions) -> None:
    """A call or a loop as a whole; or if it must wait for other threads, the loops inside it."""
    inner = [(each, body) for body in _run_by(node, functions) for each in body.node_def]
    if any(_waits(each) for each, _ in inner):
        for each, body in inner:
            if each.op in _LOOPS:
                _settle(each, body, functions)
        return
    node.device = "/device:CPU:0"  # This executor cannot share ops out between devices.
    _flatten(node, functions)
    if node.op in _CALLS:  # Only a call whose op is the function itself can name an executor.
        called = functions[node.attr["f"].func.name]
        _redirect(owner, _outputs(node, called, lambda x: f"{node.name}:{x}:0"))
        node.op = called.signature.name
        node.attr.clear()
        node.attr["_executor"].s, called.attr["_noinline"].b = _EXECUTOR, True


def _flatten(node: Any, functions: Functions) -> None:
    """Leaves no call in what a node runs. One would be waited for, and not every loader inlines."""
    for function in map(functions.__getitem__, named_functions(node)):
        for inner in list(function.node_def):
            _flatten(inner, functions)
            if inner.op in _CALLS:
                _inline(inner, function, functions[inner.attr["f"].func.name])
    if node.op in _LOOPS:
        node.attr["_lower_using_switch_merge"].b = False
        for part in ("cond", "body"):
            node.attr[part].func.attr["_executor"].s = _EXECUTOR


def _inline(call: Any, owner: Any, called: Any) -> None:
    """The call's own node stays, as a `NoOp` that follows the function's side effects."""
    names = [argument.name for argument in called.signature.input_arg]
    given, earlier = dict(zip(names, call.input, strict=False)), call.input[len(names) :]

    def outer(name: str) -> str:
        if name.startswith("^"):
            return "^" + outer(name[1:]).partition(":")[0]
        return given.get(name, f"{call.name}/{name}")

    for own in called.node_def:
        node = owner.node_def.add()
        node.CopyFrom(own)
        node.name, node.input[:] = outer(own.name), [*map(outer, own.input), *earlier]
        node.attr.pop("_class", None)  # It names nodes whose device this one must share.
    _redirect(owner, _outputs(call, called, lambda x: outer(called.ret[x])))
    effects = [outer(f"^{name}") for name in called.control_ret.values()]
    call.op, call.input[:] = "NoOp", [*earlier, *effects]
    call.attr.clear()


def _outputs(call: Any, called: Any, anew: Callable[[str], str]) -> dict[str, str]:
    results = enumerate(called.signature.output_arg)
    return {f"{call.name}:output:{at}": anew(result.name) for at, result in results}


def _redirect(function: Any, names: dict[str, str]) -> None:
    for node in function.node_def:
        node.input[:] = [names.get(name, name) for name in node.input]
    function.ret.update({key: names.get(name, name) for key, name in function.ret.items()})


def _waits(node: Any) -> bool:
    """A branch, say, is handed to a thread of the pool. All of those might be waiting for it."""
    is_compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    is_other = bool(named_functions(node)) and node.op not in (*_CALLS, *_LOOPS)
    return is_compiled or is_other or "_executor" in node.attr


def _run_by(node: Any, functions: Functions) -> Iterator[Any]:
    """At any depth."""
    for function in filter(None, map(functions.get, callees([node]))):
        yield function
        for inner in function.node_def:
            yield from _run_by(inner, functions)
