"""A rollout equals the loop that a user would write around `model(...)`."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_transformer as kt
from keras_transformer.decoding.replay.step import CachedStep
from tests.decoding import graphs
from tests.support import assert_close, floats, numpy, perturbed

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")

PAST, KNOWN = floats(2, 9, 5), floats(2, 4, 3, seed=1)


def forecaster(names=("source", "target"), between=lambda x: x, **block):
    past, known = keras.Input((None, 5), name=names[0]), keras.Input((6, 3), name=names[1])
    memory = kt.EncoderBlock(2, 8)(kt.PositionEncoding()(layers.Dense(8)(past)))
    x = between(kt.PositionEncoding()(layers.Dense(8)(known)))
    outputs = layers.Dense(3)(kt.DecoderBlock(2, 8, **block)(x, memory))
    return perturbed(keras.Model(dict(zip(names, (past, known), strict=True)), outputs))


def by_hand(model, steps, target=KNOWN, inputs=lambda x: {"source": PAST, "target": x}):
    for _ in range(steps):
        given = keras.tree.map_structure(keras.ops.array, inputs(target))
        target = np.concatenate([target, numpy(model.call(given))[:, -1:]], axis=1)
    return target[:, -steps:]


def test_it_predicts_saves_and_follows_the_models_weights(tmp_path, monkeypatch):
    model = forecaster(("past", "known"), sliding_window=3, rotary_base=10.0)
    rollout, batch = kt.Rollout(model, steps=5), {"past": PAST, "known": KNOWN}
    perturbed(model)
    expected = by_hand(model, 5, inputs=lambda x: batch | {"known": x})
    reads, read = [], CachedStep.read
    monkeypatch.setattr(CachedStep, "read", lambda *x, **k: reads.append(1) or read(*x, **k))
    assert_close(rollout.predict(batch, verbose=0), expected)
    assert reads
    rollout.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(loaded(batch), expected)
    assert loaded.output_shape == (None, 5, 3)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_decoder_alone(steps):
    stack = [layers.Dense(8), graphs.CachedRunningSum(), kt.DecoderBlock(2, 8), layers.Dense(3)]
    model = perturbed(keras.Sequential([keras.Input((None, 3)), *stack]))
    assert_close(kt.Rollout(model, steps)(KNOWN), by_hand(model, steps, inputs=lambda x: x))


def asleep(x):
    return x + graphs.RunningSum()(layers.Dense(8, kernel_initializer="zeros")(x))


@pytest.mark.parametrize(
    "between",
    [lambda x: kt.EncoderBlock(2, 8)(x), lambda x: layers.Masking()(x), asleep],
    ids=["looks ahead", "masked", "mixes positions"],
)
def test_what_cannot_be_cached_is_still_right(between):
    model = forecaster(between=between)
    with pytest.warns(kt.DecodingWarning, match="without a cache"):
        rollout = kt.Rollout(model, 3)
    assert_close(rollout.predict({"source": PAST, "target": KNOWN}, verbose=0), by_hand(model, 3))


@pytest.mark.tensorflow
def test_it_exports_for_any_length_and_compiles(tmp_path):
    import tensorflow as tf

    model = forecaster(sliding_window=3)
    rollout = kt.Rollout(model, 4)
    rollout.export(tmp_path / "export", verbose=False)
    serve = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    for known in (KNOWN, KNOWN[:, :1]):
        (found,) = serve(source=PAST, target=known).values()
        assert_close(found, by_hand(model, 4, known))
    compiled = tf.function(rollout, jit_compile=True, autograph=False)
    assert_close(compiled({"source": PAST, "target": KNOWN}), by_hand(model, 4))


def test_errors_name_the_cause():
    with pytest.raises(kt.InputError, match="`Rollout` one of floats"):
        kt.Seq2Seq.from_model(forecaster())
    with pytest.raises(kt.InputError, match="needs the 3 features"):
        kt.Rollout(keras.Sequential([keras.Input((None, 3)), layers.Dense(2)]), 2)
    with pytest.raises(kt.InputError, match="`steps`.*Received: 0"):
        kt.Rollout(forecaster(), 0)
