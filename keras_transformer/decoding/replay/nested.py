"""Opens nested models and users' layers, so that search sees the blocks inside them.

A layer is opened by running its own `call` on symbolic tensors. The calls that it makes take its
place, and the result is the flat graph that the user could have written. That is only a reading
of the user's code: the probe compares it with the model itself before it is used.
"""

import dataclasses
import inspect
from typing import Any

import keras
from keras import tree

from keras_transformer.backend.symbolic import recording_raw_ops
from keras_transformer.backend.tensors import Tensor, is_float, nested_layers
from keras_transformer.decoding.replay.graph import (
    Call,
    Graph,
    Values,
    calls_behind,
    leaving_no_nodes,
    producer,
    symbolic_in,
    symbolic_mask,
)
from keras_transformer.errors import cause

_SCORES = "return_attention_scores"
_STOCK_PARTS = (keras.layers.Embedding, keras.layers.MultiHeadAttention)


def is_container(operation: Any) -> bool:
    """Whether this is a model, or a user's layer that holds attention or an embedding."""
    if not isinstance(operation, keras.Layer) or hasattr(operation, "start_decoding"):
        return False
    return isinstance(operation, keras.Model) or any(
        hasattr(layer, "start_decoding") or isinstance(layer, _STOCK_PARTS)
        for layer in nested_layers(operation)
        if layer is not operation
    )


def opened(outline: Graph) -> Graph:
    """`outline` with each container replaced by the calls inside it."""
    calls, (logits,) = opened_calls(list(outline.inputs.values()), [outline.logits])
    return Graph(outline.inputs, calls, logits)


def holds_values(calls: list[Call]) -> bool:
    """A user's `call` may compute on weights, and the opened calls then hold the results."""
    arguments = tree.flatten([(call.args, call.kwargs) for call in calls])
    return any(keras.ops.is_tensor(x) and not isinstance(x, keras.KerasTensor) for x in arguments)


def opened_calls(
    inputs: list[keras.KerasTensor], outputs: list[keras.KerasTensor]
) -> tuple[list[Call], list[keras.KerasTensor]]:
    """The calls from `inputs` to `outputs`, and the tensors that stand for `outputs` among them."""
    given = set(map(id, inputs))
    outer = [*map(producer, inputs), *(call for x in outputs for call in calls_behind(x, given))]
    opener = _Opener(inputs)
    with leaving_no_nodes([inner for call in outer for inner in _operations_in(call.operation)]):
        results = list(map(opener.add, outputs))
    return _needed(opener.calls, results), results


class _Opener:
    def __init__(self, inputs: list[keras.KerasTensor]) -> None:
        self.calls: list[Call] = []
        self._stand_ins: Values = {id(tensor): tensor for tensor in inputs}

    def add(self, output: keras.KerasTensor) -> keras.KerasTensor:
        """Adds the calls that `output` still needs, and returns the tensor that stands for it."""
        for call in calls_behind(output, self._stand_ins):
            args, kwargs = call.bind(self._stand_ins)
            call = dataclasses.replace(call, args=args, kwargs=kwargs)
            call.record(self._outputs_of(call), self._stand_ins)
        return self._stand_ins[id(output)]

    def _outputs_of(self, call: Call) -> list[keras.KerasTensor]:
        if _only_converts(call):
            return call.inputs
        if is_container(call.operation):
            try:
                inner = _trace(call)
            except Exception as error:  # The user's code may need real tensors in any way.
                call = dataclasses.replace(call, why_closed=cause(error))
            else:
                return list(map(self.add, inner))
        self.calls.append(call)
        return call.outputs


def _only_converts(call: Call) -> bool:
    """A nested model converts its inputs, which would drop a mask. Layers cast for themselves."""
    if type(call.operation).__name__ != "ConvertToTensor":
        return False
    before, after = call.inputs[0], call.outputs[0]
    return before.dtype == after.dtype or (is_float(before) and is_float(after))


def _trace(call: Call) -> list[keras.KerasTensor]:
    """Runs the layer's `call`, with the masks that Keras would pass in and put on its outputs."""
    layer = call.operation
    bound = inspect.signature(layer.call).bind(*call.args, **call.kwargs)
    tensors = {name: value for name, value in bound.arguments.items() if symbolic_in(value)}
    for name, value in tensors.items():
        slot = "mask" if len(tensors) == 1 else f"{name}_mask"
        if slot in bound.signature.parameters and slot not in tensors:
            bound.arguments[slot] = tree.map_structure(symbolic_mask, value)
    with recording_raw_ops():
        outputs = layer.call(*bound.args, **bound.kwargs)
    flat = symbolic_in(outputs)
    if len(flat) != len(call.outputs):
        raise ValueError("its outputs are not all made from its inputs")
    first = next(iter(bound.arguments.values()))
    unmasked = any(symbolic_mask(tensor) is None for tensor in flat)
    if layer.supports_masking and unmasked and isinstance(first, keras.KerasTensor):
        return symbolic_in(_OutputMask(layer)(first, outputs))
    return flat


class _OutputMask(keras.Layer):
    """Gives a container's outputs the mask that the container itself would."""

    def __init__(self, container: keras.Layer) -> None:
        super().__init__(name=container.name, autocast=False)
        self._compute_mask = container.compute_mask

    def call(self, inputs: Tensor, outputs: Any) -> Any:
        return outputs

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Any:
        return self._compute_mask(inputs, previous_mask)

    def compute_output_spec(self, inputs: Tensor, outputs: Any) -> Any:
        return tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), outputs)


def _operations_in(operation: keras.Operation) -> list[keras.Operation]:
    """The layers inside, and the bare ops of functional models among them."""
    layers = nested_layers(operation) if isinstance(operation, keras.Layer) else [operation]
    return [*layers, *(inner for layer in layers for inner in getattr(layer, "operations", ()))]


def _needed(calls: list[Call], outputs: list[keras.KerasTensor]) -> list[Call]:
    """Leaves out what only other outputs need, and attention scores that nothing reads."""
    wanted, kept = set(map(id, outputs)), []
    for call in reversed(calls):
        first, *others = (id(tensor) in wanted for tensor in call.outputs)
        if not (first or any(others)):
            continue
        ours = hasattr(call.operation, "start_decoding")
        if ours and call.kwargs.get(_SCORES) and not any(others):
            kwargs = {**call.kwargs, _SCORES: False}
            call = dataclasses.replace(call, kwargs=kwargs, outputs=call.outputs[:1])
        wanted.update(map(id, call.inputs))
        kept.append(call)
    return kept[::-1]
