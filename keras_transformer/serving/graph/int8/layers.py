"""Has any Keras model use int8 weights while it is traced.

`Dense`, `EinsumDense` and embeddings, ours and Keras's, multiply and look up in int8. Any other
code that reads a stored weight is given it in float32 again. So no graph holds the original.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from keras.layers import Dense, EinsumDense, Embedding, ReversibleEmbedding

from keras_transformer.backend.packed import Packed, packed
from keras_transformer.backend.tensors import is_float, nested_layers
from keras_transformer.errors import ExportError
from keras_transformer.layers.base import per_position
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.serving.graph.int8.matrix import Int8Matrix

_LEAST_WIDTH = 16  # Fewer numbers under one scale save little, and may be features of any size.
_LEAST_SIZE = 4096  # Of a weight that no known layer multiplies by.
_ADAPTER = ("lora_kernel_a", "lora_kernel_b", "lora_embeddings_a", "lora_embeddings_b")


class Int8Weights:
    """A model's large weights, rounded.

    Args:
        seen: Some rows that a layer multiplies by its matrix, by the layer's `id`.

    Attributes:
        variables: All that an export must store: the int8 matrices, and the other weights.
    """

    def __init__(self, model: keras.Model, seen: Mapping[int, np.ndarray]) -> None:
        self._layers: list[tuple[keras.Layer, keras.Variable]] = []
        self._stand_ins: dict[int, Any] = {}  # By the `id` of the weight.
        self._weights, self._seen = model.weights, seen
        for layer in nested_layers(model):
            self._add_layer(layer)
        for weight in self._weights:
            if id(weight) not in self._stand_ins and _is_large(weight):
                self._stand_ins[id(weight)] = _StandIn(weight, weight, len(weight.shape) - 1)
        matrices = [x.matrix for x in self._stand_ins.values() if isinstance(x, _StandIn)]
        self.variables = [
            *(weight for weight in self._weights if id(weight) not in self._stand_ins),
            *(variable for matrix in matrices for variable in matrix.variables),
        ]

    def _add_layer(self, layer: keras.Layer) -> None:
        if (inputs := _input_axes(layer)) is None:
            return
        name = "kernel" if inputs else "embeddings"
        value = weight = getattr(layer, name)
        if adapter := [getattr(layer, x) for x in _ADAPTER if hasattr(layer, x)]:
            weight = next(w for w in layer.weights if w.name == name)  # `value` holds both.
        width = math.prod(value.shape[:inputs] if inputs else value.shape[1:])
        if not isinstance(weight, keras.Variable) or width < _LEAST_WIDTH:
            return
        if id(weight) not in self._stand_ins:
            seen = self._seen.get(id(layer))
            self._stand_ins[id(weight)] = stand_in = _StandIn(weight, value, inputs, seen)
            stand_in.packed = stand_in.matrix
        self._stand_ins |= {id(factor): tf.zeros(factor.shape, factor.dtype) for factor in adapter}
        self._layers.append((layer, weight))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            scope = stack.enter_context(keras.StatelessScope(initialize_variables=False))
            for weight in self._weights:  # Its constructor would widen them, into constants.
                if id(weight) in self._stand_ins:
                    scope.add_update((weight, self._stand_ins[id(weight)]))
            for layer, weight in self._layers:
                if (call := _CALLS.get(type(layer).call)) and "call" not in vars(layer):
                    vars(layer)["call"] = _or_its_own(call, layer, weight)
                    stack.callback(vars(layer).pop, "call")
            yield


class _StandIn:
    """In a weight's place. Whatever takes it for a tensor gets it widened.

    The first `inputs` axes of a kernel are those that a product sums over. A table has none.
    """

    packed: Packed | None = None  # Its matrix, if that is laid out as its layer uses it.

    def __init__(self, weight: keras.Variable, value: Any, inputs: int, seen: Any = None) -> None:
        self.shape, self.dtype, self._inputs = weight.shape, tf.as_dtype(weight.dtype), inputs
        array = ops.convert_to_numpy(value).astype("float32")
        if not np.isfinite(array).all():
            raise ExportError(f"The weights '{weight.path}' hold NaN or an infinity.")
        matrix = array.reshape(math.prod(array.shape[:inputs]), -1) if inputs else array.T
        self.matrix = Int8Matrix(matrix, not inputs, seen)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        whole = self.matrix.read().whole()
        whole = tf.reshape(whole, self.shape) if self._inputs else tf.transpose(whole)
        return tf.cast(whole, self.dtype)

    def __getitem__(self, index: Any) -> tf.Tensor:
        return tf.convert_to_tensor(self)[index]


def _is_large(weight: keras.Variable) -> bool:
    size, shape = math.prod(weight.shape), weight.shape
    return is_float(weight) and size >= _LEAST_SIZE and size // shape[-1] >= _LEAST_WIDTH


def _input_axes(layer: keras.Layer) -> int | None:
    """Of the layer's matrix, if it has a known use: how many axes a product sums over."""
    if not layer.built:
        return None
    if isinstance(layer, TokenEmbedding | Embedding):
        return 0
    if type(layer).call is EinsumDense.call:
        # Only an equation that is a plain product, such as "abc,cde->abde" or "abcd,cde->abe".
        found = re.fullmatch(r"(.*?)(\w+),\2(\w+)->\1\3", layer.equation)
        return found and len(found[2])
    return 1 if type(layer).call is Dense.call else None


# What the `call` of Keras's layers computes.


def _or_its_own(call: Callable[..., tf.Tensor], layer: Any, weight: Any) -> Callable[..., Any]:
    own = layer.call

    @functools.wraps(own)
    def either(inputs: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        matrix = packed(weight)
        if matrix is None or not isinstance(inputs, tf.Tensor):  # It may be sparse, or ragged.
            return own(inputs, *args, **kwargs)
        return call(layer, matrix, inputs, *args, **kwargs)

    return either


def _dense(layer: Any, matrix: Packed, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
    inputs = tf.cast(inputs, layer.compute_dtype)
    return layer.activation(per_position(matrix.product(layer.bias), inputs))


def _einsum_dense(layer: Any, matrix: Packed, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
    axes, shape = _input_axes(layer), layer.kernel.shape
    assert axes
    rows = tf.reshape(tf.cast(inputs, layer.compute_dtype), (-1, math.prod(shape[:axes])))
    outputs = ops.reshape(matrix.product()(rows), (*ops.shape(inputs)[:-axes], *shape[axes:]))
    return layer.activation(outputs if layer.bias is None else ops.add(outputs, layer.bias))


def _embedding(layer: Any, matrix: Packed, ids: tf.Tensor) -> tf.Tensor:
    rows = matrix.take(ids if ids.dtype == tf.int64 else tf.cast(ids, tf.int32))
    return tf.cast(rows, layer.compute_dtype)


def _reversible(layer: Any, matrix: Packed, inputs: tf.Tensor, reverse: bool = False) -> tf.Tensor:
    if not reverse:
        outputs = _embedding(layer, matrix, inputs)
        outputs._keras_mask = Embedding.compute_mask(layer, inputs)  # Its `call` does so too.
        return outputs
    if not layer.tie_weights or layer.logit_soft_cap is not None:
        return ReversibleEmbedding.call(layer, inputs, reverse)
    return per_position(matrix.product(), tf.cast(inputs, layer.reverse_dtype or inputs.dtype))


_CALLS: dict[Any, Callable[..., tf.Tensor]] = {
    Dense.call: _dense,
    EinsumDense.call: _einsum_dense,
    Embedding.call: _embedding,
    ReversibleEmbedding.call: _reversible,
}
