"""A `Seq2Seq` with more outputs than its logits."""

import itertools

import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests import reference, support
from tests.support import assert_same_weights, numpy, padded_ids, perturbed, teacher_forcing

# The first rows have many source tokens and few target tokens, and the last the reverse.
SOURCE, LABELS = padded_ids([5, 5, 4, 2, 2]), padded_ids([1, 2, 1, 6, 5], seed=1)
INPUTS, TAGS = teacher_forcing(SOURCE, LABELS), SOURCE % 3
SPELLED = np.array([[1, 2], [2, 0], [1, 1], [1, 0], [2, 1]], "int32")


def with_a_head_on_the_source(form=dict):
    keras.utils.set_random_seed(0)
    source, target = support.id_inputs()
    embed = kt.PositionalEmbedding(support.VOCAB, 8)
    memory = embed(source)
    hidden = kt.MultiHeadAttention(2, use_bias=False)(embed(target), memory)
    outputs = {
        "head": keras.layers.Dense(3, name="head")(memory),
        "words": keras.layers.Dense(support.VOCAB, name="words")(hidden),
    }
    outputs = outputs if form is dict else form(outputs.values())
    return perturbed(kt.Seq2Seq({"source": source, "target": target}, outputs))


def tagging():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def logs_of(model, labels):
    return model.evaluate(INPUTS, labels, batch_size=3, verbose=0, return_dict=True)


@pytest.mark.parametrize(("outputs", "given"), [(dict, dict), (list, dict), (tuple, list)])
def test_each_output_has_its_own_mean_also_after_loading(outputs, given, tmp_path):
    def each(**entries):
        return entries if given is dict else [entries.get(name) for name in ("head", "words")]

    model = with_a_head_on_the_source(outputs)
    model.compile("sgd", each(head=tagging()), loss_weights=each(head=0.5))
    model.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    head, words = map(numpy, keras.tree.flatten(model(INPUTS)))
    expected = {
        "head_loss": reference.cross_entropy(TAGS, head)[SOURCE != 0].mean(),
        "words_loss": reference.cross_entropy(LABELS, words, 0.1)[LABELS != 0].mean(),
        "words_accuracy": (words.argmax(-1) == LABELS)[LABELS != 0].mean(),
    }
    logs = logs_of(model, each(head=TAGS, words=LABELS))
    assert {name: logs[name] for name in expected} == pytest.approx(expected, 1e-5)
    total = model.evaluate(INPUTS, each(head=TAGS, words=LABELS), verbose=0)[0]
    assert total == pytest.approx(0.5 * expected["head_loss"] + expected["words_loss"], 1e-5)


def test_by_default_only_the_logits_are_trained():
    model = with_a_head_on_the_source()
    model.compile()
    losses = reference.cross_entropy(LABELS, numpy(model(INPUTS)["words"]), 0.1)
    assert logs_of(model, LABELS)["loss"] == pytest.approx(losses[LABELS != 0].mean(), 1e-5)


def test_ctc_sums_over_the_alignments_of_the_real_frames_only():
    def by_enumeration(logits, labels):
        probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        total = 0.0
        for path in itertools.product(range(3), repeat=len(logits)):
            if [key for key, _ in itertools.groupby(path) if key] == labels[labels != 0].tolist():
                total += probabilities[range(len(path)), path].prod()
        return -np.log(total)

    model = with_a_head_on_the_source()
    model.compile(loss={"head": keras.losses.CTC()})
    rows = zip(numpy(model(INPUTS)["head"]), SOURCE != 0, SPELLED, strict=True)
    expected = np.mean([by_enumeration(logits[real], labels) for logits, real, labels in rows])
    logs = logs_of(model, {"head": SPELLED, "words": LABELS})
    assert logs["head_loss"] == pytest.approx(expected, 1e-4)


def test_losses_and_labels_that_do_not_go_with_the_outputs_are_named():
    model = with_a_head_on_the_source()
    with pytest.raises(kt.InputError, match=r"outputs \['head', 'words'\]. Received: \['ctc'\]"):
        model.compile(loss={"ctc": "mse"})
    model.compile(loss={"head": tagging()})
    with pytest.raises(ValueError, match="'head' has a loss, but `y` has no labels"):
        logs_of(model, {"words": LABELS})


@pytest.mark.tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(("loss", "labels"), [(tagging, TAGS), (keras.losses.CTC, SPELLED)])
def test_two_replicas_train_every_head_as_one_device_does(mirrored, loss, labels):
    import tensorflow as tf

    def trained(strategy, batch_size=4, **options):
        with strategy.scope():
            model = with_a_head_on_the_source()
            model.compile(keras.optimizers.SGD(0.5, **options), {"head": loss()}, {"head": 0.3})
        y = {"head": labels, "words": LABELS}
        history = model.fit(INPUTS, y, batch_size=batch_size, shuffle=False, verbose=0).history
        return model.get_weights(), {name: last for name, (last,) in history.items()}

    (one, logs), (two, distributed_logs) = map(trained, (tf.distribute.get_strategy(), mirrored))
    assert_same_weights(two, one, 1e-5)
    assert distributed_logs == pytest.approx(logs, 1e-4)
    parts, _ = trained(mirrored, 3, gradient_accumulation_steps=2)
    assert_same_weights(parts, trained(tf.distribute.get_strategy(), 5)[0], 1e-5)
    before = with_a_head_on_the_source().get_weights()
    assert all(np.abs(new - old).max() > 1e-4 for new, old in zip(one, before, strict=True))
