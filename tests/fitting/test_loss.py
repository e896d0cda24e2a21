import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.backend import cross_entropy
from tests import reference, support
from tests.support import assert_close, floats, numpy, padded_ids, perturbed, teacher_forcing

SOURCE, LABELS = padded_ids([3, 6, 2, 4]), padded_ids([7, 6, 1, 2], seed=1)
INPUTS, REAL = teacher_forcing(SOURCE, LABELS), LABELS != 0


@pytest.fixture
def model():
    return perturbed(support.small_model())


def evaluate(model, inputs=INPUTS, labels=LABELS, **arguments):
    return model.evaluate(inputs, labels, batch_size=2, verbose=0, return_dict=True, **arguments)


def test_logs_are_exact_per_real_token_whatever_the_padding(model):
    model.compile()
    logits = numpy(model(INPUTS))
    expected = {
        "loss": reference.cross_entropy(LABELS, logits, 0.1)[REAL].mean(),
        "perplexity": np.exp(reference.cross_entropy(LABELS, logits)[REAL].mean()),
        "accuracy": (logits.argmax(-1) == LABELS)[REAL].mean(),
    }
    assert expected["accuracy"] > 0
    assert evaluate(model) == pytest.approx(expected, 1e-5)
    source, labels = (np.pad(ids, [(0, 0), (0, 5)]) for ids in (SOURCE, LABELS))
    assert evaluate(model, teacher_forcing(source, labels), labels) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("shape", [(4,), (4, 7)])
def test_sample_weights_give_a_weighted_mean(model, shape):
    model.compile()
    given = np.abs(floats(*shape))
    losses = reference.cross_entropy(LABELS, numpy(model(INPUTS)), 0.1)
    expected = np.average(losses, weights=given.reshape(4, -1) * REAL)
    assert evaluate(model, sample_weight=given)["loss"] == pytest.approx(expected, 1e-5)


def per_token(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def already_masked(labels, logits):
    real = ops.cast(labels != 0, "float32")
    return ops.sum(per_token(labels, logits) * real) / ops.sum(real)


@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
        per_token,
        already_masked,
    ],
)
def test_a_users_loss_and_metric_count_real_tokens(model, loss):
    model.compile(loss=loss, metrics=[keras.metrics.SparseTopKCategoricalAccuracy(3, name="top")])
    logits = numpy(model(INPUTS))
    in_top = (np.argsort(-logits)[..., :3] == LABELS[..., None]).any(-1)
    expected = {
        "loss": reference.cross_entropy(LABELS, logits)[REAL].mean(),
        "top": in_top[REAL].mean(),
    }
    assert evaluate(model) == pytest.approx(expected, 1e-5)


def test_labels_that_a_loss_ignores_may_be_negative(model):
    model.compile(keras.optimizers.SGD(0.0), keras.losses.SparseCategoricalCrossentropy(True, -100))
    logs = model.fit(INPUTS, np.where(REAL, LABELS, -100), verbose=0).history
    expected = reference.cross_entropy(LABELS, numpy(model(INPUTS)))[REAL].mean()
    assert [logs["loss"][0], np.log(logs["perplexity"][0])] == pytest.approx([expected] * 2, 1e-5)


def test_a_loss_on_probabilities_is_refused(model):
    with pytest.raises(kt.InputError, match="from_logits=True"):
        model.compile(loss="sparse_categorical_crossentropy")


@pytest.mark.tensorflow
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_fast_loss_equals_the_portable_one_with_its_gradient(smoothing):
    import tensorflow as tf

    logits, labels = (
        tf.constant(floats(6, 9) * [[1], [1], [1], [1], [40], [400]], "float32"),
        tf.range(6),
    )
    results = []
    for function in (cross_entropy.cross_entropy, cross_entropy.portable):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = function(labels, logits, smoothing) * floats(6)
        results.append((losses, tape.gradient(losses, logits)))
    for fast, portable in zip(*results, strict=True):
        assert_close(fast, portable, 1e-5)


def test_an_all_padding_row_gives_finite_outputs_and_gradients_in_float16():
    model = support.small_model(dtype="mixed_float16")
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=8.0))
    source, labels = padded_ids([3, 0]), padded_ids([2, 0])
    inputs, before = {"source": source, "target": labels}, model.get_weights()
    assert np.isfinite(numpy(model(inputs))).all()
    model.train_on_batch(inputs, labels)
    # Loss scaling skips an update whose gradients are not finite.
    assert 0 < np.abs(model.get_weights()[0] - before[0]).max() < np.inf


def test_float16_layers_get_loss_scaling():
    model = support.small_model(dtype="mixed_float16")
    model.compile()
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


def test_lora_trains_only_its_factors_and_is_merged_on_saving(model, tmp_path):
    for weight in model.weights:
        weight.trainable = False
    block = next(layer for layer in model.layers if isinstance(layer, kt.DecoderBlock))
    dense = block.self_attention.value_dense
    dense.enable_lora(2)
    assert {w.name for w in model.trainable_weights} == {"lora_kernel_a", "lora_kernel_b"}
    model.compile(keras.optimizers.SGD(0.5))
    model.train_on_batch(INPUTS, LABELS)
    assert numpy(dense.lora_kernel_b).any()
    model.save(tmp_path / "m.keras")
    assert_close(kt.load_model(tmp_path / "m.keras")(INPUTS), model(INPUTS))


def test_validation_sees_the_moving_average(model):
    model.compile(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.9))
    seen = []
    saver = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
    fit = {"validation_data": (INPUTS, LABELS), "callbacks": [saver], "verbose": 0}
    history = model.fit(INPUTS, LABELS, epochs=4, **fit)
    support.assert_same_weights(seen[-1], model.get_weights())
    # `fit` ends by putting the average in the model.
    assert history.history["val_loss"][-1] == pytest.approx(evaluate(model)["loss"], 1e-5)


@pytest.mark.parametrize("step", [1, 100, 4000, 90_000])
def test_the_schedule_is_the_papers(step):
    schedule = kt.WarmupSchedule((512 * 4000) ** -0.5, 4000)
    expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
    assert float(schedule(step - 1)) == pytest.approx(expected, 1e-5)
