"""A way to shorten the wait for the first call of a large TensorFlow graph."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context  # The public switch for Grappler is global.

Function = Callable[..., Any]


def in_xla() -> bool:
    """Whether the function that is being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def traced_once(by_shape: bool = False) -> Callable[[Function], Function]:
    """Makes a function one op in its callers' graphs. `by_shape` lets it know its shapes."""
    return tf.function(
        autograph=False, reduce_retracing=not by_shape, experimental_attributes={"_noinline": True}
    )


def without_grappler(function: Function) -> Function:
    """The graphs that `function` calls run as they were traced. No other thread is affected."""
    runtime = context.context()
    config = runtime.config
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = context.FunctionCallOptions(config_proto=config)

    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        earlier, runtime.function_call_options = runtime.function_call_options, options
        try:
            return function(*arguments)
        finally:
            runtime.function_call_options = earlier

    return wrapped
