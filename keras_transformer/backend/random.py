"""Random state that Keras keeps in no variable."""

from keras_transformer.backend.tensors import NAME, Tensor

__all__: list[str] = []


def fresh_seeds(count: Tensor) -> Tensor:
    """`[count]` int32 seeds that a TensorFlow graph draws anew each time that it runs."""
    import tensorflow as tf

    return tf.random.uniform([count], maxval=tf.int32.max, dtype=tf.int32)


def reseed_dropout(seed: int) -> None:
    """On PyTorch, dropout draws from the global generator, which no checkpoint holds."""
    if NAME == "torch":
        import torch

        torch.manual_seed(seed)
