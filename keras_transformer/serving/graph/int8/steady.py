"""Keeps a row's answer from depending on its batch.

In float32, padding and a row's place change the last bit of some results: sums are taken in
another order, and the end of a buffer is worked out by other code than its middle. Rounding to
int8 would blow that bit up, layer by layer, until it changed words. So the saved graph does those
few ops in float64, and the bit is gone once the result is float32 again. A model that pads a
row alike in any batch needs that only for the ends of buffers.
"""

from typing import Any

import tensorflow as tf

_SINGLE, _DOUBLE = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
_TYPES = ("T", "Ta", "Tb", "Tout")
_PACKET = 8  # Floats that the processor takes at once.
_APPROXIMATED = {"Rsqrt", "Sqrt", "Exp", "Tanh", "Sigmoid", "Erf", "Erfc", "Sin", "Cos"}
_SOFTMAXES = {"Softmax", "LogSoftmax"}
_PRODUCTS = {"BatchMatMulV2", "BatchMatMulV3", "Einsum"}

Nodes = dict[str, Any]


def make_steady(function: Any, pads_alike: bool) -> None:
    """Rewrites a `FunctionDef` whose nodes still have their `_output_shapes`. See `Servable`."""
    nodes = {node.name: node for node in function.node_def}
    wide = {name: node for name, node in nodes.items() if _is_unsteady(node, nodes, pads_alike)}
    casts: dict[str, str] = {}

    def fitted(tensor: str, to_wide: bool) -> str:
        if tensor.startswith("^") or (_producer(tensor) in wide) == to_wide:
            return tensor
        if tensor not in casts:
            cast = function.node_def.add(name=f"steady_{len(casts)}", op="Cast", input=[tensor])
            types = (_SINGLE, _DOUBLE) if to_wide else (_DOUBLE, _SINGLE)
            cast.attr["SrcT"].type, cast.attr["DstT"].type = types
            casts[tensor] = f"{cast.name}:y:0"
        return casts[tensor]

    for name, node in nodes.items():
        node.input[:] = [fitted(tensor, name in wide) for tensor in node.input]
    function.ret.update({key: fitted(tensor, False) for key, tensor in function.ret.items()})
    for node in wide.values():
        for key in filter(node.attr.__contains__, _TYPES):
            node.attr[key].type = _DOUBLE


def _is_unsteady(node: Any, nodes: Nodes, pads_alike: bool) -> bool:
    if {node.attr[key].type for key in _TYPES if key in node.attr} != {_SINGLE}:
        return False
    if node.op in _APPROXIMATED:
        return _shape(node.name, nodes)[-1] % _PACKET != 0
    if pads_alike:
        return False
    if node.op in _SOFTMAXES:
        return _shape(node.name, nodes)[-1] < 0
    if node.op not in _PRODUCTS:
        return False
    left, right = (_shape(tensor, nodes) for tensor in (node.input[0], node.input[-1]))
    return -1 in right[1:] and not _is_steady_step(left, right)


def _is_steady_step(left: list[int], right: list[int]) -> bool:
    """Whether it is one query's product that sums over no padding, and so may stay fast.

    It sums over a head's width, or over the target's cache. The source's keys have a fifth axis.
    """
    return left[-2] == 1 and (left[-1] > 0 or len(right) == 4)


def _producer(tensor: str) -> str:
    return tensor.partition(":")[0]


def _shape(tensor: str, nodes: Nodes) -> list[int]:
    """-1 stands for a size that is not known. A scalar counts as one number."""
    name, *output = tensor.split(":")  # "node:output:index", or an argument's bare name.
    node = nodes.get(name)
    if node is None or "_output_shapes" not in node.attr:
        return [-1, -1]
    shape = node.attr["_output_shapes"].list.shape[int(output[-1]) if output else 0]
    return [-1, -1] if shape.unknown_rank else [dim.size for dim in shape.dim] or [1]
