"""A model that a user already has is searched, trained and saved as they wrote it."""

import warnings

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.decoding.replay.step import CachedStep
from tests import reference
from tests.decoding import graphs
from tests.model import layouts
from tests.model.layouts import decode, embedding, encode, ids
from tests.support import VOCAB, WIDTH, assert_close, floats, numpy, padded_ids, perturbed
from tests.support import teacher_forcing as forcing

pytestmark = [
    pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning"),
    # Keras says this of every nested model that is given a mask, which it does pass on.
    pytest.mark.filterwarnings("ignore:.*destroy the mask information.*"),
]

SOURCE, LABELS = padded_ids([7, 3]), padded_ids([4, 4], seed=1)
BATCH = forcing(SOURCE, LABELS)


def widened(array, length):
    return np.pad(array, [(0, 0), (0, length - array.shape[1])])


def by_names(model, source, target):
    return model({"encoder_inputs": source, "decoder_inputs": target})


def as_pair(model, source, target):
    return model((source, target))


def keyed():
    model = layouts.ByKey()
    model({"english": SOURCE, "spanish": LABELS})
    return model


# How to make each, and how its author calls it.
LAYOUTS = {
    "flat list": (layouts.flat, lambda model, source, target: model([target, source])),
    "nested": (layouts.nested, by_names),
    "nested, fixed": (
        lambda: layouts.nested(9),
        lambda model, *pair: by_names(model, *(widened(x, 9) for x in pair))[:, : pair[1].shape[1]],
    ),
    "subclass": (lambda: layouts.Pair(depth=2), as_pair),
    "two arguments": (layouts.TwoArguments, lambda model, source, target: model(target, source)),
    "keys": (keyed, lambda model, source, target: model({"english": source, "spanish": target})),
    "own layers": (layouts.own_layers, as_pair),
    "tied by hand": (layouts.TiedByHand, as_pair),
    "raw ops": (layouts.WithRawOps, as_pair),
}
MARKS = {
    **dict.fromkeys(["two arguments", "keys", "tied by hand"], pytest.mark.slow),
    "raw ops": pytest.mark.tensorflow,
}


def log_probs(output, probabilities):
    return np.log(numpy(output)) if probabilities else reference.log_softmax(numpy(output))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=MARKS.get(name, ())) for name in LAYOUTS],
)
def test_the_cached_step_equals_the_users_own_call(name):
    make, call = LAYOUTS[name]
    theirs = make()
    model = perturbed(kt.Seq2Seq.from_model(theirs))
    output = call(theirs, SOURCE, BATCH["target"])
    assert_close(model(BATCH), output)
    expected = log_probs(output, name in ("nested", "nested, fixed", "raw ops"))
    step = model.replay.step({"source": ops.convert_to_tensor(SOURCE)}, kt.Decoding(2, 1, 4))
    assert isinstance(step, CachedStep) and step.can_narrow
    cache = step.empty_cache
    for index, tokens in enumerate(BATCH["target"].T):
        logits, cache = step(ops.convert_to_tensor(tokens), ops.array(index, "int32"), cache)
        assert_close(ops.log_softmax(logits), expected[:, index], 2e-4)


def assert_search_follows(model, call, source=SOURCE):
    found = model.generate(source, max_length=4, min_length=3, length_penalty=0)
    labels = found.tokens[:, 0]
    losses = reference.cross_entropy(labels, numpy(call(**forcing(source, labels))))
    assert_close(found.scores[:, 0], -(losses * (labels != 0)).sum(1), 1e-3)
    assert_close(model.score(source, labels).per_sentence, found.scores[:, 0], 1e-3)


@pytest.mark.slow
def test_a_compiled_search_follows_weights_that_a_call_computes_on():
    theirs = layouts.TiedByHand()
    model = kt.Seq2Seq.from_model(theirs)
    for _ in range(2):
        assert_search_follows(perturbed(model), lambda source, target: theirs((source, target)))


