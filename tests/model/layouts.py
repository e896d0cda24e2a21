"""One small Transformer, laid out as users lay theirs out. Each function gives a plain model."""

import keras
from keras import ops

import keras_transformer as kt
from tests.support import VOCAB, WIDTH

register = keras.saving.register_keras_serializable("layouts")


def ids(name, length=None, dtype="int64"):
    return keras.Input((length,), dtype=dtype, name=name)


def embedding():
    return kt.PositionalEmbedding(VOCAB, WIDTH)


def encode(source):
    return kt.EncoderBlock(2, 8)(embedding()(source))


def decode(target, memory, activation=None):
    hidden = kt.DecoderBlock(2, 8)(embedding()(target), memory)
    return keras.layers.Dense(VOCAB, activation)(hidden)


def flat(length=None):
    """With the target first, and names that say nothing."""
    first, second = ids("first", length), ids("second", length)
    return keras.Model([first, second], decode(first, encode(second)))


def nested(length=None, activation="softmax"):
    """A Sequential encoder, and a functional decoder that shares an input with the whole."""
    source, target = ids("encoder_inputs", length), ids("decoder_inputs", length)
    memory = keras.Input((length, WIDTH))
    encoder = keras.Sequential([embedding(), kt.EncoderBlock(2, 8)])
    decoder = keras.Model([target, memory], decode(target, memory, activation))
    inputs = {"encoder_inputs": source, "decoder_inputs": target}
    return keras.Model(inputs, decoder([target, encoder(source)]))


@register
class Stack(keras.Layer):
    def __init__(self, decodes, depth, **kwargs):
        super().__init__(**kwargs)
        kind = kt.DecoderBlock if decodes else kt.EncoderBlock
        self.embed, self.dropout = embedding(), keras.layers.Dropout(0.1)
        self.blocks = [kind(2, 8) for _ in range(depth)]

    def call(self, x, context=None, training=None):
        x = self.dropout(self.embed(x), training=training)
        for block in self.blocks:
            x = block(x) if context is None else block(x, context)
        return x


@register
class Pair(keras.Model):
    def __init__(self, depth=1, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.decoder = Stack(False, 1), Stack(True, depth)
        self.head = keras.layers.Dense(VOCAB)

    def call(self, inputs):
        context, x = inputs
        return self.head(self.decoder(x, self.encoder(context)))


class TwoArguments(Pair):
    def call(self, spanish, english):
        return super().call((english, spanish))


class ByKey(Pair):
    def call(self, inputs):
        return super().call((inputs["english"], inputs["spanish"]))


class TiedByHand(Pair):
    """Computes on a weight before any symbolic tensor is involved."""

    def __init__(self):
        super().__init__()
        del self.head

    def call(self, inputs):
        hidden = self.decoder(inputs[1], self.encoder(inputs[0]))
        return ops.matmul(hidden, ops.transpose(self.decoder.embed.embeddings))


class WithRawOps(Pair):
    def call(self, inputs):
        import tensorflow as tf

        logits = super().call((tf.cast(inputs[0], tf.int32), inputs[1]))
        return tf.nn.softmax(logits * tf.math.sqrt(2.0))


class OwnLayer(keras.Layer):
    """A decoder layer of bare attention, which keeps its scores and handles its masks itself."""

    def __init__(self):
        super().__init__()
        self.own, self.cross = kt.MultiHeadAttention(2), kt.MultiHeadAttention(2)
        self.supports_masking = True

    def call(self, x, context, context_mask=None):
        x = x + self.own(query=x, value=x, key=x, use_causal_mask=True)
        attended, self.scores = self.cross(
            query=x, value=context * 2, value_mask=context_mask, return_attention_scores=True
        )
        return x + attended


class Residual(keras.Layer):
    """Its sum has no mask but the one that Keras puts on the layer's output."""

    def __init__(self):
        super().__init__()
        self.block, self.supports_masking = kt.EncoderBlock(2, 8), True

    def call(self, x):
        return x + self.block(x)


def own_layers():
    source, target = ids("a"), ids("b")
    hidden = OwnLayer()(embedding()(target), Residual()(embedding()(source)))
    return keras.Model((source, target), keras.layers.Dense(VOCAB)(hidden))
