"""How a model is set up while it is exported. It is left as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_transformer.backend.tensors import nested_layers
from keras_transformer.errors import InputError
from keras_transformer.layers.lora import merged_lora


@contextlib.contextmanager
def without_cudnn(model: keras.Model) -> Iterator[None]:
    """Where it sees a GPU, Keras traces an LSTM or a GRU to an op that no CPU can run."""
    with contextlib.ExitStack() as stack:
        for layer in nested_layers(model):
            if hasattr(layer, "use_cudnn"):
                stack.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
                layer.use_cudnn = False
        yield


def check_int8(model: keras.Model) -> None:
    """Refuses what cannot work, before any time is spent on it."""
    from keras_transformer.serving.graph.int8.matrix import require_the_op

    for layer in nested_layers(model):
        if layer.quantization_mode:
            raise InputError(
                f"'{layer.path or layer.name}' is already quantized, by Keras. Export the float "
                "model with `quantization`, or this one without."
            )
    require_the_op()


@contextlib.contextmanager
def stored_weights(model: keras.Model, int8: bool, seen: Any = None) -> Iterator[list[Any]]:
    """Gives the variables to save. What is traced within it uses those, with any LoRA merged."""
    with merged_lora(model):
        if not int8:
            yield [weight.value for weight in model.weights]
            return
        from keras_transformer.serving.graph.int8.layers import Int8Weights

        rounded = Int8Weights(model, seen or {})
        with rounded.in_use():
            yield [variable.value for variable in rounded.variables]
