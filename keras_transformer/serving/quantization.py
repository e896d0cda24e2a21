"""The weights that an export stores: the model's own, or in int8."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_transformer.backend.tensors import nested_layers
from keras_transformer.errors import InputError
from keras_transformer.layers.lora import merged_lora


def check_quantization(model: keras.Model, quantization: str | None, xla: bool = False) -> None:
    """Refuses what cannot work, before any time is spent on it."""
    if quantization is None:
        return
    if quantization != "int8":
        raise InputError(
            f"A SavedModel's `quantization` must be 'int8' or None. Received: {quantization!r}"
        )
    if xla:
        raise InputError("XLA cannot compile the int8 product. Choose `xla` or `quantization`.")
    for layer in nested_layers(model):
        if layer.quantization_mode:
            raise InputError(
                f"'{layer.path or layer.name}' is already quantized, by Keras. Export the float "
                "model with `quantization`, or this one without."
            )
    from keras_transformer.serving.graph.int8.matrix import require_the_op

    require_the_op()


@contextlib.contextmanager
def stored_weights(model: keras.Model, quantization: str | None) -> Iterator[list[Any]]:
    """Gives the variables to save. What is traced within it uses those, with any LoRA merged.

    It takes any Keras model, and leaves it as it was.
    """
    with merged_lora(model):
        if quantization is None:
            yield [weight.value for weight in model.weights]
            return
        from keras_transformer.serving.graph.int8.layers import Int8Weights

        weights = Int8Weights(model)
        with weights.in_use():
            yield [variable.value for variable in weights.variables]
