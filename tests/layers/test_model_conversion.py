"""Whole models, as users of Keras and keras-nlp write them, come over with equal outputs."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_transformer as kt
from keras_transformer.backend.tensors import nested_layers
from tests.support import VOCAB, assert_close, floats, numpy, padded_ids, perturbed

pytestmark = pytest.mark.filterwarnings("error:Left as|.*attends to its padding")

IDS = padded_ids([6, 3])


def kinds(model):
    return [type(layer) for layer in nested_layers(model)]


def classifier(depth, add=lambda x, y: layers.Add()([x, y])):
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(VOCAB, 8, mask_zero=True)(ids)
    for _ in range(depth):
        x = layers.LayerNormalization()(add(x, layers.MultiHeadAttention(2, 4)(x, x)))
    return perturbed(keras.Model(ids, layers.Dense(2)(layers.GlobalAveragePooling1D()(x))))


def test_nested_and_shared_layers_of_keras_nlp(tmp_path):
    nlp = pytest.importorskip("keras_nlp", exc_type=ImportError).layers
    names = {"ids": "int32", "padding_mask": "bool", "target": "int32"}
    inputs = {name: keras.Input((None,), dtype=dtype, name=name) for name, dtype in names.items()}
    embed, shared = nlp.TokenAndPositionEmbedding(VOCAB, 20, 8), nlp.TransformerEncoder(16, 2)
    x = shared(embed(inputs["ids"]), inputs["padding_mask"])
    x = shared(x, padding_mask=inputs["padding_mask"])
    y = keras.Sequential([keras.Input((None, 8)), nlp.TransformerDecoder(16, 2)])(
        embed(inputs["target"])
    )
    y = nlp.TransformerDecoder(16, 2)(
        y, x, encoder_padding_mask=inputs["padding_mask"], use_causal_mask=False
    )
    theirs = perturbed(keras.Model(inputs, [y, layers.GlobalAveragePooling1D()(x)]))
    ours = kt.convert_model(theirs)
    assert [kinds(ours).count(kind) for kind in (kt.EncoderBlock, kt.DecoderBlock)] == [1, 2]
    ours.save(tmp_path / "m.keras")
    batch = {"ids": IDS, "padding_mask": IDS > 0, "target": IDS[:, :3]}
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for found, expected in zip(loaded(batch), theirs(batch), strict=True):
        assert_close(found, expected)


def test_the_copy_is_compiled_and_shares_no_weight():
    theirs = classifier(1)
    theirs.compile("sgd", "mse")
    ours = kt.convert_model(theirs)
    assert_close(ours(IDS), theirs(IDS))
    assert layers.MultiHeadAttention not in kinds(ours) and ours.compiled and theirs.compiled
    assert not set(map(id, ours.weights)) & set(map(id, theirs.weights))


def test_a_model_that_attends_to_its_padding_no_longer_does():
    theirs = classifier(2)
    if np.allclose(numpy(theirs(IDS))[1], numpy(theirs.call(keras.ops.array(IDS[1:, :3])))[0]):
        pytest.skip("This Keras keeps its masks")
    with pytest.warns(UserWarning, match="attends to its padding"):
        ours = kt.convert_model(theirs)
    assert_close(ours(IDS)[1:], theirs.call(keras.ops.array(IDS[1:, :3])))


def test_outputs_that_would_change_are_refused():
    theirs = classifier(1, add=lambda x, y: x + y)
    with pytest.raises(kt.InputError, match="depend on what attention computes for padding"):
        kt.convert_model(theirs)
    assert_close(kt.convert_model(theirs, IDS[:1])(IDS[:1]), theirs(IDS[:1]))


def test_the_check_notices_a_wrong_copy(monkeypatch):
    monkeypatch.setattr("keras_transformer.layers.conversion._copy_attention", lambda *_: None)
    with pytest.raises(kt.InputError, match="gives other outputs"):
        kt.convert_model(classifier(1))


class OwnBlock(keras.Layer):
    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, 4)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x)


class OwnAttention(layers.MultiHeadAttention):
    pass


def test_layers_that_are_left_are_named():
    image = keras.Input((3, 4, 8))
    x = layers.MultiHeadAttention(2, 4, attention_axes=2)(image, image)
    x = OwnAttention(2, 4, name="subclass")(x, OwnBlock(name="wrapper")(x))
    theirs = keras.Model(image, x)
    with pytest.warns(UserWarning, match="Left as they were: 'wrapper' .*; 'subclass' "):
        ours = kt.convert_model(theirs)
    assert kinds(ours).count(kt.MultiHeadAttention) == 1
    assert_close(ours(floats(2, 3, 4, 8)), theirs(floats(2, 3, 4, 8)))


def test_a_model_without_a_graph_is_refused():
    with pytest.raises(kt.InputError, match="not a built functional or Sequential"):
        kt.convert_model(keras.Sequential([layers.Dense(2)]))
