"""Two replicas give what one device gives."""

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.fitting.cluster import Cluster
from tests import support
from tests.support import assert_close, assert_same_weights, floats, padded_ids, teacher_forcing

pytestmark = [pytest.mark.tensorflow, pytest.mark.slow]

# The first replica gets many tokens and the second few; then one gets no row at all.
SOURCE, LABELS = padded_ids([6, 5, 7, 2, 1, 3]), padded_ids([9, 8, 9, 1, 2, 4], seed=1)
INPUTS, WEIGHTS = teacher_forcing(SOURCE, LABELS), np.abs(floats(6))
LIMIT = 0.8  # Of the norm of a column of the last kernel.


@pytest.fixture(scope="module")
def strategies(mirrored):
    import tensorflow as tf

    return tf.distribute.get_strategy(), mirrored


def slim_model(dtype=None, dropout=0.0):
    """One attention layer, penalties of each kind and a constraint: quick to trace."""
    keras.utils.set_random_seed(0)
    source, target = support.id_inputs()
    embed = kt.PositionalEmbedding(support.VOCAB, 8, dropout, dtype=dtype)
    x = kt.MultiHeadAttention(2, use_bias=False, dtype=dtype)(embed(target), embed(source))
    penalty = keras.regularizers.L2(1e-3)
    penalties = dict.fromkeys(("kernel_regularizer", "activity_regularizer"), penalty)
    limit = keras.constraints.MaxNorm(LIMIT)
    output = keras.layers.Dense(11, **penalties, kernel_constraint=limit, dtype=dtype)
    return kt.Seq2Seq({"source": source, "target": target}, output(x))


def trained(strategy, optimizer, batch_size, make=slim_model, data=(INPUTS, LABELS), **fit):
    with strategy.scope():
        model = make()
        model.compile(optimizer())
    history = model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0, **fit)
    return model, {name: values[-1] for name, values in history.history.items()}


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(1.0),
        lambda: keras.optimizers.SGD(1.0, global_clipnorm=0.1),
        lambda: keras.optimizers.SGD(1.0, clipvalue=0.01),
        lambda: keras.optimizers.AdamW(0.01, epsilon=1e-3, clipnorm=0.05, use_ema=True),
        lambda: kt.Recipe(algorithm="muon", weight_decay=0.1, warmup_steps=1).optimizer(),
    ],
    ids=["plain", "global norm", "value", "adamw", "muon"],
)
def test_updates_and_logs_on_lopsided_batches_equal_one_devices(strategies, optimizer):
    fit = {"sample_weight": WEIGHTS, "validation_data": (INPUTS, LABELS)}
    (one, logs), (two, distributed_logs) = (trained(s, optimizer, 5, **fit) for s in strategies)
    assert_same_weights(two.get_weights(), one.get_weights(), 1e-5)
    assert distributed_logs == pytest.approx(logs, 1e-5)
    assert np.abs(one.get_weights()[0] - slim_model().get_weights()[0]).max() > 1e-3


def test_one_devices_update_is_the_gradient_of_the_mean_per_token(strategies):
    import tensorflow as tf

    model, _ = trained(strategies[0], lambda: keras.optimizers.SGD(1.0), 6)
    fresh = slim_model()
    with tf.GradientTape() as tape:
        losses = keras.losses.categorical_crossentropy(np.eye(11)[LABELS], fresh(INPUTS), True, 0.1)
        loss = tf.reduce_mean(losses[LABELS != 0]) + sum(fresh.losses)
    steps = map(tf.convert_to_tensor, tape.gradient(loss, fresh.weights))
    expected = [
        weight - step.numpy() for weight, step in zip(fresh.get_weights(), steps, strict=True)
    ]
    norms = np.linalg.norm(expected[-2], axis=0)
    assert norms.max() > LIMIT
    expected[-2] *= np.minimum(LIMIT / norms, 1)
    assert_same_weights(model.get_weights(), expected, 1e-5)


def test_a_summed_loss_counts_the_penalty_on_weights_once_for_an_update(strategies):
    def weights(strategy, batch_size, **options):
        with strategy.scope():
            model = without_activity_penalty()
            model.compile(keras.optimizers.SGD(0.1, **options), kt.SequenceLoss(reduction="sum"))
        model.fit(INPUTS, LABELS, batch_size=batch_size, shuffle=False, verbose=0)
        return model.get_weights()

    parts = weights(strategies[1], 5, gradient_accumulation_steps=2)
    assert_same_weights(parts, weights(strategies[0], 6), 1e-5)


def without_activity_penalty(dtype=None):
    model = slim_model(dtype)
    model.layers[-2].activity_regularizer = None
    return model


