"""Lets code that mixes a backend's own ops with Keras layers run on symbolic tensors."""

import contextlib
from typing import Any

from keras_transformer.backend.tensors import NAME


def recording_raw_ops() -> contextlib.AbstractContextManager[Any]:
    """In this scope, `tf.cast(x, ...)` and its like add a call to a Keras graph, and do not fail.

    The other backends have no such hook, so there only `keras.ops` take symbolic tensors.
    """
    if NAME != "tensorflow":
        return contextlib.nullcontext()
    from keras_transformer.backend.tf import raw_ops

    return raw_ops.recording()
