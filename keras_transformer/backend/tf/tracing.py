"""A way to shorten the wait for the first call of a large TensorFlow graph."""

import functools
from collections.abc import Callable
from typing import Any

from tensorflow.python.eager import context  # The public switch for Grappler is global.

Function = Callable[..., Any]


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
