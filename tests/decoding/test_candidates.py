"""Looking only at the best blocks of the vocabulary equals sorting all of it."""

import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.decoding.search.candidates import best_continuations
from keras_transformer.decoding.search.task import State
from tests.decoding.chain import make_task
from tests.reference import log_softmax
from tests.support import END, PAD, numpy

BATCH, WIDTH, COUNT = 3, 4, 8


@pytest.mark.parametrize("vocab", [70, 1024, 1501])
@pytest.mark.parametrize("index", [0, 2])
def test_the_best_continuations_equal_a_full_sort(vocab, index):
    rng = np.random.default_rng(vocab + index)
    logits = rng.normal(0, 3, (BATCH, WIDTH, vocab)).astype("float32")
    so_far = rng.normal(-3, 1, (BATCH, WIDTH)).astype("float32")
    banned = (65, vocab - 1)
    logits[..., [PAD, END, *banned]] += 12  # Each of these is its block's peak.
    logits[0, :, 10] += 200  # The others' probabilities underflow, and their logarithms must not.

    totals = log_softmax(logits.astype("float64")) + so_far[..., None]
    totals[..., [PAD, *banned, *([END] if index == 0 else [])]] = -np.inf
    cells = np.argsort(-totals.reshape(BATCH, -1))[:, :COUNT]

    task = make_task(kt.DecodingOptions(banned_tokens=banned), np.zeros(BATCH, "int32"))
    state = State.start((), task, [0.0] * WIDTH, 1)._replace(
        position=ops.convert_to_tensor(index, "int32"), log_probs=ops.convert_to_tensor(so_far)
    )
    found = best_continuations(ops.convert_to_tensor(logits.reshape(-1, vocab)), state, task, COUNT)
    scores, parents, tokens = map(numpy, found)
    np.testing.assert_array_equal(tokens, cells % vocab)
    np.testing.assert_array_equal(parents, cells // vocab + WIDTH * np.arange(BATCH)[:, None])
    expected = np.take_along_axis(totals.reshape(BATCH, -1), cells, 1)
    np.testing.assert_allclose(scores, expected, atol=1e-4)
