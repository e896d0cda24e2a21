"""The tuned training step gives what the plain one gives."""

import functools

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.backend import kernels
from tests import support
from tests.support import assert_close, assert_same_weights, floats, padded_ids, teacher_forcing

pytestmark = pytest.mark.tensorflow

SOURCE, LABELS = padded_ids([6, 5, 7, 2, 1, 3]), padded_ids([9, 8, 9, 1, 2, 4], seed=1)
INPUTS = teacher_forcing(SOURCE, LABELS)


def tied_model(extra=None, kind=kt.Seq2Seq, **compiled):
    source, target = support.id_inputs()
    embed = kt.PositionalEmbedding(support.VOCAB, 8)
    x = kt.DecoderBlock(2, 12, dropout=0.0, norm_first=True)(embed(target), embed(source))
    model = kind(
        {"source": source, "target": target}, embed(extra(x) if extra else x, reverse=True)
    )
    model.compile(keras.optimizers.SGD(1.0), **compiled)
    return model


def plain_step(model, rows, weights):
    """One SGD update by the textbook, with no code of ours but the layers. Returns the logs."""
    import tensorflow as tf

    labels = LABELS[rows]
    weights = (weights[rows, None] * (labels != 0)).astype("float32")
    with tf.GradientTape() as tape:
        logits = model({name: ids[rows] for name, ids in INPUTS.items()})
        hot = tf.one_hot(labels, support.VOCAB)
        smooth, sharp = (
            tf.reduce_sum(weights * tf.nn.softmax_cross_entropy_with_logits(target, logits))
            / weights.sum()
            for target in (0.9 * hot + 0.1 / support.VOCAB, hot)
        )
    for weight, gradient in zip(model.weights, tape.gradient(smooth, model.weights), strict=True):
        weight.assign_sub(tf.convert_to_tensor(gradient))
    accuracy = np.average(np.argmax(logits, -1) == labels, weights=weights)
    return {"loss": float(smooth), "perplexity": np.exp(sharp), "accuracy": accuracy}


def test_the_shorter_step_equals_the_textbook(monkeypatch):
    monkeypatch.setattr("keras_transformer.fitting.tf.tied_step.CHUNK_ROWS", 5)
    model, expected, weights = tied_model(), tied_model(), np.abs(floats(6))
    expected.set_weights(model.get_weights())
    assert model._shorter_step() is not None
    seen = []
    spy = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    model.fit(
        INPUTS, LABELS, 5, sample_weight=weights, shuffle=False, verbose=0, callbacks=[spy]
    )  # An odd batch, then a single row.
    assert seen[0] == pytest.approx(plain_step(expected, slice(0, 5), weights), 1e-4)
    plain_step(expected, slice(5, 6), weights)
    assert_same_weights(model.get_weights(), expected.get_weights(), 1e-4)


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_half_without_any_token_adds_nothing(eagerly):
    model, expected, weights = tied_model(run_eagerly=eagerly), tied_model(), np.arange(6.0) % 2
    expected.set_weights(model.get_weights())
    model.fit(INPUTS, LABELS, sample_weight=weights, shuffle=False, verbose=0)
    plain_step(expected, slice(None), weights)
    assert_same_weights(model.get_weights(), expected.get_weights(), 1e-4)


def test_labels_of_another_length_are_an_error():
    import tensorflow as tf

    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="[Rr]eshape"):
        tied_model().fit(INPUTS, LABELS[:, :-1], verbose=0)


