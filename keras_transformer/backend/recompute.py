"""Functions whose gradient runs them again, and so keeps nothing of what they computed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor

# From a vector of indices for each operand to those of its positions, on axis 2.
Cut: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
Block: TypeAlias = Callable[[Any, Cut, Any], Tensor]  # (number, cut, context) -> result


def may_be_differentiated(training: bool | None) -> bool:
    """False spares an export the gradient's code, which TensorFlow would trace and store."""
    if NAME != "tensorflow":
        return True
    from keras_transformer.backend.tf.recompute import is_recording

    return bool(training) or is_recording()


def recomputed(function: Callable[..., list[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """`function(*tensors)`. It must be pure, and no gradient reaches what it closes over."""
    if NAME != "tensorflow":
        return keras.remat(function)(*tensors)
    from keras_transformer.backend.tf import recompute

    return recompute.recomputed(function, tensors)


def map_blocks(
    block: Block, shape: Sequence[Any], operands: list[Tensor], context: Any, differentiated: bool
) -> Tensor:
    """The results of `shape[0]` blocks, stacked to `shape`. Each works on a cut of the operands.

    `block` closes over nothing. All else that it needs is in the nest `context`, which gets no
    gradient.
    """
    if NAME == "tensorflow":
        from keras_transformer.backend.tf import recompute

        return recompute.map_blocks(block, shape, operands, context, differentiated)

    @keras.remat
    def run(number: Any, *whole: Tensor) -> Tensor:
        def cut(indices: Sequence[Tensor]) -> list[Tensor]:
            return [x[:, :, at] for x, at in zip(whole, indices, strict=True)]

        return block(number, cut, context)

    if NAME == "jax":
        return ops.map(lambda number: run(number, *operands), ops.arange(shape[0], dtype="int32"))
    return ops.stack([run(number, *operands) for number in range(shape[0])])
