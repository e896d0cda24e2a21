"""What differs between Keras's backends, and what its public interface cannot answer."""

from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_transformer.errors import InputError

Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]

NAME: str = keras.backend.backend()
HIDDEN = -1e9  # Added to float32 attention scores; in float16 it would overflow.
# The type of a search's tokens and counts. TensorFlow does its arithmetic on int32 on the host,
# which would then wait for a GPU many times in each step. JAX has no int64.
INDEX = "int64" if NAME == "tensorflow" else "int32"

# Code outside `backend/` asks for the difference that it depends on, not for the backend's name.
HAS_DYNAMIC_GRAPHS = NAME == "tensorflow"  # One trace serves any shape, and can cut up its batch.
HAS_GRAPH_RANDOMNESS = NAME == "tensorflow"  # A traced function can draw `fresh_seeds`.
HAS_TF_DATA = NAME == "tensorflow"  # Batches are fed by `tf.data`.
HAS_TF_DISTRIBUTE = NAME == "tensorflow"  # `fit` runs our own steps, under a strategy or none.
HAS_TF_SUMMARY = NAME == "tensorflow"  # TensorBoard's events can be written.
DONATES_BUFFERS = NAME == "jax"  # A step uses up its variables' buffers, so none may be shared.


def has_fused_attention(dtype: Any) -> bool:
    """On TensorFlow, `dot_product_attention` is plain products. JAX's cannot be compiled for
    float16 on a CPU.
    """
    if NAME == "jax" and keras.backend.standardize_dtype(dtype) == "float16":
        return not keras.distribution.list_devices()[0].startswith("cpu")
    return NAME != "tensorflow"


def require_tensorflow(what: str, cure: str = "") -> None:
    """Refuses `what`, such as "Exporting", on any other backend."""
    if NAME != "tensorflow":
        raise InputError(f"{what} needs the TensorFlow backend, not {NAME}. {cure}".strip())


def concrete_values(tensor: Tensor) -> np.ndarray | None:
    """The tensor's values, or None while it is symbolic or being traced."""
    if isinstance(tensor, keras.KerasTensor) or is_traced(tensor):
        return None
    return keras.ops.convert_to_numpy(tensor)


def is_traced(tensor: Tensor) -> bool:
    """Whether this is a placeholder inside a function that the backend is compiling."""
    if NAME == "tensorflow":
        import tensorflow as tf

        return bool(tf.is_symbolic_tensor(tensor))
    if NAME == "jax":
        import jax

        return isinstance(tensor, jax.core.Tracer)
    if NAME == "torch":
        import torch

        return getattr(tensor, "is_meta", False) or torch.compiler.is_compiling()
    return False


def nested_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all inside it. Keras has no public list of these."""
    return layer._flatten_layers()


def is_float(tensor: Tensor) -> bool:
    return bool(keras.backend.is_float_dtype(tensor.dtype))


def is_ragged(argument: Any) -> bool:
    if isinstance(argument, keras.KerasTensor):
        return argument.ragged
    return hasattr(argument, "row_splits")


def fresh_seeds(count: Tensor) -> Tensor:
    """`[count]` int32 seeds that a TensorFlow graph draws anew each time that it runs."""
    import tensorflow as tf

    return tf.random.uniform([count], maxval=tf.int32.max, dtype=tf.int32)


def reseed_dropout(seed: int) -> None:
    """On PyTorch, dropout draws from the global generator, which no checkpoint holds."""
    if NAME == "torch":
        import torch

        torch.manual_seed(seed)


def library_of(array: Tensor) -> Any:
    """NumPy or `keras.ops`, whose functions have the same names. By custom it is called `xp`."""
    return np if isinstance(array, np.ndarray) else ops
