"""The position-wise feed-forward network."""

from collections.abc import Callable
from typing import Any

import keras

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_positive, check_rates
from keras_transformer.layers.base import (
    BaseLayer,
    Dropout,
    Option,
    per_position,
    register,
    sequence_width,
)
from keras_transformer.layers.projection import Projection
from keras_transformer.layers.protocol import Decoding, LayerStep

Activation = str | Callable[[Tensor], Tensor]

_GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}


def _gelu_tanh(inputs: Tensor) -> Tensor:
    return keras.activations.gelu(inputs, approximate=True)


def resolve_activation(activation: Activation) -> tuple[Callable[[Tensor], Tensor], bool]:
    """The function, and whether it gates a second projection."""
    if callable(activation):
        return activation, False
    name = _GATED.get(activation, activation)
    try:
        function = _gelu_tanh if name == "gelu_tanh" else keras.activations.get(name)
    except ValueError:
        raise InputError(
            f"`activation` must be a Keras activation, 'gelu_tanh' or one of {', '.join(_GATED)}. "
            f"Received: {activation!r}"
        ) from None
    return function, activation in _GATED


def deserialize_activation(activation: Activation | dict[str, Any]) -> Activation:
    """Keras stores a user's function in a config as a dict."""
    if isinstance(activation, dict):
        return keras.saving.deserialize_keras_object(activation)
    return activation


@register
class FeedForward(BaseLayer):
    """activation(x W1 + b1) W2 + b2, at each position.

    Args:
        ff_dim: Width of the hidden layer.
        activation: A Keras activation or its name; `"gelu_tanh"` for GELU's tanh form; or a gated
            unit (Shazeer, 2020): `"swiglu"`, `"geglu"`, `"geglu_tanh"` or `"reglu"`.
        dropout: Rate on the hidden layer.
        use_bias: Whether the projections have biases.
        kernel_initializer, bias_initializer, kernel_regularizer, bias_regularizer,
            kernel_constraint, bias_constraint: For each projection.

    Takes and returns `[batch, time, width]`, or with further axes, and passes the mask on.
    """

    def __init__(
        self,
        ff_dim: int,
        activation: Activation = "relu",
        dropout: float = 0.0,
        *,
        use_bias: bool = True,
        kernel_initializer: Option = "glorot_uniform",
        bias_initializer: Option = "zeros",
        kernel_regularizer: Option = None,
        bias_regularizer: Option = None,
        kernel_constraint: Option = None,
        bias_constraint: Option = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_positive(ff_dim=ff_dim)
        check_rates(dropout=dropout)
        self.ff_dim = ff_dim
        self.activation = deserialize_activation(activation)
        self.use_bias = use_bias
        self._keep_options(locals())
        self._activate, self._gated = resolve_activation(self.activation)
        self.dropout = Dropout(dropout, **self._child("dropout"))

    def build(self, inputs_shape: Shape) -> None:
        width = sequence_width("inputs", inputs_shape, further_axes=True)

        def dense(name: str, inputs: int, units: int) -> Projection:
            options = {"use_bias": self.use_bias, **self._options(), **self._child(name)}
            return Projection.between([inputs], [units], **options)

        self.inner_dense = dense("inner", width, self.ff_dim)
        if self._gated:
            self.gate_dense = dense("gate", width, self.ff_dim)
        self.output_dense = dense("output", self.ff_dim, width)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        sequence_width("inputs", inputs.shape, self.output_dense.units, further_axes=True)
        return per_position(self._as_function(training), inputs)

    def start_decoding(self, decoding: Decoding, inputs: Tensor) -> tuple[LayerStep, Any]:
        network = self._as_function()  # Its weights are prepared once, and not in each step.
        step = decoding.takes_spans(lambda span, cache, inputs: (per_position(network, inputs), ()))
        return step, ()

    def _as_function(self, training: bool | None = False) -> Callable[[Tensor], Tensor]:
        """The network as a function of `[rows, width]`."""
        inner, output = self.inner_dense.as_function(), self.output_dense.as_function()
        gate = self.gate_dense.as_function() if self._gated else None

        def network(rows: Tensor) -> Tensor:
            x = inner(rows)
            hidden = self._activate(x) if gate is None else self._activate(gate(rows)) * x
            return output(self.dropout(hidden, training=training))

        return network

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape
