"""Dropout as a pure function of a seed, so that a recomputation can draw the same mask again."""

import keras

from keras_transformer.backend.tensors import NAME, Tensor


def next_seed(layer: keras.layers.Dropout) -> Tensor:
    """None on PyTorch, unless the user gave a seed: reading one would wait for the GPU.

    Its global generator then draws, and PyTorch itself rewinds that for a recomputation.
    """
    return None if NAME == "torch" and layer.seed is None else layer.seed_generator.next()


def dropout(inputs: Tensor, rate: float, seed: Tensor) -> Tensor:
    """`seed` is from `next_seed`."""
    if NAME == "tensorflow":
        from keras_transformer.backend.tf.dropout import scaled_mask

        return inputs * scaled_mask(inputs, rate, seed)
    if NAME == "torch" and seed is not None:
        seed = int(seed.sum())
    return keras.random.dropout(inputs, rate, seed=seed)
