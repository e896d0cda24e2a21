"""Rebuilds a whole model on our layers, and checks that it gives the same outputs."""

import collections
import contextlib
import copy
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend.tensors import is_float, nested_layers
from keras_transformer.errors import InputError, cause
from keras_transformer.layers.conversion import convert_layer, converted_arguments, counterparts
from keras_transformer.layers.masks import mask_of
from keras_transformer.layers.padding_probe import is_half

_TRIAL_LENGTH = 16  # Of any axis whose size the model leaves open.


def convert_model(model: keras.Model, inputs: Any = None) -> keras.Model:
    """A copy of a model, in which each layer that `convert_layer` takes is ours.

    Nested models are converted too. A warning names any attention that had to stay as it was.

    Args:
        model: A built functional or Sequential model. It is not changed.
        inputs: A batch on which the two must give equal outputs. By default, random ones with and
            without padding.
    """
    if not _has_graph(model):
        raise InputError(
            f"'{model.name}' is not a built functional or Sequential model. Build it, or use "
            "`convert_layer` on the layers of a subclassed one."
        )
    converter = _Converter(model)
    with keras.saving.custom_object_scope(
        {type(x).__name__: type(x) for x in nested_layers(model)}
    ):
        converted = converter.replacement(model)
    _check(model, converted, inputs)
    if converter.left:
        warnings.warn(f"Left as they were: {'; '.join(converter.left)}", stacklevel=2)
    return converted


def _has_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and bool(getattr(layer, "inputs", None))


class _Converter:
    """Attributes: `left`, each layer whose attention stays as it was, with the reason."""

    def __init__(self, model: keras.Model) -> None:
        self.left: list[str] = []
        self._replacements: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}  # By the `id` of each layer of ours.
        self._owners = collections.Counter(id(w) for x in _leaves(model) for w in x.weights)

    def replacement(self, operation: Any) -> Any:
        """The same one each time, so that what was shared stays shared."""
        if not isinstance(operation, keras.Layer):
            return operation
        if id(operation) not in self._replacements:
            make = self._model if _has_graph(operation) else self._layer
            self._replacements[id(operation)] = make(operation)
        return self._replacements[id(operation)]

    def _model(self, model: keras.Model) -> keras.Model:
        call = None if isinstance(model, keras.Sequential) else self._call
        compiled, model.compiled = model.compiled, False  # Keras may fail to remake a user's loss.
        try:
            clone = keras.models.clone_model(model, None, self.replacement, call)
        finally:
            model.compiled = compiled
        if compiled:
            with contextlib.suppress(NotImplementedError, TypeError, ValueError):
                clone.compile_from_config(model.get_compile_config())
        return clone

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        theirs = tuple(counterparts())
        if issubclass(type(layer), theirs):
            try:
                ours = convert_layer(layer)
            except InputError as reason:
                self.left.append(f"'{layer.name}' ({reason})")
            else:
                self._originals[id(ours)] = layer
                return ours
        elif any(isinstance(inner, theirs) for inner in nested_layers(layer)):
            self.left.append(f"'{layer.name}' (its own code calls the attention inside it)")
        return self._copy(layer)

    def _copy(self, layer: keras.Layer) -> keras.Layer:
        """One whose weights are tied to another's, or that Keras cannot remake, is shared."""
        if all(self._owners[id(weight)] == 1 for weight in layer.weights):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                return copy.deepcopy(layer)
        return layer

    def _call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if (theirs := self._originals.get(id(operation))) is None:
            return operation(*args, **kwargs)
        arguments = converted_arguments(theirs, args, kwargs)
        leading = ("query", "value") if "query" in arguments else ("inputs",)
        first = [arguments.pop(name) for name in leading]
        return operation(*first, **arguments)


def _leaves(model: keras.Model) -> list[keras.Layer]:
    found = (
        x for layer in model.layers for x in (_leaves(layer) if _has_graph(layer) else [layer])
    )
    return list({id(layer): layer for layer in found}.values())


def _check(model: keras.Model, converted: keras.Model, inputs: Any) -> None:
    whole = _sample(model) if inputs is None else tree.map_structure(_as_tensor, inputs)
    if not _agree(model, whole, converted, whole):
        raise InputError(f"The converted '{model.name}' gives other outputs than the original.")
    padded = _sample(model, "padded")
    if inputs is not None or _agree(model, padded, converted, padded):
        return
    # Keras's attention erases its inputs' masks, so from a second one on, padding is attended to.
    with contextlib.suppress(Exception):  # The graph may need its declared length.
        if _agree(model.call, _sample(model, "cut"), converted, padded):
            warnings.warn(
                f"'{model.name}' attends to its padding, and the converted model does not. For "
                "padded input it gives what the original gives without the padding.",
                stacklevel=3,
            )
            return
    raise InputError(
        f"The outputs of '{model.name}' depend on what attention computes for padding, and there "
        "ours differs. A mask is lost on the way, as by `x + y` in place of an `Add` layer. If "
        "your inputs have no padding, pass a batch of them as `inputs`."
    )


def _as_tensor(array: Any) -> Any:
    is_text = np.asarray(array).dtype.kind in "OSU" if not ops.is_tensor(array) else False
    return ops.convert_to_tensor(array, "string" if is_text else None)


def _sample(model: keras.Model, form: str = "whole") -> Any:
    """Random input. Its second half along time may be `"padded"` with zeros, or `"cut"` off."""
    rng, tables = np.random.default_rng(0), [x for x in nested_layers(model) if _is_table(x)]
    ids = max(min((len(x.weights[0].value[:64]) for x in tables), default=2), 2)

    def draw(spec: keras.KerasTensor) -> Any:
        shape = [spec.shape[0] or 2, *(size or _TRIAL_LENGTH for size in spec.shape[1:])]
        if spec.dtype == "string":
            return _as_tensor(np.full(shape, "the cat sat"))
        is_ids = not is_float(spec) or (tables and len(shape) == 2)
        array = rng.integers(1, ids, shape) if is_ids else rng.normal(size=shape)
        array = np.ones(shape) if "mask" in spec.name else array
        if form != "whole" and len(shape) in (2, 3) and (is_ids or len(shape) == 3):
            real = -(-shape[1] // 2)
            array[:, real:] = 0
            array = array[:, :real] if form == "cut" else array
        return ops.convert_to_tensor(array.astype(spec.dtype))

    declared = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return tree.map_structure(draw, declared)


def _is_table(layer: keras.Layer) -> bool:
    return [weight.name for weight in layer.weights[:1]] == ["embeddings"]


def _agree(model: Any, inputs: Any, converted: keras.Model, own_inputs: Any) -> bool:
    """Wherever the outputs are not padding."""
    try:
        expected = tree.flatten(model(inputs, training=False))
    except Exception as error:  # Any layer may refuse random input in any way.
        raise InputError(
            f"The model fails on the trial's input ({cause(error)}). Pass a batch as `inputs`."
        ) from error
    found = tree.flatten(converted(own_inputs, training=False))
    tolerance = 5e-2 if is_half(converted) else 1e-3
    return all(_close(*pair, tolerance) for pair in zip(expected, found, strict=True))


def _close(expected: Any, found: Any, tolerance: float) -> bool:
    real = mask_of(found)
    first, second = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in (expected, found))
    common = tuple(map(slice, first.shape))
    gaps = np.abs(first - second[common])
    if real is not None and tuple(real.shape) == second.shape[: len(real.shape)]:
        gaps = gaps[ops.convert_to_numpy(real)[common[: len(real.shape)]].astype(bool)]
    return bool((gaps <= tolerance * max(np.abs(first).max(initial=0), 1e-3)).all())
