"""A training step of an encoder on sequences of floats. Each imports only its own library."""

from typing import Any

import numpy as np

WIDTH, HEADS, INNER = 128, 4, 512


def _batch(rows: int, length: int) -> Any:
    return np.random.default_rng(0).normal(size=(rows, length, WIDTH)).astype("float32")


class _OnKeras:
    def __init__(self, layers: int, options: dict[str, Any]) -> None:
        import keras

        blocks = [self.block(**options) for _ in range(layers)]
        self._model = keras.Sequential([keras.Input((None, WIDTH)), *blocks])
        self._model.compile("adam", "mse")

    def block(self, **options: Any) -> Any:
        raise NotImplementedError

    def step(self, rows: int, length: int) -> float:
        inputs = _batch(rows, length)
        return float(self._model.train_on_batch(inputs, inputs))


class Ours(_OnKeras):
    def block(self, **options: Any) -> Any:
        import keras_transformer as kt

        return kt.EncoderBlock(HEADS, INNER, **{"dropout": 0.0, **options})


class KerasNLP(_OnKeras):
    def block(self, **options: Any) -> Any:
        import keras_nlp

        return keras_nlp.layers.TransformerEncoder(INNER, HEADS, **options)


class Torch:
    """Its layers call `scaled_dot_product_attention`, which has a fused kernel on a CPU too."""

    def __init__(self, layers: int, options: dict[str, Any]) -> None:
        import torch

        layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, 0.0, batch_first=True)
        self._model = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self._optimizer = torch.optim.Adam(self._model.parameters())

    def step(self, rows: int, length: int) -> float:
        import torch

        inputs = torch.from_numpy(_batch(rows, length))
        self._optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(self._model(inputs), inputs)
        loss.backward()
        self._optimizer.step()
        return loss.item()
