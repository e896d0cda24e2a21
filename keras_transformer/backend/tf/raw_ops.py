"""TensorFlow's own ops as calls in a Keras graph.

An op that cannot convert its arguments offers them to each registered dispatcher. Ours answers
only inside `recording`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

_recording = contextvars.ContextVar("recording_raw_ops", default=False)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    token = _recording.set(True)
    try:
        yield
    finally:
        _recording.reset(token)


class _RawOp(keras.Operation):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name=f"tf.{function.__name__}")
        self._function = function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        def dense(item: Any) -> Any:  # Keras takes a product with a constant to be sparse.
            is_symbolic = isinstance(item, keras.KerasTensor)
            return keras.KerasTensor(item.shape, item.dtype) if is_symbolic else item

        args, kwargs = keras.tree.map_structure(dense, (args, kwargs))
        return super().compute_output_spec(*args, **kwargs)


class _Dispatcher(tf.__internal__.dispatch.GlobalOpDispatcher):
    def handle(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        flat = keras.tree.flatten((args, kwargs)) if _recording.get() else ()
        if any(isinstance(item, keras.KerasTensor) for item in flat):
            return _RawOp(op)(*args, **kwargs)
        return self.NOT_SUPPORTED


_Dispatcher().register()
