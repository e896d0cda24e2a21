"""SentencePiece as TensorFlow ops that TF Serving links."""

import tensorflow as tf
import tensorflow_text


class SentencePieceGraph(tf.Module):
    def __init__(self, proto: bytes) -> None:
        super().__init__()
        # Not FastSentencepieceTokenizer, which has no byte fallback and splits BPE differently.
        self._tokenizer = tensorflow_text.SentencepieceTokenizer(proto)

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        return self._tokenizer.tokenize(texts)

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return self._tokenizer.detokenize(ids)
