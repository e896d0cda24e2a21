import collections
import itertools

import numpy as np
import pytest

import keras_transformer as kt
from tests.decoding.chain import VOCAB, Chain, unpadded
from tests.support import END, PAD

DRAWS = 20_000


def next_probs(chain, tokens, temperature=1.0, top_k=VOCAB, top_p=1.0):
    probs = np.exp(chain.next_log_probs(0, tokens) / temperature)
    probs[[PAD] if tokens else [PAD, END]] = 0
    order = np.argsort(-probs)
    probs[order[top_k:]] = 0
    enough = np.searchsorted(np.cumsum(probs[order]) / probs.sum(), top_p) + 1
    probs[order[enough:]] = 0
    return probs / probs.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.5},
        {"top_k": 2},
        {"top_p": 0.8},
        {"temperature": 3.0, "top_k": 3, "top_p": 0.7},
    ],
    ids=str,
)
def test_frequencies_follow_the_exact_distribution(settings):
    chain = Chain(2, sentences=1)
    chain.logits = chain.logits.repeat(DRAWS // 1000, axis=0)
    found = chain.search(2, n_best=1000, **settings)
    counts = collections.Counter(map(unpadded, found.tokens.reshape(DRAWS, 2)))
    assert set(map(len, counts)) == {2}
    for first, second in itertools.product(range(VOCAB), repeat=2):
        p = (
            next_probs(chain, (), **settings)[first]
            * next_probs(chain, (first,), **settings)[second]
        )
        assert abs(counts[first, second] - DRAWS * p) <= 4.5 * np.sqrt(DRAWS * p * (1 - p))


def test_a_seed_repeats_its_samples_and_another_does_not():
    first, again, other = (Chain(0).search(8, n_best=6, top_k=4, seed=s) for s in (1, 1, 9))
    np.testing.assert_array_equal(first.tokens, again.tokens)
    assert (first.tokens != other.tokens).any()


def test_samples_carry_the_models_own_score_best_first():
    chain = Chain(0)
    found = chain.search(6, n_best=5, temperature=2.0)
    expected = [chain.score(1, unpadded(row), 0, kt.DecodingOptions()) for row in found.tokens[1]]
    np.testing.assert_allclose(found.scores[1], sorted(expected, reverse=True), atol=1e-5)
    np.testing.assert_allclose(found.scores[1], expected, atol=1e-5)


def test_a_temperature_near_zero_is_greedy():
    cold, greedy = Chain(0).search(6, temperature=1e-6), Chain(0).search(6, beam_size=1)
    np.testing.assert_array_equal(cold.tokens, greedy.tokens)
