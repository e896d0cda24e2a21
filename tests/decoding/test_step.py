"""The step that is derived from a graph gives that graph's full pass."""

import warnings

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.decoding.replay import replay
from keras_transformer.decoding.replay.probe import Probe
from keras_transformer.decoding.replay.step import CachedStep
from tests import reference
from tests.decoding import graphs
from tests.decoding.graphs import around, model_of
from tests.support import VOCAB, WIDTH, assert_close, numpy, padded_ids, perturbed, teacher_forcing

SOURCE = padded_ids([7, 3])

CACHEABLE = {
    "post-norm": around(),
    "pre-norm, learned": around(
        positions={"positions": "learned", "max_length": 9}, norm_first=True
    ),
    "rotary, grouped": around(rotary_base=100.0, num_key_value_heads=2, key_dim=6, value_dim=3),
    "rms, gated, no bias": around(normalization="rms", activation="swiglu", use_bias=False),
    "fused, dropouts": around(fused_attention=True, attention_dropout=0.5, activation_dropout=0.5),
    "window, gate, qk_norm": around(sliding_window=3, use_gate=True, qk_norm=True),
    "alibi": graphs.biased(lambda: kt.AlibiBias(4)),
    "t5 bias": graphs.biased(lambda: kt.RelativePositionBias(4, 8, 6)),
    "reused block, adapter": graphs.reused_block_and_adapter,
    "bare attention, GRU encoder": graphs.bare_attention_over_recurrent_encoder,
    "convolutional encoder": graphs.convolutional_encoder,
    "block in a wrapper": around(decode=lambda x: graphs.Wrapper()(x)),
    "a user's protocol": around(decode=lambda x: graphs.CachedRunningSum()(x)),
}

UNCACHEABLE = {
    "gru": lambda x: graphs.gru(name="culprit")(x),
    "far convolution": lambda x: keras.layers.Conv1D(
        16, 2, padding="causal", dilation_rate=5, name="culprit"
    )(x * 1),
    "block in a closed wrapper": lambda x: graphs.ClosedWrapper(name="culprit")(x),
    "no protocol": lambda x: graphs.RunningSum(name="culprit")(x),
    "wrong protocol": lambda x: graphs.WronglyCachedRunningSum(name="culprit")(x),
}


@pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")
@pytest.mark.parametrize("name", CACHEABLE)
def test_cached_logits_equal_the_full_pass(name):
    model, width = model_of(CACHEABLE[name]), 3
    target = padded_ids([6] * 2 * width, seed=1)
    full = numpy(model({"source": np.repeat(SOURCE, width, 0), "target": target}))
    source = {"source": ops.convert_to_tensor(SOURCE)}
    step = CachedStep(model.replay.graph, source, kt.Decoding(2, width, max_length=8))
    cache = step.empty_cache
    for index in range(6):
        position = ops.convert_to_tensor(index, "int32")
        logits, cache = step(ops.convert_to_tensor(target[:, index]), position, cache)
        assert_close(logits, full[:, index], 2e-4)
    assert model.replay.verdict == (True, True)


def assert_scores_follow_the_full_pass(model, found):
    for rank in range(found.tokens.shape[1]):
        labels = found.tokens[:, rank]
        losses = reference.cross_entropy(labels, numpy(model(teacher_forcing(SOURCE, labels))))
        real = labels != 0
        expected = -(losses * real).sum(1) / ((5 + real.sum(1)) / 6) ** 0.6
        assert_close(found.scores[:, rank], expected, 1e-3)


@pytest.mark.parametrize("name", ["t5 bias", "bare attention, GRU encoder", "a user's protocol"])
def test_the_compiled_search_reorders_every_cache(name):
    model = model_of(CACHEABLE[name])
    found = model.generate(SOURCE, n_best=4, max_length=7, min_length=5)
    assert_scores_follow_the_full_pass(model, found)


