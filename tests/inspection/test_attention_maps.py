"""The recorded weights against NumPy, on graphs of several shapes."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from tests.decoding.graphs import ClosedWrapper
from tests.support import id_inputs

SOURCE, TARGET = [5, 6, 7, 8, 9, 10, 3], [11, 4, 5, 3]
SHIFTED = [2, 11, 4, 5]


def values(model, tensors, *rows):
    """What an ordinary call of the model gives at these points of its graph."""
    outputs = keras.Model(model.inputs, tensors)([np.array([row]) for row in rows])
    return [ops.convert_to_numpy(output)[0] for output in outputs]


def numpy_weights(attention, queries, keys, bias=0.0):
    def heads(dense, inputs):
        kernel, shift = dense.get_weights()
        projected = inputs @ kernel.reshape(len(kernel), -1) + shift.ravel()
        return projected.reshape(len(inputs), attention.num_heads, -1)

    q, k = heads(attention.query_dense, queries), heads(attention.key_dense, keys)
    odds = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]) + bias)
    return odds / odds.sum(axis=-1, keepdims=True)


def causal(length):
    return np.triu(np.full((length, length), -np.inf), 1)


def assert_maps(actual, expected):
    assert len(actual) == len(expected)
    for own, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(own, reference, atol=1e-5, strict=False)


def test_a_reused_block_with_a_position_bias_on_a_padded_source():
    source, target = id_inputs()
    embed, block = kt.PositionalEmbedding(12, 16), kt.EncoderBlock(2, 16, fused_attention=True)
    first, decoder = embed(source), kt.DecoderBlock(4, 16)
    second = block(first, attention_bias=kt.AlibiBias(2)(first))
    memory, written = block(second), embed(target)
    model = kt.Seq2Seq([source, target], embed(decoder(written, memory), reverse=True))

    maps = kt.attention_maps(model, [*SOURCE, 0], [*TARGET, 0])

    first, second, memory, y = values(
        model, [first, second, memory, written], [*SOURCE, 0], SHIFTED
    )
    padding = np.array([0.0] * 7 + [-np.inf])
    alibi = -np.array([2**-4, 2**-8])[:, None, None] * abs(np.arange(8) - np.arange(8)[:, None])
    own = block.self_attention
    assert_maps(
        maps.encoder,
        [
            numpy_weights(own, first, first, padding + alibi),
            numpy_weights(own, second, second, padding),
        ],
    )
    assert_maps(maps.decoder, [numpy_weights(decoder.self_attention, y, y, causal(4))])
    update = decoder.self_attention(y[None], y[None], use_causal_mask=True)
    total = y + ops.convert_to_numpy(update)[0]
    queries = (total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + 1e-5)
    assert_maps(maps.cross, [numpy_weights(decoder.cross_attention, queries, memory, padding)])
    assert (maps.target, maps.decoder_input) == (["11", "4", "5", "3"], ["2", "11", "4", "5"])
    assert [link.target for link in maps.alignments()] == ["11", "4", "5"]
    assert maps.translation is None


@pytest.mark.parametrize("attention", [kt.MultiHeadAttention, keras.layers.MultiHeadAttention])
def test_bare_attention_over_features_of_the_targets_length(attention):
    source = keras.Input((None, 3), name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    own, cross = attention(2, 4), attention(3, 4)
    memory = keras.layers.Conv1D(16, 2, strides=2)(source)
    written = kt.PositionalEmbedding(12, 16)(target)
    queries, _ = own(written, written, use_causal_mask=True, return_attention_scores=True)
    model = kt.Seq2Seq([source, target], keras.layers.Dense(12)(cross(value=memory, query=queries)))
    features = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")

    maps = kt.attention_maps(model, {"source": features}, TARGET)

    memory, written, queries = values(model, [memory, written, queries], features, SHIFTED)
    assert maps.encoder == []
    assert_maps(maps.decoder, [numpy_weights(own, written, written, causal(4))])
    assert_maps(maps.cross, [numpy_weights(cross, queries, memory)])
    best = maps.cross[0].mean(axis=0).argmax(axis=1)[:3]
    assert [link.source for link in maps.alignments()] == list(map(str, best))


def test_a_decoder_only_model_shows_its_prompt_and_its_continuation():
    _, target = id_inputs()
    embed, block = kt.PositionalEmbedding(12, 16), kt.DecoderBlock(2, 16)
    written = embed(target)
    model = kt.Seq2Seq({"target": target}, embed(block(written), reverse=True))
    options = {"beam_size": 1, "min_length": 3, "max_length": 3}

    maps = kt.attention_maps(model, [2, 7, 8], **options)

    ids = [7, 8, *model.generate([[7, 8]], **options).tokens[0, 0]]
    assert maps.target == list(map(str, ids))
    y = ops.convert_to_numpy(embed(np.array([[2, *ids[:-1]]])))[0]
    assert_maps(maps.decoder, [numpy_weights(block.self_attention, y, y, causal(5))])
    with pytest.raises(kt.InputError, match="no 'cross' attention. It has: 'decoder'"):
        maps.alignments()


def test_nested_attention_shows_unless_its_wrapper_cannot_be_opened():
    source, target = id_inputs()
    embed = kt.PositionalEmbedding(12, 16)
    stack = keras.Sequential([kt.PositionalEmbedding(12, 16), kt.EncoderBlock(2, 16)], name="stack")
    memory = stack(source)
    hidden = kt.DecoderBlock(2, 16)(embed(target), memory)
    model = kt.Seq2Seq([source, target], embed(ClosedWrapper(name="closed")(hidden), reverse=True))
    with pytest.warns(UserWarning, match="inside 'closed' is left out"):
        maps = kt.attention_maps(model, SOURCE, TARGET)
    x = ops.convert_to_numpy(stack.layers[0](np.array([SOURCE])))[0]
    assert_maps(maps.encoder, [numpy_weights(stack.layers[1].self_attention, x, x)])
    assert (len(maps.decoder), len(maps.cross)) == (1, 1)
    with pytest.raises(kt.InputError, match="no tokenizer"):
        kt.attention_maps(model, "A dog.")


@pytest.fixture(scope="module")
def model():
    """Its source and its target each open with a fixed token, which is no word."""
    tokenizer = kt.Tokenizer.train(["a dog runs", "ein hund rennt"], 300, kind="char")
    tokenizer.source_start = tokenizer.target_start = (tokenizer.encode(["a"])[0][-1],)
    sizes = {"d_model": 16, "num_heads": 2, "ff_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    return kt.build_transformer(kt.TransformerConfig(**sizes), tokenizer)


def test_the_maps_are_of_the_models_own_translation(model):
    options = {"beam_size": 1, "min_length": 4, "max_length": 4}
    maps = kt.attention_maps(model, "a dog", **options)
    assert maps.translation == model.translate(["a dog"], **options)[0]
    assert maps.source == ["a", "▁", "a", "▁", "d", "o", "g", "</s>"]
    assert maps.decoder_input[:2] == ["<s>", "a"]
    assert maps.cross[0].shape == (2, 4, 8)


def test_alignments_sum_over_source_pieces_and_average_over_target_pieces(model):
    maps = kt.attention_maps(model, "dog 你", "ein hund")
    assert maps.source == ["a", "▁", "d", "o", "g", "▁", "<0xE4>", "<0xBD>", "<0xA0>", "</s>"]
    assert maps.target == ["a", *"▁ein▁hund", "</s>"]
    weights = maps.cross[0]
    weights[:] = 0
    weights[0, 1:5, [2, 6, 7, 8]] = [[0.4], [0.2], [0.2], [0.2]]  # The best piece is not in 你.
    weights[0, 5:10, [0, 3, 9]] = [[0.4], [0.1], [0.5]]  # The special tokens get more than "dog".
    weights[1, 1:10, 3] = 1
    weights[1, 5, [3, 6]] = 0, 1

    assert maps.alignments(head=0) == [
        kt.Alignment("你", "ein", 1, 0, pytest.approx(0.6)),
        kt.Alignment("dog", "hund", 0, 1, pytest.approx(0.1)),
    ]
    assert maps.alignments() == [
        kt.Alignment("dog", "ein", 0, 0, pytest.approx(0.7)),
        kt.Alignment("dog", "hund", 0, 1, pytest.approx(0.45)),
    ]


def test_a_cut_source_is_reported(model):
    with pytest.warns(kt.DataWarning, match="cut to 4 tokens"):
        maps = kt.attention_maps(model, "a dog runs", "ein", max_source_length=4)
    assert maps.encoder[0].shape == (2, 4, 4)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (" ", None, "blank"),
        (["a dog"], None, "one sentence"),
        ("a", [], "no tokens"),
        ("a", ["ein"], "one row of ids"),
        ("a", [9999], "out of range"),
    ],
)
def test_unusable_arguments_are_named(model, text, target, message):
    with pytest.raises(kt.InputError, match=message):
        kt.attention_maps(model, text, target)