@pytest.mark.parametrize("replicas", [1, 2])
def test_accumulated_batches_equal_one_large_batch(strategies, replicas, tmp_path):
    def sgd(**options):
        return lambda: keras.optimizers.SGD(1.0, global_clipnorm=0.3, **options)

    whole, _ = trained(strategies[0], sgd(), 6, epochs=2)
    parts, _ = trained(strategies[replicas - 1], sgd(gradient_accumulation_steps=2), 3, epochs=2)
    assert_same_weights(parts.get_weights(), whole.get_weights(), 1e-5)
    assert parts.optimizer.iterations.numpy() == 2
    assert parts.get_compile_config()["optimizer"]["config"]["gradient_accumulation_steps"] == 2


@pytest.mark.parametrize(
    ("policy", "accumulation"),
    [("mixed_float16", None), ("mixed_float16", 2), ("mixed_bfloat16", 2)],
)
def test_half_precision_on_two_devices_follows_float32(strategies, policy, accumulation):
    def sgd():
        return keras.optimizers.SGD(0.5, gradient_accumulation_steps=accumulation, clipvalue=0.1)

    full, _ = trained(strategies[0], sgd, 3, without_activity_penalty)
    half, _ = trained(strategies[1], sgd, 3, lambda: without_activity_penalty(policy))
    assert_same_weights(half.get_weights(), full.get_weights(), 4e-3)
    assert np.abs(full.get_weights()[-1]).max() > 0.02


def test_an_overflow_skips_the_update_and_lowers_the_scale(strategies):
    def overflowing():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=2.0**40)

    model, _ = trained(
        strategies[1], overflowing, 6, lambda: without_activity_penalty("mixed_float16")
    )
    assert_same_weights(model.get_weights(), slim_model().get_weights())
    assert float(model.optimizer.dynamic_scale.numpy()) == 2.0**39


def test_dropout_differs_between_replicas(strategies):
    strategy = strategies[1]
    model, _ = trained(strategy, keras.optimizers.SGD, 6, lambda: slim_model(dropout=0.5))
    outputs = strategy.run(lambda: model(INPUTS, training=True))
    first, second = strategy.experimental_local_results(outputs)
    assert np.abs(first - second).max() > 0.01


def test_predict_keeps_the_order_of_uneven_batches(strategies):
    with strategies[1].scope():
        model = slim_model()
    assert_close(model.predict(INPUTS, batch_size=5, verbose=0), slim_model()(INPUTS))


def test_steps_per_execution_changes_nothing(strategies):
    one, _ = trained(strategies[0], keras.optimizers.SGD, 2)
    with strategies[1].scope():
        model = slim_model()
        model.compile(keras.optimizers.SGD(), steps_per_execution=2)
    model.fit(INPUTS, LABELS, batch_size=2, shuffle=False, verbose=0)
    assert_same_weights(model.get_weights(), one.get_weights(), 1e-5)


class Mixed(kt.ExactFit, keras.Model):
    pass


@pytest.mark.parametrize("task", ["classifier", "tagger", "summed"])
def test_any_model_on_two_replicas_equals_stock_keras_on_one(strategies, task):
    def fitted(kind, strategy):
        with strategy.scope():
            keras.utils.set_random_seed(0)
            ids = support.id_inputs()[0]
            x = kt.FeedForward(4)(kt.PositionalEmbedding(support.VOCAB, 8)(ids))
            x = x if task == "tagger" else keras.layers.GlobalAveragePooling1D()(x)
            model = kind(ids, keras.layers.Dense(2, kernel_regularizer="l2")(x))
            reduction = "sum" if task == "summed" else "sum_over_batch_size"
            loss = keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
            model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
        labels = SOURCE % 2 if task == "tagger" else SOURCE[:, 0] % 2
        model.fit(SOURCE, labels, batch_size=5, shuffle=False, verbose=0)
        return model.get_weights(), model.evaluate(SOURCE, labels, batch_size=6, verbose=0)

    stock, exact = fitted(keras.Model, strategies[0]), fitted(Mixed, strategies[1])
    assert_same_weights(exact[0], stock[0], 1e-5)
    assert exact[1] == pytest.approx(stock[1], 1e-5)


def test_keras_reads_the_length_that_the_replicas_agree_on(mirrored):
    import tensorflow as tf

    batches = mirrored.distribute_datasets_from_function(
        lambda _: tf.data.Dataset.range(5).batch(1)
    )
    assert (batches.cardinality, Cluster(mirrored).with_agreed_length(batches).cardinality) == (
        5,
        3,
    )


def test_a_parameter_server_is_refused_by_name(tmp_path):
    import tensorflow as tf

    strategy = object.__new__(tf.distribute.ParameterServerStrategy)  # Needs no cluster.
    with pytest.raises(kt.InputError, match="ParameterServerStrategy"):
        kt.train([("a", "b")], tmp_path, strategy=strategy)
