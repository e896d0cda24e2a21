"""Runs a layer again in the backward pass, in place of keeping what it computed.

`keras.remat` would draw new dropout masks the second time, and so give wrong gradients. Here the
layer first becomes a pure function: its weights are arguments, and its seeds are fixed.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_transformer.backend.recompute import may_be_differentiated, recomputed
from keras_transformer.backend.scopes import nested_scope, open_scope
from keras_transformer.backend.tensors import Tensor, is_float, nested_layers


class _Recomputing(keras.StatelessScope):
    pass


def call_with_remat(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    training = kwargs.get("training")
    if isinstance(open_scope(), _Recomputing) or not may_be_differentiated(training):
        return call(*args, **kwargs)
    floats = {id(x): x for x in tree.flatten((args, kwargs)) if ops.is_tensor(x) and is_float(x)}
    weights = list(filter(is_float, layer.weights))
    seeds = [(x.state, x.next()) for x in _seed_generators(layer)] if training else []
    layout: list[Any] = []

    def pure(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(floats, tensors, strict=False))
        own_args, own_kwargs = tree.map_structure(lambda x: given.get(id(x), x), (args, kwargs))
        values = zip(weights, tensors[len(floats) :], strict=True)
        with nested_scope([*values, *seeds], _Recomputing) as scope:
            results = call(*own_args, **own_kwargs), scope.losses
        layout[:] = [tree.map_structure(lambda _: 0, results)]
        return tree.flatten(results)

    flat = recomputed(pure, *floats.values(), *(weight.value for weight in weights))
    outputs, losses = tree.pack_sequence_as(layout[0], tree.flatten(flat))
    layer.add_loss(losses)
    return outputs


def _seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Each is drawn from once in a call, so it moves on as it would without remat."""
    return [x.seed_generator for x in nested_layers(layer) if hasattr(x, "seed_generator")]
