"""Gives a subclassed or Sequential model the symbolic inputs and outputs of a functional one.

Keras remembers the shapes that such a model was first called on, but not their dtypes.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.errors import InputError, cause
from keras_transformer.model.wiring import Choice

_STEPS = ("train_step", "test_step", "compute_loss", "compute_metrics")
_TRIAL_SIZE = 2  # Of the batch, and of any axis whose size is not known.


def graph_of(model: keras.Model, source: Choice = None, target: Choice = None) -> tuple[Any, Any]:
    """The inputs and outputs of a functional model, or of a symbolic call to any other."""
    if isinstance(model, keras.Sequential):
        ids = _free(_as_called(target if isinstance(target, str) else "target"))
        return ids, model(ids)
    if getattr(model, "inputs", None):
        return model.input, model.output
    parameters = inspect.signature(model.call).parameters.values()
    required = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    names = [name for name in required if name != "training"]
    mode = {"training": False} if "training" in required else {}  # `fit` puts its own in.

    def call(inputs: Any) -> Any:
        return model(*inputs, **mode) if len(names) > 1 else model(inputs, **mode)

    was_built, shapes = model.built, (model.get_build_config() or {}).get("input_shape")
    if len(names) > 1:  # Keras has kept the first one's shape, at most.
        called = [_as_called(names[0], shapes), *map(_as_called, names[1:])]
    else:
        called = _like(shapes) if shapes else _inputs_that_work(model, source, target, mode)

    def final(one: keras.KerasTensor) -> keras.KerasTensor:
        floats = _as_floats(call, called, one) if was_built and one.dtype == "int32" else None
        return _free(one) if floats is None else floats

    inputs = tree.map_structure(final, called)
    return inputs, call(inputs)


def own_steps(model: keras.Model) -> dict[str, str]:
    """Those methods behind `fit` that the user has written, each with its class's name."""
    owners = {name: getattr(model, name).__module__.partition(".")[0] for name in _STEPS}
    own = [name for name in _STEPS if owners[name] not in ("keras", "keras_transformer")]
    return dict.fromkeys(own, type(model).__name__)


def _as_called(name: str, shape: Any = None) -> keras.KerasTensor:
    """Ids, unless the shape or the name says otherwise."""
    shape = shape or (None, None)
    dtype = "float32" if len(shape) > 2 else "bool" if "mask" in name else "int32"
    return keras.KerasTensor((None, *shape[1:]), dtype, name=name)


def _free(called: keras.KerasTensor, dtype: str | None = None) -> keras.KerasTensor:
    """An input of any length."""
    shape = (None, *called.shape[2:])[: len(called.shape) - 1]
    return keras.Input(shape, dtype=dtype or called.dtype, name=called.name)


def _like(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {name: _as_called(name, shape) for name, shape in shapes.items()}
    if isinstance(shapes[0], list | tuple):
        return tuple(_as_called(f"input_{at}", shape) for at, shape in enumerate(shapes))
    return _as_called("target", shapes)


def _as_floats(call: Callable[[Any], Any], called: Any, one: keras.KerasTensor) -> Any:
    """`one` as a float input, if its fractions change the output. Those of ids do not."""

    def output(values: np.ndarray) -> np.ndarray:
        def example(x: keras.KerasTensor) -> Any:
            return ops.array(values, "float32") if x is one else ops.ones(_sizes(x), x.dtype)

        with keras.StatelessScope():  # Dropout then draws the same both times.
            parts = tree.flatten(call(tree.map_structure(example, called)))
        return np.concatenate([ops.convert_to_numpy(ops.cast(x, "float32")).ravel() for x in parts])

    values = np.random.default_rng(0).uniform(1, 1.9, _sizes(one))
    try:
        if np.allclose(output(values), output(np.floor(values)), atol=1e-6, equal_nan=True):
            return None
    except Exception:  # The user's code may refuse floats in any way.
        return None
    with contextlib.suppress(Exception):  # A waveform may be longer, and a vector may not.
        output(np.tile(values, 2))
        return _free(one, "float32")
    return keras.Input(one.shape[1:], dtype="float32", name=one.name)


def _sizes(tensor: keras.KerasTensor) -> list[int]:
    return [size or _TRIAL_SIZE for size in tensor.shape]


def _inputs_that_work(model: keras.Model, source: Choice, target: Choice, mode: Any) -> Any:
    """For a model that has never been called: a dict of ids, a pair, or the target alone."""
    roles = {"source": source, "target": target}
    keys = [name if isinstance(name, str) else role for role, name in roles.items()]
    ids, errors = (None, None), []
    for shapes in (dict.fromkeys(keys, ids), (ids, ids), ids):
        inputs = _like(shapes)
        try:
            model.compute_output_spec(inputs, **mode)
        except Exception as error:  # The user's code may refuse them in any way.
            errors.append(cause(error))
        else:
            return inputs
    raise InputError(
        f"'{model.name}' takes neither a dict of {keys}, nor a pair of id tensors, nor one "
        f"({errors[0]}). Call it on one batch first, so that its inputs are known."
    )
