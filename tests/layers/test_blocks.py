import inspect

import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests import reference
from tests.layers.gradients import outputs_and_gradients
from tests.support import VOCAB, assert_close, floats, numpy, padded_ids, perturbed

TARGET, MEMORY = floats(2, 4, 16), floats(2, 7, 10, seed=1)
TARGET_REAL = np.array([[1, 0, 1, 1], [1, 1, 0, 0]], bool)
MEMORY_REAL = np.arange(7) < np.array([[5], [7]])
IDS = padded_ids([5, 2, 3, 4])

OPTIONS = [
    {},
    {"norm_first": True, "activation": "gelu", "key_dim": 3, "value_dim": 5},
    {"normalization": "rms", "activation": "swiglu", "use_bias": False, "norm_epsilon": 0.1},
    {"activation": "geglu", "num_key_value_heads": 2, "rotary_base": 100.0, "use_bias": False},
    {"activation": "geglu_tanh", "fused_attention": True, "attention_scale": 1.0},
    {"activation": "gelu_tanh", "qk_norm": True, "use_gate": True},
    {"activation": "reglu"},
]


def masked(values, real):
    return keras.layers.Masking()(values * real[:, :, None])


def built(kind, *inputs, **options):
    block = kind(4, 24, **options)
    block(*inputs)
    return perturbed(block)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_encoder_follows_the_formulas(options):
    block, bias = built(kt.EncoderBlock, TARGET, **options), floats(1, 4, 4, 4)
    x, visible = masked(TARGET, TARGET_REAL), TARGET_REAL[:, None, None]
    assert_close(block(x), reference.block(block, numpy(x), visible))
    assert_close(
        block(x, attention_bias=bias), reference.block(block, numpy(x), visible, bias=bias)
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_decoder_follows_the_formulas_with_each_sides_own_mask(options):
    block = built(kt.DecoderBlock, TARGET, MEMORY, **options)
    x, visible = masked(TARGET, TARGET_REAL), TARGET_REAL[:, None, None] & np.tri(4, dtype=bool)
    expected = reference.block(block, numpy(x), visible, MEMORY, MEMORY_REAL[:, None, None])
    assert_close(block(x, masked(MEMORY, MEMORY_REAL)), expected)
    assert_close(block(numpy(x), MEMORY, mask=TARGET_REAL, memory_mask=MEMORY_REAL), expected)


def test_options_reach_the_parts():
    block = built(kt.DecoderBlock, TARGET, MEMORY, **OPTIONS[3], attention_scale=0.5, key_dim=6)
    attention = block.self_attention
    assert (attention.num_key_value_heads, attention.rotary_base, attention.scale) == (2, 100, 0.5)
    assert tuple(attention.key_dense.kernel.shape) == (16, 12)
    assert block.cross_attention.rotary_base is None
    assert not [weight for weight in block.weights if weight.name in ("bias", "beta")]


def test_decoder_without_memory_has_no_cross_attention():
    block = built(kt.DecoderBlock, TARGET)
    assert_close(block(TARGET), reference.block(block, TARGET, np.tri(4, dtype=bool)))
    assert block.count_params() == built(kt.EncoderBlock, TARGET).count_params()
    with pytest.raises(kt.InputError, match="built without `memory`"):
        block(TARGET, MEMORY)


@pytest.mark.parametrize("position", [1, 2, 3])
def test_a_later_token_leaves_earlier_outputs_unchanged(position):
    block, changed = built(kt.DecoderBlock, TARGET, MEMORY), TARGET.copy()
    changed[:, position] *= -1
    before, after = numpy(block(TARGET, MEMORY)), numpy(block(changed, MEMORY))
    assert_close(after[:, :position], before[:, :position], 1e-6)
    assert np.abs(after - before)[:, position].max() > 0.1


@pytest.mark.parametrize(
    ("option", "part"),
    [
        ("dropout", "feed_forward_residual"),
        ("attention_dropout", "self_attention"),
        ("activation_dropout", "feed_forward"),
    ],
)
def test_each_dropout_acts_alone_and_only_in_training(option, part):
    block = built(kt.EncoderBlock, TARGET, **{"dropout": 0.0, option: 0.5})
    parts = ("feed_forward_residual", "self_attention", "feed_forward")
    assert [name for name in parts if getattr(block, name).dropout.rate] == [part]
    assert_close(block(TARGET), reference.block(block, TARGET, True))
    assert np.abs(numpy(block(TARGET, training=True)) - numpy(block(TARGET))).max() > 0.01


def test_blocks_return_their_scores():
    outputs, scores = built(kt.DecoderBlock, TARGET, MEMORY)(
        TARGET, MEMORY, memory_mask=MEMORY_REAL, return_attention_scores=True
    )
    assert tuple(outputs.shape) == TARGET.shape
    assert not np.triu(numpy(scores["self_attention"]), 1).any()
    assert not numpy(scores["cross_attention"])[0, :, :, 5:].any()


@pytest.mark.parametrize("filler", [np.nan, np.inf, 1e30])
def test_any_filler_in_the_padding_leaves_outputs_and_gradients_as_they_are(filler):
    block = built(kt.DecoderBlock, TARGET, MEMORY)

    def with_filler(value):
        x, memory = (
            np.where(real[:, :, None], array, value).astype("float32")
            for array, real in ((TARGET, TARGET_REAL), (MEMORY, MEMORY_REAL))
        )
        weights = keras.ops.array(TARGET_REAL[:, :, None], "float32")
        masks = {"mask": TARGET_REAL, "memory_mask": MEMORY_REAL}
        return outputs_and_gradients(block, lambda *x: block(*x, **masks) * weights, x, memory)

    for found, expected in zip(with_filler(filler), with_filler(0), strict=True):
        assert_close(found, expected)


def test_a_video_attends_within_each_frame_or_over_all():
    video = floats(2, 3, 2, 2, 16)
    for axes, batch in (((2, 3), 6), (None, 2)):
        block = built(kt.EncoderBlock, video, attention_axes=axes)
        expected = reference.block(block, video.reshape(batch, -1, 16), True)
        assert_close(block(video), expected.reshape(video.shape))


def test_options_for_weights_reach_every_projection():
    options = {"kernel_regularizer": "l2", "bias_constraint": "non_neg", "bias_initializer": "ones"}
    block = kt.DecoderBlock(4, 24, kernel_initializer="he_normal", **options)
    block(TARGET, MEMORY)
    kernels, biases = ([w for w in block.weights if w.name == name] for name in ("kernel", "bias"))
    assert_close(sum(block.losses), sum(0.01 * (numpy(w) ** 2).sum() for w in kernels))
    assert len({numpy(w).tobytes() for w in kernels}) == len(biases) == 10
    assert np.mean([numpy(w).var() * w.shape[0] for w in kernels]) == pytest.approx(2, 0.15)
    assert all(numpy(w).min() == 1 and not numpy(w.constraint(-w)).any() for w in biases)


def test_keras_nlps_order_of_arguments_is_pointed_out():
    with pytest.warns(UserWarning, match=r"num_heads=64 and ff_dim=4.*keras-nlp"):
        kt.EncoderBlock(64, 4)


@pytest.mark.tensorflow
def test_ragged_input_is_called_by_its_name():
    import tensorflow as tf

    ids = tf.ragged.constant([[1, 2], [3]])
    for layer in (kt.PositionalEmbedding(VOCAB, 8), kt.EncoderBlock(2, 8)):
        for ragged in (ids, keras.Input((None, 8), ragged=True)):
            with pytest.raises(kt.InputError, match="ragged.*to_tensor"):
                layer(ragged)


@pytest.mark.tensorflow
def test_xla_does_not_repeat_the_last_row_of_a_table():
    import tensorflow as tf

    embed = kt.PositionalEmbedding(VOCAB, 8, positions="learned", max_length=4)
    embed.build()
    compiled = tf.function(embed, [tf.TensorSpec([None, None], tf.int32)], jit_compile=True)
    assert np.isnan(numpy(compiled([[1, VOCAB]]))).all(-1).tolist() == [[False, True]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="longer_than_max_length_4"):
        compiled(IDS)


def test_help_shows_the_options():
    assert {"norm_first", "rotary_base"} <= set(inspect.signature(kt.DecoderBlock).parameters)


@keras.saving.register_keras_serializable("tests")
def squared_relu(x):
    return keras.ops.relu(x) ** 2


def classifier_layers(**options):
    blocks = [kt.EncoderBlock(2, 16, 0.0, **options) for _ in range(2)]
    pooling = keras.layers.GlobalAveragePooling1D()
    return [kt.PositionalEmbedding(VOCAB, 8), *blocks, pooling, keras.layers.Dense(2)]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = classifier_layers()

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: keras.Sequential(classifier_layers()), Subclassed])
def test_a_stack_trains_compiled_and_keeps_its_mask(make, capsys):
    model = make()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05), loss, jit_compile=keras.backend.backend() != "torch")
    losses = model.fit(IDS, np.array([0, 1, 1, 0]), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert_close(model.predict(np.pad(IDS, [(0, 0), (0, 3)]), verbose=0), model(IDS))
    model.summary(expand_nested=True)
    assert "EncoderBlock" in capsys.readouterr().out


def test_a_users_activation_is_saved(tmp_path):
    model = keras.Sequential([keras.Input((None,)), *classifier_layers(activation=squared_relu)])
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(IDS), model(IDS))