@pytest.mark.parametrize("name", UNCACHEABLE)
def test_what_cannot_be_cached_is_named_once_and_decoded_correctly(name):
    model = model_of(around(decode=UNCACHEABLE[name]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kt.DecodingWarning)
        for _ in range(2):
            found = model.generate(SOURCE, n_best=2, max_length=8, min_length=7)
    (message,) = [str(w.message) for w in caught if w.category is kt.DecodingWarning]
    assert "without a cache" in message and "'culprit'" in message
    assert_scores_follow_the_full_pass(model, found)


@pytest.mark.parametrize(
    "decode",
    [
        lambda x: kt.EncoderBlock(2, 8, name="culprit")(x),
        lambda x: kt.MultiHeadAttention(2, name="culprit")(x, x),
    ],
)
def test_attention_that_looks_ahead_is_not_cached(decode):
    with pytest.warns(kt.DecodingWarning, match="'culprit' cannot be cached"):
        assert not model_of(around(decode=decode)).replay.verdict.cacheable


def test_a_lost_mask_is_reported_by_layer_name():
    model = model_of(around(encode=lambda x: graphs.Unmasking(name="culprit")(x)))
    with pytest.warns(kt.DecodingWarning, match="'culprit' loses the padding mask"):
        assert model.replay.verdict == (True, False)


def test_a_layer_that_keeps_the_mask_but_ignores_it_is_named():
    class Centre(graphs.RunningSum):
        def call(self, inputs):
            return inputs - ops.sum(inputs, axis=1, keepdims=True)

    model = model_of(around(encode=lambda x: Centre(name="culprit")(x)))
    with pytest.warns(kt.DecodingWarning, match="'culprit' ignores the padding mask"):
        assert not model.replay.verdict.ignores_padding


class Head(keras.Layer):
    """Gives probabilities by way of `normalize`, which no look at the layer can show."""

    def __init__(self, normalize, **kwargs):
        super().__init__(**kwargs)
        self.normalize, self.supports_masking = normalize, True

    def call(self, inputs):
        return self.normalize(inputs)


def nested_softmax():
    head = keras.Sequential([keras.layers.Activation("softmax")])
    head.supports_masking = True
    return head


@pytest.mark.parametrize(
    ("head", "probabilities"),
    [
        (nested_softmax, True),
        (lambda: Head(lambda x: ops.exp(x) / ops.sum(ops.exp(x), -1, keepdims=True)), True),
        (lambda: Head(ops.log_softmax), False),
    ],
    ids=["nested", "by hand", "log-probabilities"],
)
def test_probabilities_are_told_by_their_values_and_searched_as_logits(head, probabilities):
    plain = model_of(around())
    model = kt.Seq2Seq(plain.input, head()(plain.replay.graph.logits))
    assert model.replay.gives_probabilities == probabilities
    found = model.generate(SOURCE, n_best=2, max_length=5)
    assert_scores_follow_the_full_pass(plain, found)
    labels = found.tokens[:, 1]
    expected = -reference.cross_entropy(labels, numpy(plain(teacher_forcing(SOURCE, labels))))
    assert_close(model.score(SOURCE, labels).per_token, expected * (labels != 0))


@pytest.mark.tensorflow
def test_keras_keeps_the_input_of_its_softmax():
    model = model_of(lambda *inputs: nested_softmax()(around()(*inputs) * 1000))
    logits = model.replay.logits({"source": SOURCE}, ops.convert_to_tensor(SOURCE))
    assert np.ptp(numpy(logits), axis=-1).min() > 100  # No float32 probability is that small.


def sleeping_model():
    """Its running sum has no effect while the layer `gate` is zero."""
    gate = keras.layers.Dense(WIDTH, use_bias=False, name="gate")
    model = model_of(around(decode=lambda x: x + graphs.RunningSum()(gate(x))))
    awake = model.get_weights()
    gate.kernel.assign(np.zeros((WIDTH, WIDTH)))
    return model, gate, awake


def load_weights(model, gate, awake, folder):
    other = sleeping_model()[0]
    other.set_weights(awake)
    other.save_weights(folder / "m.weights.h5")
    model.load_weights(folder / "m.weights.h5")


def train_the_wrapped_model(model, gate, awake, folder):
    plain = keras.Model(model.input, model.output)
    plain.compile("sgd", "mse", run_eagerly=True)
    plain.train_on_batch({"source": SOURCE, "target": SOURCE}, np.ones((2, 7, VOCAB)))


@pytest.mark.parametrize(
    "wake",
    [
        lambda model, gate, awake, folder: model.set_weights(awake),
        lambda model, gate, awake, folder: gate.kernel.assign(np.eye(WIDTH)),
        load_weights,
        train_the_wrapped_model,
    ],
    ids=["set_weights", "assign", "load_weights", "training"],
)
def test_any_change_of_weights_causes_a_new_trial(wake, tmp_path):
    model, gate, awake = sleeping_model()
    assert model.replay.verdict.cacheable
    wake(model, gate, awake, tmp_path)
    with pytest.warns(kt.DecodingWarning, match="without a cache"):
        assert not model.replay.verdict.cacheable


@pytest.fixture
def trials(monkeypatch):
    made = []
    monkeypatch.setattr(replay, "Probe", lambda *args: made.append(1) or Probe(*args))
    return made


def test_a_trial_is_not_repeated_without_need(trials):
    own, plain = sleeping_model()[0], model_of(around())
    for _ in range(2):
        assert own.replay.verdict == perturbed(plain).replay.verdict == (True, True)
    assert len(trials) == 2


def test_fit_reports_a_lost_mask_and_does_not_try_a_plain_graph(trials):
    def fit(model):
        model.compile(run_eagerly=True)
        model.fit(teacher_forcing(SOURCE, SOURCE), SOURCE, verbose=0)

    fit(model_of(around()))
    assert not trials
    with pytest.warns(kt.DecodingWarning, match="will learn from .*'culprit' loses the padding"):
        fit(model_of(around(encode=lambda x: graphs.Unmasking(name="culprit")(x))))