class OwnLoss(kt.Seq2Seq):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(
    "settings",
    [
        {"metrics": ["sparse_categorical_accuracy"]},
        {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        {"loss": kt.SequenceLoss(reduction="sum")},
        {"kind": OwnLoss},
        {"extra": lambda x: keras.layers.BatchNormalization()(x)},
        {"extra": lambda x: keras.layers.Dense(8, kernel_regularizer="l2")(x)},
        {"extra": lambda x: keras.layers.Dense(8, activity_regularizer="l2")(x)},
        {"extra": lambda x: x - keras.ops.mean(x, axis=0, keepdims=True)},
    ],
)
def test_whatever_needs_the_logits_or_the_whole_batch_gets_them(settings):
    assert tied_model(**settings)._shorter_step() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.Adam(0.1, beta_2=0.98),
        lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5),
        lambda: keras.optimizers.Muon(0.1, adam_lr_ratio=0.5, weight_decay=0.3),
    ],
)
def test_fused_updates_equal_keras_own(make):
    from keras_transformer.fitting.tf.fused_updates import fuse

    shapes, results = [(5, 3), (3, 5), (4,)], []
    for prepare in (fuse, lambda optimizer: None):
        optimizer, rng = make(), np.random.default_rng(0)
        prepare(optimizer)
        weights = [keras.Variable(np.ones(shape, "float32")) for shape in shapes]
        for _ in range(3):
            gradients = [rng.normal(size=shape).astype("float32") for shape in shapes]
            optimizer.apply(list(map(keras.ops.convert_to_tensor, gradients)), weights)
        results.append([variable.numpy() for variable in (*weights, *optimizer.variables)])
        assert ("_backend_update_step" in vars(optimizer)) == (prepare is fuse)
    assert_same_weights(*results, 1e-4)


@pytest.mark.parametrize("rate", [0.001, 0.15, 0.9, 0.999])
def test_cheap_dropout_keeps_its_rate_and_the_mean(rate):
    import tensorflow as tf

    ones, seeds = tf.ones((37, 111)), keras.random.SeedGenerator(0)
    with kernels.tuned("training"), tf.GradientTape() as tape:
        tape.watch(ones)
        draws = [kernels.dropout(ones, rate, seeds) for _ in range(200)]
    assert np.mean(np.equal(draws, 0)) == pytest.approx(
        rate, abs=4 * (rate * (1 - rate) / 8e5) ** 0.5 + 4e-4
    )
    assert_close(np.unique(draws), [0, 1 / (1 - rate)], 1e-3)
    assert_close(tape.gradient(draws[0], ones), draws[0], 1e-6)


def outputs_and_gradients(function, inputs, weights, purpose):
    import tensorflow as tf

    # Free shapes, so that only the running graph learns which operands are broadcast.
    @tf.function(input_signature=[[tf.TensorSpec([None, None, x.shape[2]]) for x in inputs]])
    def run(inputs):
        with kernels.tuned(purpose), tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = function(*inputs)
            loss = tf.reduce_sum(tf.sin(outputs))
        return [outputs, *tape.gradient(loss, [*inputs, *weights])]

    return [tensor.numpy() for tensor in run(inputs)]


@pytest.mark.parametrize(
    "options, memory_rows, arguments",
    [
        ({}, 3, {}),
        ({"value_dim": 5, "rotary_base": 100.0}, 3, {"use_causal_mask": True}),
        ({"scale": 2.0}, 1, {"attention_mask": np.tri(4, 6, -1, bool)}),  # One query sees nothing.
        ({"num_key_value_heads": 1}, 3, {"attention_bias": floats(1, 2, 4, 6)}),
    ],
)
def test_tuned_attention_has_the_gradients_of_the_portable_one(options, memory_rows, arguments):
    layer, inputs = (
        kt.MultiHeadAttention(2, **options),
        [floats(3, 4, 8), floats(memory_rows, 6, 8)],
    )
    layer.build((None, None, 8), (None, None, 8))
    arguments = keras.tree.map_structure(
        lambda x: keras.ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x, arguments
    )
    tuned, portable = (
        outputs_and_gradients(functools.partial(layer, **arguments), inputs, layer.weights, purpose)
        for purpose in ("training", None)
    )
    assert_same_weights(tuned, portable, 1e-4)


def test_grappler_is_off_only_within_the_call():
    import tensorflow as tf

    from keras_transformer.backend.tf.tracing import without_grappler

    # Grappler makes this one `log1p`, which does not round a small x away.
    def log_of_sum():
        return tf.function(lambda x: tf.math.log(1 + x))(tf.constant(1e-10)).numpy()

    assert without_grappler(log_of_sum)() == 0
    assert log_of_sum() > 0
