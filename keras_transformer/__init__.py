"""The Transformer for Keras 3 and TensorFlow, from layers to TF Serving."""

from typing import TYPE_CHECKING, Any

from keras_transformer._launch import started_as_command
from keras_transformer._version import __version__ as __version__

# Importing the package registers its layers with Keras, and so imports TensorFlow. The command
# line alone puts that off, to answer `--help` at once and to set TensorFlow up first.
if TYPE_CHECKING or not started_as_command():
    from keras_transformer._api import *  # noqa: F403
    from keras_transformer._api import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        import importlib

        return getattr(importlib.import_module("keras_transformer._api"), name)
