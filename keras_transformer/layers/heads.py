"""The way into attention's heads, and out of them. Heads are `[batch, heads, time, dim]`."""

from typing import Any

from keras import ops

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError, check_positive
from keras_transformer.layers.axes import as_integers
from keras_transformer.layers.base import as_positions, as_rows
from keras_transformer.layers.positions import rotate


def head_width(width: int, num_heads: int, key_dim: int | None, rotary: bool) -> int:
    if key_dim is None and width % num_heads:
        raise InputError(
            f"num_heads={num_heads} does not divide the width {width}. "
            "Change either, or set `key_dim`."
        )
    key_dim = key_dim or width // num_heads
    if rotary and key_dim % 2:
        raise InputError(f"Rotary positions need an even `key_dim`. Received: {key_dim}")
    return key_dim


def output_features(output_shape: Any, output_dim: int | None) -> tuple[int, ...] | None:
    if output_shape and output_dim:
        raise InputError("Give `output_shape` or `output_dim`, not both.")
    check_positive(output_dim=output_dim)
    features = as_integers("output_shape", output_shape or output_dim)
    for size in features or ():
        check_positive(output_shape=size)
    return features


class Heads:
    """The projections of a `MultiHeadAttention`, as functions.

    A search makes them once, so none of its steps adds up a LoRA kernel or prepares an int8 one.
    Given the `batch` size, they also add the penalties of an `activity_regularizer`.
    """

    def __init__(self, layer: Any, batch: Any = None) -> None:
        self._layer, self._batch = layer, batch
        dense = (layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense)
        self._query, self._key, self._value, self._output = (x.as_function() for x in dense)
        self._gate = layer.gate_dense.as_function() if layer.use_gate else None
        self._norms = (layer.query_norm, layer.key_norm) if layer.qk_norm else (None, None)
        self.groups, self.dtype = layer.num_key_value_heads or layer.num_heads, layer.compute_dtype
        self.key_dim, self.value_dim = (x.units // self.groups for x in dense[1:3])
        self._scale = self.key_dim**-0.5 if layer.scale is None else layer.scale

    def split(
        self, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, key_positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Three products: joining them into one saves only 2% of a training step.
        return self.queries(query, positions), self.keys(key, key_positions), self.values(value)

    def queries(self, query: Tensor, positions: Tensor) -> Tensor:
        """Already scaled."""
        heads = self._split(self._query(as_rows(query)), query, self._layer.num_heads)
        return self._placed(heads, self._norms[0], positions) * self._scale

    def keys(self, key: Tensor, positions: Tensor) -> Tensor:
        heads = self._split(self._key(as_rows(key)), key, self.groups)
        return self._placed(heads, self._norms[1], positions)

    def values(self, value: Tensor) -> Tensor:
        return self._split(self._value(as_rows(value)), value, self.groups)

    def joined(self, heads: Tensor, query: Tensor) -> Tensor:
        """Concat(head_1, ..., head_h) W^O, with the positions of `query`."""
        by_position = heads if query.shape[1] == 1 else ops.swapaxes(heads, -3, -2)
        rows = ops.reshape(by_position, (-1, self._layer.num_heads * self.value_dim))
        if self._gate:
            rows = rows * self._regularized(ops.sigmoid(self._gate(as_rows(query))))
        outputs = self._regularized(self._output(rows))
        return as_positions(outputs, query, *self._layer.output_features or ())

    def _split(self, rows: Tensor, inputs: Tensor, count: int) -> Tensor:
        rows, dim = self._regularized(rows), rows.shape[-1] // count
        if inputs.shape[1] == 1:  # A step of a search, where each op counts.
            return ops.reshape(rows, (-1, count, 1, dim))
        return ops.swapaxes(as_positions(rows, inputs, count, dim), 1, 2)

    def _placed(self, heads: Tensor, norm: Any, positions: Tensor) -> Tensor:
        heads, base = heads if norm is None else norm(heads), self._layer.rotary_base
        return rotate(heads, positions, base) if base else heads

    def _regularized(self, rows: Tensor) -> Tensor:
        if self._batch is not None and (regularizer := self._layer.projection_regularizer):
            penalty = regularizer(ops.cast(rows, "float32"))
            self._layer.add_loss(ops.divide_no_nan(penalty, ops.cast(self._batch, penalty.dtype)))
        return rows