def test_a_nested_model_runs_the_calls_of_the_flat_one():
    def layers(model):
        calls = kt.Seq2Seq.from_model(model).replay.graph.target_calls
        return [type(call.operation) for call in calls]

    assert layers(layouts.nested()) == layers(layouts.flat())


def test_opening_leaves_the_users_model_as_it_was():
    wrapper = graphs.Wrapper()
    graphs.model_of(graphs.around(decode=wrapper))
    with pytest.raises(AttributeError, match=r"never been called|no attribute .output"):
        _ = wrapper.block.output


@pytest.mark.slow
def test_a_call_that_reads_otherwise_on_symbolic_tensors_is_run_as_it_is():
    class TwoFaced(layouts.Pair):
        def call(self, inputs):
            return super().call(inputs) * (1 if isinstance(inputs[0], keras.KerasTensor) else 3)

    theirs = TwoFaced()
    with pytest.warns(kt.DecodingWarning, match="without a cache"):
        model = perturbed(kt.Seq2Seq.from_model(theirs))
        assert_search_follows(model, lambda source, target: theirs((source, target)))


def test_a_graph_that_needs_its_fixed_lengths_gets_them():
    source, target = ids("source", 8), ids("target", 5)
    summary = keras.layers.Dense(WIDTH)(ops.reshape(embedding()(source), (-1, 1, 8 * WIDTH)))
    hidden = embedding()(target) + floats(5, WIDTH) + summary
    model = kt.Seq2Seq([source, target], keras.layers.Dense(VOCAB)(hidden))
    assert (model.replay.source.max_length, model.replay.max_target_length) == (8, 5)
    with pytest.warns(kt.DecodingWarning, match="without a cache"):
        assert_search_follows(
            model, lambda source, target: model([widened(source, 8), widened(target, 5)])[:, :4]
        )
    with pytest.raises(kt.InputError, match="length 9 .*fixed length"):
        model.generate(padded_ids([9]))


def shortening(layer, features=False):
    source = keras.Input((None, 3), name="frames") if features else ids("words")
    target = ids("tokens")
    memory = kt.EncoderBlock(2, 8)(layer(source if features else embedding()(source)))
    return perturbed(kt.Seq2Seq([source, target], decode(target, memory)))


@pytest.mark.parametrize(
    ("layer", "least"),
    [
        (lambda: keras.layers.Conv1D(8, 9, strides=2), 9),
        (lambda: keras.layers.Conv1D(WIDTH, 4), 4),  # oneDNN takes 3, and returns stale memory.
        (lambda: keras.layers.MaxPooling1D(4), 4),
        (lambda: keras.layers.Conv1D(8, 3, strides=16, padding="same"), 1),
    ],
    ids=["valid", "as wide as its input", "pooling", "wide stride"],
)
def test_a_source_too_short_for_the_encoder_is_padded(layer, least):
    model, short = shortening(layer()), padded_ids([2])
    with pytest.warns(kt.DecodingWarning, match="depend on the source's padding"):
        logits = model.replay.logits({"source": ops.array(short)}, ops.array(LABELS[:1]))
    assert model.replay.source.min_length == least
    assert_close(logits, model([widened(short, max(least, 2)), BATCH["target"][:1]]))


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("features", [False, True])
def test_an_encoder_that_shortens_is_exported(features, tmp_path):
    model = shortening(keras.layers.Conv1D(8, 5, strides=2), features)
    with pytest.warns(kt.DecodingWarning):
        served = kt.ExportedModel(kt.export(model, tmp_path, signatures=[], max_length=4))
    for length in (1, 12):
        source = floats(1, length, 3) if features else padded_ids([length])
        own = model.generate(source, max_length=4)
        assert_close(served(source=source)["score"], own.scores[:, 0])


def with_heads(**choices):
    source, target = ids("audio"), ids("text")
    memory = encode(source)
    hidden = kt.DecoderBlock(2, 8)(embedding()(target), memory)
    heads = {"ctc": (VOCAB, memory), "tags": (5, hidden), "next": (VOCAB, hidden)}
    outputs = [keras.layers.Dense(size, name=name)(x) for name, (size, x) in heads.items()]
    return kt.Seq2Seq([source, target], outputs, **choices)


