"""A large request is cut up, and comes back as if it had not been."""

import numpy as np
import pytest

from tests import reference, support
from tests.decoding.graphs import around, model_of
from tests.support import assert_close, numpy, padded_ids, teacher_forcing


@pytest.mark.tensorflow
@pytest.mark.parametrize("count", [0, 1, 5, 40])
def test_pieces_are_bounded_and_rows_keep_their_places(count):
    import tensorflow as tf

    from keras_transformer.backend.tf.loops import in_pieces

    def describe(sizes):
        return sizes, tf.fill(tf.shape(sizes), tf.size(sizes)), 0 * sizes + tf.reduce_max(sizes)

    sizes = np.random.default_rng(count).integers(1, 60, count, dtype="int32")
    run = tf.function(lambda x: in_pieces(describe, x, x, 6, 50), [tf.TensorSpec([None], tf.int32)])
    same, rows, largest = map(numpy, run(sizes))
    assert same.tolist() == sizes.tolist()
    assert (rows <= 6).all() and ((rows * largest <= 50) | (rows == 1)).all()
    assert count < 40 or rows.max() > 2


def test_each_row_of_a_large_request_gets_its_own_answer_and_score():
    model = model_of(around(norm_first=True))
    source = padded_ids(np.random.default_rng(0).integers(1, 5, 70).tolist())
    found = model.generate(source, beam_size=2)
    labels = found.tokens[:, 0]
    real = labels != 0
    losses = reference.cross_entropy(labels, numpy(model(teacher_forcing(source, labels)))) * real
    assert len(set(real.sum(1))) > 2
    assert_close(found.scores[:, 0], -losses.sum(1) / ((5 + real.sum(1)) / 6) ** 0.6, 1e-3)
    assert_close(model.score(source, labels).per_token, -losses, 1e-3)


@pytest.mark.tensorflow
def test_scores_inside_a_users_function_have_the_gradient_of_a_full_pass():
    import tensorflow as tf

    model, source, labels = model_of(around()), padded_ids([4, 2, 3]), padded_ids([2, 5, 1], seed=1)

    def gradient(total):
        with tf.GradientTape() as tape:
            value = total()
        return tf.convert_to_tensor(tape.gradient(value, model.weights[0]))

    def full_pass():
        logits = model(teacher_forcing(source, labels))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return -tf.reduce_sum(losses * (labels != 0))

    scored = tf.function(lambda *x: gradient(lambda: tf.reduce_sum(model.score(*x).per_token)))
    assert_close(scored(tf.constant(source), tf.constant(labels)), gradient(full_pass), 1e-3)


@pytest.mark.tensorflow
@pytest.mark.parametrize(("beam_size", "most_rows"), [(2, 32), (64, 4)])
def test_a_search_runs_in_trimmed_pieces_that_shrink(beam_size, most_rows, monkeypatch):
    import tensorflow as tf

    from keras_transformer.decoding.replay.replay import Replay

    model, sources, rows = support.perturbed(support.small_model()), [], []
    make_step = Replay.step

    def watched(self, source, decoding):
        step = make_step(self, source, decoding)
        tf.numpy_function(sources.append, [tf.shape(source["source"])], [])
        narrow = step.narrow
        step.narrow = lambda x: (tf.numpy_function(rows.append, [tf.size(x)], []), narrow(x))
        return step

    monkeypatch.setattr(Replay, "step", watched)
    model.generate(padded_ids([2, 1, 2] * 23 + [9]), beam_size=beam_size)
    counts, widths = np.transpose(sources)
    assert counts.sum() == 70 and counts.max() == most_rows
    assert (widths == 9).sum() == 1 and widths.min() == 1
    assert len(rows) > len(sources)
