"""Our attention and blocks against Keras's and keras-nlp's, with the same weights."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt

SOURCE_MASK = np.arange(7) < np.array([[7], [4]])
TARGET_MASK = np.arange(4) < np.array([[3], [4]])


@pytest.fixture(scope="module")
def nlp():
    return pytest.importorskip("keras_nlp", exc_type=ImportError).layers


def vectors(time, width=16):
    return np.random.default_rng([time, width]).normal(size=(2, time, width)).astype("float32")


def perturbed(layer, *inputs):
    """Built, with biases and norms that are no longer zeros and ones."""
    layer.build(*(array.shape for array in inputs))
    rng = np.random.default_rng(0)
    layer.set_weights([w + rng.normal(scale=0.2, size=w.shape) for w in layer.get_weights()])
    return layer


def assert_equal_where(mask, ours, theirs):
    ours, theirs = ops.convert_to_numpy(ours), ops.convert_to_numpy(theirs)
    np.testing.assert_allclose(ours[mask], theirs[mask], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"value_dim": 3, "output_shape": 10}, {"use_bias": False, "dropout": 0.3}]
)
def test_attention(settings):
    inputs = vectors(4), vectors(7, 12), vectors(7, 6)
    theirs = perturbed(keras.layers.MultiHeadAttention(2, 5, **settings), *inputs)
    ours = kt.convert_layer(theirs)
    call = {"attention_mask": SOURCE_MASK[:, None], "return_attention_scores": True}
    for own, reference in zip(ours(*inputs, **call), theirs(*inputs, **call), strict=True):
        assert_equal_where(..., own, reference)
    assert ours.dropout.rate == theirs.dropout


def test_a_lora_update_is_merged():
    inputs = vectors(4), vectors(7)
    theirs = perturbed(keras.layers.MultiHeadAttention(2, 8), *inputs)
    theirs.query_dense.enable_lora(2, b_initializer="random_normal")
    assert_equal_where(..., kt.convert_layer(theirs)(*inputs), theirs(*inputs))


BLOCKS = [
    {"num_heads": 2},
    {"num_heads": 2, "normalize_first": True, "activation": "gelu", "layer_norm_epsilon": 0.1},
    {"num_heads": 3, "activation": lambda x: x * ops.sigmoid(1.7 * x)},
]


@pytest.mark.parametrize("settings", BLOCKS)
def test_encoder(nlp, settings):
    source = vectors(7)
    theirs = perturbed(nlp.TransformerEncoder(24, **settings), source)
    outputs = kt.convert_layer(theirs)(source, mask=SOURCE_MASK)
    assert_equal_where(SOURCE_MASK, outputs, theirs(source, padding_mask=SOURCE_MASK))


@pytest.mark.parametrize("settings", BLOCKS)
def test_decoder(nlp, settings):
    inputs = vectors(4), vectors(7, 12)
    theirs = perturbed(nlp.TransformerDecoder(24, **settings), *inputs)
    outputs = kt.convert_layer(theirs)(*inputs, mask=TARGET_MASK, memory_mask=SOURCE_MASK)
    expected = theirs(*inputs, decoder_padding_mask=TARGET_MASK, encoder_padding_mask=SOURCE_MASK)
    assert_equal_where(TARGET_MASK, outputs, expected)


@pytest.mark.parametrize("settings", BLOCKS[:2])
def test_decoder_without_cross_attention(nlp, settings):
    target, mask = vectors(4), TARGET_MASK[:, ::-1].copy()  # Causality would hide late padding.
    theirs = perturbed(nlp.TransformerDecoder(24, **settings), target)
    outputs = kt.convert_layer(theirs)(target, mask=mask)
    assert_equal_where(mask, outputs, theirs(target, decoder_padding_mask=mask))


def test_settings_that_inference_does_not_show(nlp):
    theirs = nlp.TransformerEncoder(24, 2, 0.25, "gelu", name="old", dtype="mixed_float16")
    theirs.build((None, None, 16))
    theirs.trainable = False
    ours = kt.convert_layer(theirs)
    assert (ours.dropout, ours.attention_dropout, ours.activation_dropout) == (0.25, 0.25, 0)
    assert (ours.name, ours.activation, ours.compute_dtype) == ("old", "gelu", "float16")
    assert not ours.trainable_weights


def test_a_converted_block_saves_and_loads(nlp, tmp_path):
    data = [vectors(4), vectors(7, 12)]
    theirs = perturbed(nlp.TransformerDecoder(24, 2), *data)
    inputs = [keras.Input((None, 16)), keras.Input((None, 12))]
    keras.Model(inputs, kt.convert_layer(theirs)(*inputs)).save(tmp_path / "m.keras")
    assert_equal_where(..., keras.saving.load_model(tmp_path / "m.keras")(data), theirs(*data))


def losses(layer):
    return sum(map(ops.convert_to_numpy, layer.losses))


@pytest.mark.parametrize(
    ("settings", "queries", "keys", "mask"),
    [
        ({"use_gate": True, "sliding_window": 2}, (4,), (7,), (2, 4, 7)),
        ({"output_shape": (2, 3), "use_bias": False}, (4,), (7,), (4, 7)),
        ({}, (3, 4), (2, 5), (2, 3, 4, 2, 5)),
        ({"attention_axes": 1}, (3, 4), (5, 4), (2, 3, 5)),
        ({"attention_axes": -2, "use_gate": True}, (3, 4), (3, 5), (2, 3, 4, 5)),
        ({"attention_axes": (3, 1)}, (3, 2, 4), (2, 2, 3), (1, 2, 2, 4, 3, 1, 2)),
    ],
    ids=str,
)
def test_every_argument_means_what_it_does_in_keras(settings, queries, keys, mask):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, *axes, 6)).astype("float32") for axes in (queries, keys)]
    penalties = {"kernel_regularizer": "l2", "bias_regularizer": "l1", "activity_regularizer": "l2"}
    theirs = perturbed(keras.layers.MultiHeadAttention(2, 5, **settings, **penalties), *inputs)
    ours = kt.convert_layer(theirs)
    call = {"attention_mask": rng.random(mask) < 0.8, "return_attention_scores": True}
    for own, reference in zip(ours(*inputs, **call), theirs(*inputs, **call), strict=True):
        assert_equal_where(..., own, reference)
    assert losses(ours) == pytest.approx(losses(theirs), 1e-4)
    symbolic = ours(*(keras.Input(x.shape[1:]) for x in inputs), return_attention_scores=True)
    assert symbolic[1].shape[1:] == tuple(own.shape[1:])


def test_a_constraint_sees_the_heads_as_in_keras():
    limits = {"kernel_constraint": keras.constraints.MaxNorm(0.3), "bias_constraint": "unit_norm"}
    theirs = perturbed(keras.layers.MultiHeadAttention(2, 5, **limits), vectors(4), vectors(4))
    for own, reference in zip(kt.convert_layer(theirs).weights, theirs.weights, strict=True):
        expected = ops.reshape(reference.constraint(reference), own.shape)
        assert_equal_where(..., own.constraint(own), expected)


def test_grouped_query_attention():
    theirs = keras.layers.GroupQueryAttention(3, 4, 2, use_gate=True, sliding_window=3)
    inputs, call = (vectors(7), vectors(7, 12)), {"use_causal_mask": True}
    ours = kt.convert_layer(perturbed(theirs, *inputs))
    assert_equal_where(..., ours(*inputs, **call), theirs(*inputs, **call))


def test_quantized_weights_are_refused(nlp):
    theirs = perturbed(keras.layers.MultiHeadAttention(2, 8), vectors(4), vectors(4))
    theirs.value_dense.quantize("int8")
    block = perturbed(nlp.TransformerEncoder(24, 2), vectors(4))
    block._feedforward_output_dense.quantize("int8")
    for layer in (theirs, block):
        with pytest.raises(kt.InputError, match="quantized"):
            kt.convert_layer(layer)


def test_an_activation_with_weights_is_refused(nlp):
    theirs = nlp.TransformerEncoder(24, 2, activation=keras.layers.PReLU())
    theirs(vectors(4))
    with pytest.raises(kt.InputError, match="`activation` is a layer"):
        kt.convert_layer(theirs)


def test_other_and_unbuilt_layers_are_refused():
    class Custom(keras.layers.MultiHeadAttention):
        pass

    with pytest.raises(kt.InputError, match="Received: .*Custom"):
        kt.convert_layer(Custom(2, 8))
    with pytest.raises(kt.InputError, match="no weights yet"):
        kt.convert_layer(keras.layers.MultiHeadAttention(2, 8))