def test_search_ignores_further_outputs_also_after_loading(tmp_path):
    model = perturbed(with_heads())
    model.save(tmp_path / "m.keras")
    loaded = kt.load_model(tmp_path / "m.keras")
    assert loaded.output_names == ["ctc", "tags", "next"]
    assert not {"ctc", "tags"} & {call.name for call in loaded.replay.graph.calls}
    assert_search_follows(loaded, lambda source, target: model([source, target])[2])


@pytest.mark.slow
def test_fit_trains_every_output():
    model = with_heads()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss=dict.fromkeys(model.output_names, loss))
    model.fit(BATCH, [SOURCE, LABELS % 5, LABELS], verbose=0)
    assert all(numpy(model.get_layer(name).bias).any() for name in model.output_names)


def test_a_subclass_that_was_called_on_features_takes_them():
    class Transcriber(keras.Model):
        def __init__(self):
            super().__init__()
            self.front = keras.Sequential([keras.layers.Masking(), kt.Subsampling(2, filters=8)])
            self.embed, self.block = embedding(), kt.DecoderBlock(2, 8)

        def call(self, inputs):
            memory = self.front(inputs["frames"])
            return self.embed(self.block(self.embed(inputs["text"]), memory), reverse=True)

    theirs, frames = Transcriber(), floats(2, 7, 3)
    expected = theirs({"frames": frames, "text": BATCH["target"]})
    replay = kt.Seq2Seq.from_model(theirs).replay
    assert_close(replay.logits({"source": ops.array(frames)}, ops.array(LABELS)), expected)


def test_choices_settle_what_the_graph_does_not_show_and_are_kept(tmp_path):
    first, second = ids("first"), ids("second")
    hidden = embedding()(first) + ops.max(embedding()(second), axis=1, keepdims=True)
    outputs = {key: keras.layers.Dense(VOCAB)(hidden) for key in "ab"}
    with pytest.raises(kt.InputError, match=r"which input is the target.*\['first', 'second'\]"):
        kt.Seq2Seq([first, second], outputs)
    with pytest.raises(kt.InputError, match=r"which output .*\['a', 'b'\]"):
        kt.Seq2Seq([first, second], outputs, source=1)
    with pytest.raises(kt.InputError, match=r"`target` must be one of .*Received: 'third'"):
        kt.Seq2Seq([first, second], outputs, target="third")
    model = kt.Seq2Seq([first, second], outputs, target="first", logits="b")
    model.save(tmp_path / "m.keras")
    for other in (kt.load_model(tmp_path / "m.keras"), keras.models.clone_model(model)):
        other.set_weights(model.get_weights())
        assert other.replay.logits_index == 1
        assert_close(other(BATCH)["b"], model([BATCH["target"], SOURCE])["b"])


def test_a_sequential_language_model_continues_prompts():
    theirs = keras.Sequential([embedding(), kt.DecoderBlock(2, 8), keras.layers.Dense(VOCAB)])
    model = perturbed(kt.Seq2Seq.from_model(theirs))
    assert model.replay.decoder_only and model.replay.verdict.cacheable
    assert_close(model.replay.logits({}, ops.array(LABELS)), theirs(BATCH["target"]))


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: layouts.nested(9, None), layouts.Pair])
def test_it_trains_on_our_batches_and_reloads_whole(make, tmp_path):
    theirs = make()
    model, before = kt.Seq2Seq.from_model(theirs), theirs.get_weights()
    model.compile(keras.optimizers.SGD(0.1))
    model.fit(BATCH, LABELS, verbose=0)
    assert not np.allclose(theirs.get_weights()[0], before[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*will not load")
        model.save(tmp_path / "m.keras")
    loaded = kt.load_model(tmp_path / "m.keras")
    assert_close(loaded(BATCH), model(BATCH), 1e-6)
    assert loaded.replay.verdict == (True, True)


@layouts.register
class Forgetful(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, inputs):
        return inputs * self.factor

    def get_config(self):
        return super().get_config()


def forgetful():
    model = layouts.flat()
    return keras.Model(model.input, Forgetful(3.0)(model.output))


def sharing():
    source, target, embed = ids("source"), ids("target"), embedding()
    memory = keras.Sequential([ids("words"), embed, kt.EncoderBlock(2, 8)])(source)
    return keras.Model([source, target], embed(kt.DecoderBlock(2, 8)(embed(target), memory), True))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (layouts.TwoArguments, "loading fails .*TwoArguments.*register_keras_serializable"),
        (forgetful, "other outputs"),
        (sharing, "shared"),
    ],
)
def test_saving_says_what_keras_would_lose(make, words, tmp_path):
    with pytest.warns(UserWarning, match=f"will not load this model back whole: .*{words}"):
        kt.Seq2Seq.from_model(make()).save(tmp_path / "m.keras")


