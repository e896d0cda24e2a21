"""Graphs that users might compose. Each function maps the two id inputs to logits."""

import keras
from keras import ops

import keras_transformer as kt
from tests.support import VOCAB, WIDTH, id_inputs, perturbed


def model_of(graph, **kwargs):
    source, target = id_inputs()
    return perturbed(
        kt.Seq2Seq({"source": source, "target": target}, graph(source, target), **kwargs)
    )


def around(encode=lambda x: x, decode=lambda x: x, positions=None, **block):
    """The usual graph, with something extra before its encoder and its decoder."""

    def graph(source, target):
        embed = kt.PositionalEmbedding(VOCAB, WIDTH, **(positions or {}))
        memory = kt.EncoderBlock(4, 8, **block)(encode(embed(source)))
        return embed(kt.DecoderBlock(4, 8, **block)(decode(embed(target)), memory), reverse=True)

    return graph


def biased(make_bias):
    def graph(source, target):
        embed = kt.TokenEmbedding(VOCAB, WIDTH)
        x, y = embed(source), embed(target)
        memory, bias = kt.EncoderBlock(4, 8)(x, attention_bias=make_bias()(x)), make_bias()(y)
        for _ in range(2):
            y = kt.DecoderBlock(4, 8)(y, memory, attention_bias=bias)
        return embed(y, reverse=True)

    return graph


def reused_block_and_adapter(source, target):
    memory = kt.EncoderBlock(2, 8)(kt.PositionalEmbedding(VOCAB + 3, 10)(source))
    x = kt.PositionEncoding()(keras.layers.Embedding(VOCAB, WIDTH, mask_zero=True)(target))
    block = kt.DecoderBlock(2, 8)
    adapter = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(WIDTH)])
    adapter.supports_masking = True
    for _ in range(2):
        x = block(x, memory)
        x = keras.layers.Add()([x, adapter(x)])
    return keras.layers.Dense(VOCAB)(x * 0.5)


def gru(**options):
    layer = keras.layers.GRU(WIDTH, return_sequences=True, **options)
    layer.supports_masking = True  # Keras 3.16.0 has this off, although the layer uses the mask.
    return layer


def bare_attention_over_recurrent_encoder(source, target):
    embed = kt.PositionalEmbedding(VOCAB, WIDTH)
    memory, state = gru(return_state=True)(embed(source))
    x = embed(target)
    x = x + kt.MultiHeadAttention(2, 4, rotary_base=10.0)(x, x, use_causal_mask=True)
    x = x + kt.MultiHeadAttention(2, 4, 6, rotary_base=10.0)(x, memory) + ops.expand_dims(state, 1)
    return embed(x, reverse=True)


def convolutional_encoder(source, target):
    embed = kt.PositionalEmbedding(VOCAB, WIDTH)
    real = ops.not_equal(source, 0)
    zeroed = embed(source) * ops.expand_dims(ops.cast(real, "float32"), -1)
    memory = keras.layers.Conv1D(WIDTH, 3, padding="same")(zeroed)
    return embed(kt.DecoderBlock(2, 8)(embed(target), memory, memory_mask=real), reverse=True)


class RunningSum(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs):
        return ops.cumsum(inputs, axis=1)


class CachedRunningSum(RunningSum):
    def start_decoding(self, decoding, inputs):
        def step(index, total, inputs):
            return total + inputs, total + inputs

        return step, ops.zeros((decoding.rows, 1, inputs.shape[-1]))


class RunningSumOverSpans(RunningSum):
    def start_decoding(self, decoding, inputs):
        def step(span, total, inputs):
            sums = total + ops.cumsum(ops.where(span.positions[:, :, None] < 0, 0, inputs), axis=1)
            return sums, sums[:, -1:]

        return decoding.takes_spans(step), ops.zeros((decoding.rows, 1, inputs.shape[-1]))


class WronglyCachedRunningSum(RunningSum):
    def start_decoding(self, decoding, inputs):
        return (lambda index, cache, inputs: (inputs, cache)), ()


class Wrapper(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block = kt.DecoderBlock(2, 8)
        self.supports_masking = True

    def build(self, shape):
        self.block.build(shape)

    def call(self, inputs):
        return self.block(inputs)


class ClosedWrapper(Wrapper):
    """Symbolic tensors have no values, so its inside cannot be traced."""

    def call(self, inputs):
        if isinstance(inputs, keras.KerasTensor):
            raise TypeError("only real tensors")
        return self.block(inputs)


class Unmasking(keras.Layer):
    def call(self, inputs):
        return inputs * 2

    def compute_mask(self, inputs, mask):
        return None


def language_model(**kwargs):
    target = id_inputs()[1]
    embed = kt.PositionalEmbedding(VOCAB, WIDTH)
    logits = embed(kt.DecoderBlock(2, 8)(embed(target)), reverse=True)
    return perturbed(kt.Seq2Seq({"target": target}, logits, **kwargs))


def feature_model(explicit_mask=False, **kwargs):
    inputs = {"source": keras.Input((None, 3), name="source"), "target": id_inputs()[1]}
    frames, mask = keras.layers.Masking(-1.0)(inputs["source"]), {}
    if explicit_mask:
        inputs["source_mask"] = keras.Input((None,), dtype="bool", name="source_mask")
        frames, mask = inputs["source"], {"mask": inputs["source_mask"]}
    memory = kt.EncoderBlock(2, 8)(kt.PositionEncoding()(keras.layers.Dense(8)(frames)), **mask)
    embed = kt.PositionalEmbedding(VOCAB, WIDTH)
    logits = embed(kt.DecoderBlock(2, 8)(embed(inputs["target"]), memory), reverse=True)
    return perturbed(kt.Seq2Seq(inputs, logits, **kwargs))
