"""Loads a model that has just been saved, to say now what would otherwise show much later.

Keras rebuilds nested models and users' layers from their configs, and writes without complaint a
file from which that fails, or gives another model.
"""

import collections
import contextlib
import json
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras

from keras_transformer.backend.tensors import nested_layers
from keras_transformer.errors import InputError, cause

# For each model: its count of weights when it was checked, and what was lost.
_checked: weakref.WeakKeyDictionary[Any, tuple[int, str | None]] = weakref.WeakKeyDictionary()


def check_configs(model: keras.Model) -> None:
    """Keras would find this out only after it has begun to write."""
    for layer in filter(_may_be_lost, model.layers):
        try:
            layer.get_config()
        except NotImplementedError as error:
            raise InputError(
                f"Keras cannot save '{layer.name}' ({type(layer).__name__}): it, or a class in it, "
                "needs a `get_config` that returns the arguments of `__init__`. Nothing was "
                "written. `save_weights` and `kt.export` work without one."
            ) from error


def warn_of_losses(model: Any, path: Any) -> None:
    """A model is checked once, and a flat graph of our layers and Keras's not at all."""
    if not any(map(_may_be_lost, model.layers)):
        return
    if _checked.get(model, (None,))[0] != len(model.weights):
        loss = _loss(model, path)
        _checked[model] = len(model.weights), loss and (_sharing(model) or loss)
    if loss := _checked[model][1]:
        warnings.warn(
            f"The weights are saved, but Keras will not load this model back whole: {loss}",
            stacklevel=3,
        )


def _may_be_lost(layer: keras.Layer) -> bool:
    package = type(layer).__module__.partition(".")[0]
    return isinstance(layer, keras.Model) or package not in ("keras", "keras_transformer")


def _loss(model: Any, path: Any) -> str | None:
    try:
        loaded = _load_aside(path)
    except Exception as error:  # A layer may fail to be rebuilt in any way.
        return (
            f"loading fails ({root_cause(error)}). Each class of yours in the graph needs "
            "`@keras.saving.register_keras_serializable()`, and `**kwargs` that it passes on to "
            "`super().__init__`."
        )
    if len(loaded.weights) > len(model.weights):
        return "a weight that is shared comes back as several."
    with contextlib.suppress(Exception):  # Not every graph can take random input.
        if not model.replay.agrees_with(loaded.replay):
            return (
                "the loaded model gives other outputs. `get_config` must return every argument "
                "of a layer; what is changed after `__init__` is not kept."
            )
    return None


def _sharing(model: keras.Model) -> str | None:
    """The likeliest cause of a loss: Keras can wire a layer wrongly that two parts share."""
    parts = collections.Counter(inner for layer in model.layers for inner in nested_layers(layer))
    if shared := [layer.name for layer, count in parts.items() if count > 1 and layer.weights]:
        return (
            f"layer '{shared[0]}' is shared between nested parts. Call it only in the outer graph, "
            "or only inside one subclassed model."
        )
    return None


def _load_aside(path: Any) -> Any:
    """In a thread, which has no distribution strategy or custom objects, as a new process."""
    state = random.getstate()  # New layers draw their seeds from this.
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(keras.saving.load_model, path, compile=False).result()
    finally:
        random.setstate(state)


def root_cause(error: BaseException) -> str:
    """Why loading failed. Keras wraps that in errors that quote the model's whole config."""
    while error.__context__ is not None and not isinstance(error, InputError):
        if "could not be deserialized properly" not in str(error):
            break
        error = error.__context__
    if isinstance(error, RecursionError):
        return "its JSON is nested too deeply."
    if isinstance(error, json.JSONDecodeError):
        return f"its JSON is damaged: {error}"
    if isinstance(error, KeyError):
        return f"a part of it is missing: {cause(error)}"
    # Of a layer that refuses its config, Keras quotes that first, and the reason last.
    return cause(str(error).split("Full object config")[0].split("encountered")[-1].lstrip(": "))