def test_a_model_without_a_config_is_refused_before_a_file_is_replaced(tmp_path):
    class Sized(keras.Model):
        def __init__(self, *, size):
            super().__init__()
            self.embed = kt.TokenEmbedding(VOCAB, size)

        def call(self, inputs):
            return self.embed(self.embed(inputs), reverse=True)

    (path := tmp_path / "m.keras").write_text("an earlier model")
    with pytest.raises(kt.InputError, match=r"\(Sized\).*needs a `get_config`"):
        kt.Seq2Seq.from_model(Sized(size=4)).save(path)
    assert path.read_text() == "an earlier model"


class Conditioned(keras.Model):
    """Its source is one vector of floats for each row, or a waveform."""

    def __init__(self, front):
        super().__init__()
        self.front, self.embed, self.block = front, embedding(), kt.DecoderBlock(2, 8)

    def call(self, inputs):
        memory = self.front(ops.expand_dims(inputs[0], self.axis))
        return self.embed(self.block(self.embed(inputs[1]), memory), reverse=True)


@pytest.mark.parametrize(("axis", "width"), [(1, 6), (2, None)], ids=["vector", "waveform"])
def test_a_subclass_keeps_the_fractions_of_a_float_input_shaped_like_ids(axis, width):
    theirs, values = Conditioned(keras.layers.Dense(WIDTH)), floats(2, 6)
    theirs.axis = axis
    expected = theirs((values, BATCH["target"]))
    model = kt.Seq2Seq.from_model(theirs)
    assert [(x.dtype, x.shape[1]) for x in model.inputs] == [("float32", width), ("int32", None)]
    assert_close(model((values, BATCH["target"])), expected)


class DropsByDefault(layouts.Pair):
    def __init__(self):
        super().__init__()
        self.dropout = keras.layers.Dropout(0.5)

    def call(self, inputs, training=True):
        return self.dropout(super().call(inputs), training=training)


class NeedsTraining(DropsByDefault):
    def call(self, inputs, training):
        memory = self.encoder(inputs[0], training=training)  # Its `call` has no such parameter.
        return self.dropout(self.head(self.decoder(inputs[1], memory)), training=training)


@pytest.mark.parametrize("make", [DropsByDefault, NeedsTraining])
def test_dropout_is_off_in_search_and_on_in_training_whatever_the_default(make):
    theirs = make()
    model = kt.Seq2Seq.from_model(theirs)
    expected = theirs((SOURCE, BATCH["target"]), training=False)
    assert_close(model.replay.logits({"source": ops.array(SOURCE)}, ops.array(LABELS)), expected)
    assert model.replay.verdict.cacheable
    assert (numpy(model(BATCH, training=True)) == 0).mean() > 0.3


