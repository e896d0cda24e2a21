"""Random state that Keras keeps in no variable."""

from keras_transformer.backend.tensors import NAME

__all__: list[str] = []


def reseed_dropout(seed: int) -> None:
    """On PyTorch, dropout draws from the global generator, which no checkpoint holds."""
    if NAME == "torch":
        import torch

        torch.manual_seed(seed)
