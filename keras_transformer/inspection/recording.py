"""Replays a model's graph, and asks each attention layer on the way for its weights."""

import inspect
import warnings

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Tensor, nested_layers
from keras_transformer.decoding.replay.graph import Call, Graph, Values, replay
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock

KINDS = ("encoder", "decoder", "cross")

_ATTENTION = (MultiHeadAttention, keras.layers.MultiHeadAttention)
_SWITCH = "return_attention_scores"


def record_weights(
    graph: Graph, source: dict[str, Tensor], target: Tensor
) -> dict[str, list[np.ndarray]]:
    """For a batch of one: each kind's `[heads, queries, keys]`, in running order."""
    recorder = _Recorder(graph)
    inputs = {id(tensor): source[name] for name, tensor in graph.source_inputs.items()}
    inputs[id(graph.target)] = ops.cast(target, graph.target.dtype)
    replay([*graph.source_calls, *graph.target_calls], inputs, recorder.run)
    return recorder.weights


class _Recorder:
    def __init__(self, graph: Graph) -> None:
        self.weights: dict[str, list[np.ndarray]] = {kind: [] for kind in KINDS}
        outputs = [tensor for call in graph.target_calls for tensor in call.outputs]
        self._target_side = set(map(id, [graph.target, *outputs]))

    def run(self, call: Call, values: Values) -> None:
        if not _gives_weights(call.operation):
            _warn_if_attention_is_hidden(call.operation)
            call.run(values)
            return
        bound = _bind(call.operation, *call.bind(values))
        wanted_by_graph = bound.arguments.get(_SWITCH)
        bound.arguments[_SWITCH] = True
        outputs, scores = call.operation(*bound.args, **bound.kwargs)
        call.record((outputs, scores) if wanted_by_graph else outputs, values)
        for queries, keys, weights in _attentions(call, scores):
            as_array = ops.convert_to_numpy(ops.cast(weights[0], "float32"))
            self.weights[self._kind(queries, keys)].append(as_array)

    def _kind(self, queries: keras.KerasTensor, keys: keras.KerasTensor) -> str:
        if id(keys) in self._target_side:
            return "decoder"
        return "cross" if id(queries) in self._target_side else "encoder"


def _gives_weights(layer: keras.Operation) -> bool:
    known = isinstance(layer, (*_ATTENTION, EncoderBlock, DecoderBlock))
    return known and _SWITCH in inspect.signature(layer.call).parameters


def _bind(layer: keras.Layer, args: tuple, kwargs: dict) -> inspect.BoundArguments:
    return inspect.signature(layer.call).bind(*args, **kwargs)


def _attentions(call: Call, scores: Tensor | dict[str, Tensor]) -> list[tuple[Tensor, ...]]:
    """The symbolic queries and keys of each attention in the call, and its weights."""
    queries, *others = _bind(call.operation, call.args, call.kwargs).arguments.values()
    if not isinstance(scores, dict):
        return [(queries, others[0], scores)]
    return [
        (queries, others[0] if name == "cross_attention" else queries, weights)
        for name, weights in scores.items()
    ]


def _warn_if_attention_is_hidden(operation: keras.Operation) -> None:
    inside = nested_layers(operation) if isinstance(operation, keras.Layer) else ()
    if any(isinstance(layer, _ATTENTION) for layer in inside):
        warnings.warn(
            f"The attention inside '{operation.name}' is left out of the maps. "
            "To see it, call its blocks directly in the model's graph.",
            stacklevel=2,
        )