@pytest.mark.parametrize("step", ["train_step", "test_step", "compute_loss", "compute_metrics"])
def test_a_wrapper_refuses_to_train_without_a_models_own_step(step):
    def own(self, *args, **kwargs):
        return getattr(keras.Model, step)(self, *args, **kwargs)

    target = ids("target")
    theirs = type("Own", (keras.Model,), {step: own})(target, embedding()(target))
    model = kt.Seq2Seq.from_model(kt.Seq2Seq.from_model(theirs))
    model.compile()
    refusing = [model.fit, model.train_on_batch, *[model.evaluate] * (step != "train_step")]
    for method in refusing:
        with pytest.raises(kt.InputError, match=f"would not run `Own.{step}`"):
            method(BATCH["target"], LABELS)


def test_the_ways_that_the_refusal_names_train_the_wrapped_model():
    class Own(layouts.Pair):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    theirs = Own()
    wrapper = kt.Seq2Seq.from_model(theirs)
    with pytest.raises(kt.InputError, match=r"would not run `Own.compute_loss`"):
        kt.train([("a", "b")], "unused", init=wrapper)
    before, ours = theirs.get_weights(), kt.Seq2Seq(wrapper.input, wrapper.output)
    ours.compile("sgd", run_eagerly=True)
    ours.train_on_batch(BATCH, LABELS)
    assert np.abs(theirs.get_weights()[-1] - before[-1]).max() > 0


def test_fit_warns_of_a_decoder_that_reads_ahead():
    source, target = ids("source"), ids("target")
    ahead = kt.EncoderBlock(2, 8, name="ahead")(embedding()(target))
    hidden = kt.DecoderBlock(2, 8)(ahead, encode(source))
    model = kt.Seq2Seq([source, target], keras.layers.Dense(VOCAB)(hidden))
    model.compile()
    with pytest.warns(kt.DecodingWarning, match="'ahead' reads later positions"):
        model.make_train_function()


class OwnPositions(keras.Layer):
    def __init__(self, length):
        super().__init__()
        self.tokens, self.places = embedding(), keras.layers.Embedding(length, WIDTH)

    def call(self, tokens):
        return self.tokens(tokens) + self.places(ops.arange(ops.shape(tokens)[1]))

    def compute_mask(self, tokens, mask=None):
        return ops.not_equal(tokens, 0)

    def compute_output_shape(self, shape):
        return (*shape, WIDTH)


def test_search_keeps_within_a_users_own_table_of_positions():
    source, target = ids("source"), ids("target")
    hidden = kt.DecoderBlock(2, 8)(OwnPositions(5)(target), OwnPositions(9)(source))
    model = kt.Seq2Seq([source, target], keras.layers.Dense(VOCAB)(hidden))
    assert (model.replay.source.max_length, model.replay.max_target_length) == (9, 5)
    with pytest.warns(kt.DecodingWarning, match="without a cache"):
        found = model.generate(SOURCE, banned_tokens=[model.end_id])
    assert found.truncated.all() and found.tokens.shape[-1] == 5
    with pytest.raises(kt.InputError, match="length 10 .*position table"):
        model.generate(padded_ids([10]))


def test_one_hot_labels_are_refused_by_name():
    model = kt.Seq2Seq.from_model(layouts.flat())
    model.compile(loss="categorical_crossentropy")
    with pytest.raises(kt.InputError, match="one-hot.*argmax"):
        model.test_on_batch(BATCH, np.eye(VOCAB)[LABELS])


def test_a_call_that_cannot_be_read_is_named_as_the_reason_to_ask_for_roles():
    class Counting(layouts.Pair):
        def call(self, inputs):
            if isinstance(inputs[0], keras.KerasTensor):
                raise TypeError("I need values")
            return super().call(inputs)

    with pytest.raises(kt.InputError, match="which input is the target.*I need values"):
        kt.Seq2Seq.from_model(Counting())


@pytest.mark.tensorflow
def test_a_softmax_head_is_scored_by_its_logits_even_where_it_rounds_to_zero():
    """Fails if Keras's softmax no longer keeps its input."""
    theirs = layouts.nested()
    theirs.weights[-1].assign(np.eye(VOCAB)[1] * 200)
    logits = kt.Seq2Seq.from_model(theirs).replay.logits({"source": SOURCE}, LABELS)
    assert numpy(ops.log_softmax(logits)).min() < -150
