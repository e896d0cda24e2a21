"""The source's, the target's and the output's table, which a checkpoint may tie in any way."""

import keras
import numpy as np

from keras_transformer.backend.tensors import Tensor
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.pretrained.checkpoint import Settings
from keras_transformer.pretrained.name_table import NameTable

_OUTPUT = "lm_head.weight"


class TokenTables:
    """Makes one layer for each distinct table.

    A tied table is stored under any one of its names, or under several. Newer configs also call
    tables tied that are not, so the tensors' values have the last word.

    Attributes:
        source, target: The embeddings, which may be one layer.
    """

    def __init__(self, config: Settings, names: NameTable, root: str = "") -> None:
        self._config, self._names = config, names
        shared = f"{root}shared.weight"
        source, target = (f"{root}{side}.embed_tokens.weight" for side in ("encoder", "decoder"))
        self._tied = config.get("tie_word_embeddings", True)
        outputs = [_OUTPUT] if self._tied else []
        joint = config.get("share_encoder_decoder_embeddings", True)
        if joint:
            aliases = [shared, source, target, *outputs]
            source, target = self._stored(source, *aliases), self._stored(target, *aliases)
        else:
            target = self._stored(target, *outputs)
        size = config["vocab_size"]
        self._target_name = target
        self.target = self._embedding(
            "embedding", target, size if joint else config.get("decoder_vocab_size", size)
        )
        self.source = self.target
        if not (joint and self._drop_if_copy(source, of=target)):
            self.source = self._embedding("source_embedding", source, size)
        self._drop_if_copy(shared, of=target)

    def logits(self, hidden: Tensor) -> Tensor:
        stored = _OUTPUT in self._names.tensors
        if self._tied and (not stored or self._drop_if_copy(_OUTPUT, of=self._target_name)):
            return self.target(hidden, reverse=True)
        dense = keras.layers.Dense(self.target.vocab_size, use_bias=False, name="logits")
        logits = dense(hidden)
        self._names.add_dense("lm_head", dense)
        return logits

    def _stored(self, *aliases: str) -> str:
        """The first that the checkpoint has; failing that, one to report as missing."""
        return next((name for name in aliases if name in self._names.tensors), aliases[0])

    def _drop_if_copy(self, name: str, of: str) -> bool:
        tensors = self._names.tensors
        both = name in tensors and of in tensors
        is_copy = name == of or (both and np.array_equal(tensors[name](), tensors[of]()))
        if is_copy:
            self._names.add_redundant(name)
        return is_copy

    def _embedding(self, layer_name: str, tensor_name: str, vocab_size: int) -> TokenEmbedding:
        config = self._config
        layer = TokenEmbedding(
            vocab_size,
            config["d_model"],
            pad_id=config["pad_token_id"],
            scale=config.get("scale_embedding", False),
            mask_first=False,  # T5 and Marian start their targets with the pad id.
            name=layer_name,
        )
        layer.build()
        self._names.add(tensor_name, layer.embeddings)
        return layer
