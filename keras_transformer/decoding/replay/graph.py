"""A functional model as a list of calls that can be replayed in parts.

Keras has no public view of its graph, so this file, alone, reads its private nodes.
"""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import keras
from keras import tree

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError

Values = dict[int, Tensor]  # By `id` of the symbolic tensor that each stands for.

_nodes_lock = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One application of a layer, or of a bare op, to symbolic tensors."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]
    why_closed: str | None = None  # Of a layer whose inside was wanted, but could not be traced.

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return symbolic_in((self.args, self.kwargs))

    def bind(self, values: Values) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with each tensor that `values` holds filled in."""

        def fill(item: Any) -> Any:
            return values.get(id(item), item) if isinstance(item, keras.KerasTensor) else item

        return tree.map_structure(fill, (self.args, self.kwargs))

    def record(self, outputs: Any, values: Values) -> None:
        values.update(zip(map(id, self.outputs), tree.flatten(outputs), strict=True))

    def run(self, values: Values) -> None:
        args, kwargs = self.bind(values)
        self.record(self.operation(*args, **kwargs), values)


class Graph:
    """The calls that lead to `logits`, in running order, split by whether they need the target.

    `inputs` holds the target under "target", and the main source, if any, under "source".
    """

    def __init__(
        self, inputs: dict[str, keras.KerasTensor], calls: list[Call], logits: keras.KerasTensor
    ) -> None:
        self.inputs, self.calls, self.logits = inputs, calls, logits
        self.source_inputs = dict(inputs)
        self.target = self.source_inputs.pop("target")
        self.target_calls = calls_after(self.target, calls)
        self.source_calls = [call for call in calls if call not in self.target_calls]

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[-1]

    def head(self) -> tuple[keras.KerasTensor, list[Call]]:
        """The last tensor that is not as wide as the logits, and the calls that follow it alone."""
        hidden, calls = self.logits, list[Call]()
        for call in reversed(self.target_calls):
            is_next = len(call.inputs) == 1 and call.outputs[0] is hidden
            if is_next and hidden.shape[-1] == self.vocab_size:
                hidden, calls = call.inputs[0], [call, *calls]
        return hidden, calls

    def encode(self, source: dict[str, Tensor]) -> Values:
        """Everything that does not depend on the target."""
        inputs = {id(tensor): source[name] for name, tensor in self.source_inputs.items()}
        return replay(self.source_calls, inputs)

    def decode(self, encoded: Values, target: Tensor) -> Values:
        """The full pass over `target`; the logits are at `id(self.logits)`."""
        target = keras.ops.cast(target, self.target.dtype)
        return replay(self.target_calls, {**encoded, id(self.target): target})


def replay(
    calls: Iterable[Call], values: Values, run: Callable[[Call, Values], None] = Call.run
) -> Values:
    values = dict(values)
    for call in calls:
        run(call, values)
    return values


def symbolic_in(nest: Any) -> list[keras.KerasTensor]:
    return [item for item in tree.flatten(nest) if isinstance(item, keras.KerasTensor)]


def calls_after(tensor: keras.KerasTensor | None, calls: list[Call]) -> list[Call]:
    """Those of `calls` that depend on `tensor`."""
    reached, found = {id(tensor)}, []
    for call in calls:
        if reached.intersection(map(id, call.inputs)):
            reached.update(map(id, call.outputs))
            found.append(call)
    return found


def calls_behind(output: keras.KerasTensor, given: Container[int]) -> Iterator[Call]:
    """The calls that make `output` from the tensors with the `given` ids, in running order."""
    made, wanted = set[int](), [output]

    def is_missing(tensor: keras.KerasTensor) -> bool:
        return id(tensor) not in made and id(tensor) not in given

    while wanted:
        if not is_missing(wanted[-1]):
            wanted.pop()
            continue
        call = producer(wanted[-1])
        if not call.inputs:
            raise InputError(f"The output needs '{call.name}', which is not among the inputs.")
        if missing := list(filter(is_missing, call.inputs)):
            wanted += reversed(missing)
        else:
            made.update(map(id, call.outputs))
            yield call


def producer(tensor: keras.KerasTensor) -> Call:
    """The call that made a symbolic tensor, as `predict` would make it: not training."""
    operation, index, _ = tensor._keras_history
    node = operation._inbound_nodes[index]
    args, kwargs = node.arguments.args, node.arguments.kwargs
    return Call(operation, args, _not_training(operation, args, kwargs), node.outputs)


def _not_training(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Any layer may be given `training`, even if its `call` lacks it. A default may be True."""
    named = list(inspect.signature(operation.call).parameters.values())[len(args) :]
    defaults = [parameter.default for parameter in named if parameter.name == "training"]
    others = {name: value for name, value in kwargs.items() if name != "training"}
    trains = defaults and (defaults[0] or "training" in kwargs)
    return others | {"training": False} if trains else others


def symbolic_mask(tensor: Any) -> keras.KerasTensor | None:
    return getattr(tensor, "_keras_mask", None)


@contextlib.contextmanager
def leaving_no_nodes(operations: list[keras.Operation]) -> Iterator[None]:
    """Symbolic calls made in this scope are forgotten at its end, so the model stays as it was."""
    with _nodes_lock:
        lists = [nodes for x in operations for nodes in (x._inbound_nodes, x._outbound_nodes)]
        lengths = list(map(len, lists))
        try:
            yield
        finally:
            for nodes, length in zip(lists, lengths, strict=True):
                del nodes[length:]
