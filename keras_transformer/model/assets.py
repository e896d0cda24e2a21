"""The layer that carries a model's tokenizers, special ids and decoding defaults."""

import dataclasses
from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.layers.base import register
from keras_transformer.text.tokenizers.base import BaseTokenizer


@register
class TextAssets(keras.Layer):
    """Passes the logits on. As part of the graph, what it holds survives saving and cloning."""

    def __init__(
        self,
        pad_id: int,
        start_id: int,
        end_id: int,
        tokenizer: BaseTokenizer | None = None,
        source_tokenizer: BaseTokenizer | None = None,
        decoding: DecodingOptions | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "text_assets", **kwargs, "autocast": False})
        self.pad_id, self.start_id, self.end_id = pad_id, start_id, end_id
        self.tokenizer = tokenizer
        self.source_tokenizer = source_tokenizer
        self.decoding = decoding or DecodingOptions()

    def build(self, logits_shape: Shape) -> None:
        pass

    def call(self, logits: Tensor) -> Tensor:
        # A new tensor has no mask. The labels decide which positions count, not the inputs.
        return ops.copy(logits)

    def compute_mask(self, logits: Tensor, previous_mask: Tensor) -> None:
        return None

    def compute_output_spec(self, logits: Tensor) -> Tensor:
        return keras.KerasTensor(logits.shape, logits.dtype)

    def get_config(self) -> dict[str, Any]:
        # The tokenizers go in as objects: saving serializes them, and a clone shares them.
        names = ("pad_id", "start_id", "end_id", "tokenizer", "source_tokenizer")
        config = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **config, "decoding": dataclasses.asdict(self.decoding)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TextAssets":
        config = dict(config)
        for name in ("tokenizer", "source_tokenizer"):
            if isinstance(config[name], dict):
                config[name] = keras.saving.deserialize_keras_object(config[name])
        decoding = keras.saving.deserialize_keras_object(config["decoding"])
        return cls(**{**config, "decoding": DecodingOptions(**decoding)})
