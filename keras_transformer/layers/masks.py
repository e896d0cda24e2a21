"""Padding, causal and explicit masks, brought to one form: `[batch, heads, queries, keys]`."""

import functools

import keras
from keras import ops

from keras_transformer.backend.tensors import HIDDEN, Shape, Tensor
from keras_transformer.errors import InputError


def visible_keys(attention_mask: Tensor, *padding_masks: Tensor) -> Tensor:
    """Where all the given masks allow attention; None if there is none."""
    masks = [ops.cast(mask, "bool")[:, None, None] for mask in padding_masks if mask is not None]
    if attention_mask is not None:
        explicit = ops.cast(attention_mask, "bool")
        while len(explicit.shape) < 4:
            explicit = ops.expand_dims(explicit, -3)
        masks.append(explicit)
    return functools.reduce(ops.logical_and, masks) if masks else None


def causal(visible: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """`visible`, less the keys that come after their query."""
    past = (key_positions[None, :] <= query_positions[:, None])[None, None]
    return past if visible is None else ops.logical_and(visible, past)


def total_bias(visible: Tensor, bias: Tensor) -> Tensor:
    """The mask and the bias as one float32 term, or None without either."""
    bias = None if bias is None else ops.cast(bias, "float32")
    if visible is None:
        return bias
    hidden = ops.cast(ops.logical_not(visible), "float32") * HIDDEN
    return hidden if bias is None else hidden + bias


def sighted(visible: Tensor, dtype: str) -> Tensor:
    """1 for each query that sees some key, and 0 for a blind one; None without a mask."""
    return None if visible is None else ops.cast(ops.any(visible, axis=-1, keepdims=True), dtype)


def zero_if_blind(per_query: Tensor, visible: Tensor) -> Tensor:
    """Softmax spreads a query that sees no key over the padding, which must not count."""
    return per_query if visible is None else per_query * sighted(visible, per_query.dtype)


def check_broadcasts(name: str, tensor: Tensor, *allowed: Shape) -> None:
    """The tensor, if given, must broadcast to the one of the `allowed` shapes that has its rank."""

    def fits(shape: Shape) -> bool:
        return len(tensor.shape) == len(shape) and all(
            given in (1, None) or wanted in (given, None)
            for given, wanted in zip(tensor.shape, shape, strict=True)
        )

    if tensor is not None and not any(map(fits, allowed)):
        raise InputError(
            f"`{name}` must broadcast to {' or '.join(map(str, allowed))}. "
            f"Received shape: {tuple(tensor.shape)}"
        )


class _MaskReader(keras.Layer):
    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return mask

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


def mask_of(tensor: Tensor) -> Tensor:
    """The Keras mask on a tensor. Under `jax.jit` it can only be had as a layer's argument."""
    return _MaskReader(name="mask_reader", autocast=False)(tensor)
