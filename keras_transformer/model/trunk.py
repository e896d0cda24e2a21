"""Finds out whether a graph may take the shorter training step, and cuts it for that."""

import keras

from keras_transformer.backend.tensors import nested_layers
from keras_transformer.decoding.replay.graph import Call, Graph
from keras_transformer.layers.embedding import PositionalEmbedding, TokenEmbedding

# Known to treat each row alone, and to add no loss.
_STOCK = (keras.layers.Dropout, keras.layers.LayerNormalization, keras.layers.Dense)


def tied_trunk(model: keras.Model, graph: Graph) -> tuple[keras.Model, TokenEmbedding] | None:
    """The model up to its tied projection, and that layer; None if the graph is not that plain."""
    calls = graph.source_calls + graph.target_calls
    if len(graph.target_calls) < 2 or not all(map(_is_plain, calls)):
        return None
    head = graph.target_calls[-2]  # The last one only carries the tokenizers.
    tied = type(head.operation) in (TokenEmbedding, PositionalEmbedding) and head.kwargs["reverse"]
    if not tied or any(weight.regularizer for weight in model.weights):
        return None
    return keras.Model(model.input, head.inputs[0], name="trunk"), head.operation


def _is_plain(call: Call) -> bool:
    if not isinstance(call.operation, keras.Layer):  # Keras records the making of masks as ops.
        return all(output.dtype == "bool" for output in call.outputs)
    return all(
        (type(layer) in _STOCK or type(layer).__module__.startswith("keras_transformer."))
        and layer.dtype_policy.name == "float32"
        and layer.activity_regularizer is None
        for layer in nested_layers(call.operation)
    )
