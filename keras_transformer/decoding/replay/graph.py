"""A functional model as a list of calls that can be replayed in parts.

Keras has no public view of its graph, so this file, alone, reads its private nodes.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import tree

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError

Values = dict[int, Tensor]  # By `id` of the symbolic tensor that each stands for.


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One application of a layer, or of a bare op, to symbolic tensors."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        flat = tree.flatten((self.args, self.kwargs))
        return [item for item in flat if isinstance(item, keras.KerasTensor)]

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

    def __init__(self, inputs: dict[str, keras.KerasTensor], logits: keras.KerasTensor) -> None:
        self.source_inputs = dict(inputs)
        self.target = self.source_inputs.pop("target")
        self.logits = logits
        calls = list(calls_behind(logits, inputs.values()))
        self.target_calls = calls_after(self.target, calls)
        self.source_calls = [call for call in calls if call not in self.target_calls]

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[-1]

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


def named_inputs(inputs: Any) -> dict[str, keras.KerasTensor]:
    """A model's inputs by name, with `target` among them."""
    named = dict(inputs) if isinstance(inputs, dict) else {x.name: x for x in tree.flatten(inputs)}
    if "target" not in named or (len(named) > 1 and "source" not in named):
        raise InputError(
            "The inputs must be named 'source' and 'target', or 'target' alone for a decoder-only "
            f"model; further ones belong to the source. Received: {sorted(named)}"
        )
    return named


def producer(tensor: keras.KerasTensor) -> Call:
    """The call that made a symbolic tensor."""
    operation, index, _ = tensor._keras_history
    node = operation._inbound_nodes[index]
    return Call(operation, node.arguments.args, node.arguments.kwargs, node.outputs)


def calls_behind(output: keras.KerasTensor, inputs: Iterable[keras.KerasTensor]) -> Iterator[Call]:
    """The calls that make `output` out of `inputs`, each after those that it needs."""
    made, wanted = set(map(id, inputs)), [output]
    while wanted:
        if id(wanted[-1]) in made:
            wanted.pop()
            continue
        call = producer(wanted[-1])
        if missing := [tensor for tensor in call.inputs if id(tensor) not in made]:
            wanted += reversed(missing)
        else:
            made.update(map(id, call.outputs))
            yield call


def calls_after(tensor: keras.KerasTensor, calls: list[Call]) -> list[Call]:
    """Those of `calls` that depend on `tensor`."""
    reached, found = {id(tensor)}, []
    for call in calls:
        if reached.intersection(map(id, call.inputs)):
            reached.update(map(id, call.outputs))
            found.append(call)
    return found
