import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from tests.decoding.chain import Chain, unpadded
from tests.support import END, PAD

WIDE = 108  # 3 ** 3 live prefixes times 4 tokens: nothing is ever pruned within 4 steps.


def assert_exhaustive(chain, caps, prefixes=((), ()), **settings):
    forced = [[*p, *[-1] * (3 - len(p))] for p in prefixes] if any(prefixes) else None
    found = chain.search(caps, prefix=forced, beam_size=WIDE, n_best=3, **settings)
    for sentence, (cap, prefix) in enumerate(zip(caps, prefixes, strict=True)):
        best = chain.exhaustive(sentence, cap, prefix, **settings)[:3]
        assert [unpadded(row) for row in found.tokens[sentence]] == [tokens for _, tokens in best]
        np.testing.assert_allclose(found.scores[sentence], [score for score, _ in best], atol=1e-5)
        assert found.truncated[sentence].tolist() == [tokens[-1] != END for _, tokens in best]


@pytest.mark.parametrize(("seed", "penalty"), enumerate([0.0, 0.6, 1.0, 3.0, -1.0]))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty):
    assert_exhaustive(Chain(seed), [4, 3], length_penalty=penalty)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_length": 0},
        {"min_length": 3},
        {"banned_tokens": (4,)},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "min_length": 3},
        {"no_repeat_ngram_size": 3, "min_length": 4},
        {"repetition_penalty": 3.0, "min_length": 3},
        {"length_formula": "plain", "length_penalty": 2.0},
    ],
    ids=str,
)
def test_constraints_equal_exhaustive_search(settings):
    chain = Chain(7)
    assert_exhaustive(chain, [4, 4], **settings)
    assert chain.exhaustive(0, 4, **settings) != chain.exhaustive(0, 4)


def test_a_prefix_is_forced_per_row_and_overrides_a_ban():
    assert_exhaustive(Chain(3), [4, 4], prefixes=[(4, 1), ()], banned_tokens=(4,))


@pytest.mark.parametrize("seed", range(4))
def test_width_one_is_greedy(seed):
    chain = Chain(seed, sentences=3)
    found = chain.search(6, beam_size=1)
    for sentence in range(3):
        tokens = []
        while len(tokens) < 6 and END not in tokens:
            choices = chain.next_log_probs(sentence, tokens).copy()
            choices[[PAD] if tokens else [PAD, END]] = -np.inf
            tokens.append(int(choices.argmax()))
        assert unpadded(found.tokens[sentence, 0]) == tuple(tokens)
        expected = chain.score(sentence, tokens, 0, kt.DecodingOptions())
        assert found.scores[sentence, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_neither_n_best_nor_the_early_stop_changes_the_best(seed, monkeypatch):
    chain, settings = Chain(seed, sentences=8), {"beam_size": 5, "length_penalty": 1.5}
    one, five = chain.search(9, **settings), chain.search(9, n_best=5, **settings)
    monkeypatch.setattr(
        "keras_transformer.decoding.search.beam._best_reachable",
        lambda log_probs, index, task: ops.where(index < 9, np.inf, -np.inf) + 0 * log_probs[:, :1],
    )
    full_run = chain.search(9, n_best=5, **settings)
    np.testing.assert_array_equal(one.tokens[:, 0], five.tokens[:, 0])
    np.testing.assert_array_equal(five.tokens, full_run.tokens)


def test_search_stops_long_before_a_distant_cap():
    chain = Chain(0, end_bias=6.0)
    chain.search(200, beam_size=3)
    assert chain.steps < 20 and chain.steps_needed.max() < 20


@pytest.mark.parametrize("shrinks", [True, False])
@pytest.mark.parametrize("settings", [{"beam_size": 1}, {"length_penalty": 1.0}], ids=str)
def test_a_search_that_needs_fewer_steps_than_it_is_allowed_is_unchanged(settings, shrinks):
    chain = Chain(4, sentences=12)
    free, needed = chain.search(12, shrinks=shrinks, **settings), chain.steps_needed
    allowed = int(np.median(needed))
    stopped, unharmed = (
        chain.search(12, shrinks=shrinks, stops=allowed, **settings),
        needed < allowed,
    )
    assert 0 < unharmed.sum() < 12
    np.testing.assert_array_equal(chain.steps_needed, np.minimum(needed, allowed))
    np.testing.assert_array_equal(stopped.tokens[unharmed], free.tokens[unharmed])
    assert not stopped.tokens[:, :, allowed:].any()


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_model_that_favours_the_end_respects_the_minimum_length(beam_size):
    chain = Chain(0, end_bias=20.0)
    for minimum in (1, 3):
        found = chain.search(8, beam_size=beam_size, min_length=minimum)
        assert [len(unpadded(row)) for row in found.tokens[:, 0]] == [minimum + 1] * 2


@pytest.mark.parametrize("settings", [{"beam_size": 1}, {"n_best": 3}, {"top_p": 0.9, "n_best": 3}])
def test_alone_equals_batched_also_at_the_cap(settings):
    chain, caps = Chain(5, sentences=4, end_bias=-2.0), [2, 7, 4, 5]
    batched = chain.search(caps, **settings)
    assert batched.truncated.any()
    for sentence, cap in enumerate(caps):
        alone = chain.search(cap, only=sentence, **settings)
        np.testing.assert_array_equal(alone.tokens[0], batched.tokens[sentence, :, :cap])
        np.testing.assert_allclose(alone.scores[0], batched.scores[sentence], atol=1e-6)
        np.testing.assert_array_equal(alone.truncated[0], batched.truncated[sentence])


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "settings",
    [{"beam_size": 1}, {"n_best": 2}, {"stop_rule": "when_full"}, {"top_k": 3, "n_best": 2}],
)
def test_finished_sentences_leave_the_batch_and_nothing_changes(settings):
    chain, caps = Chain(2, sentences=6), [9, 2, 9, 5, 1, 9]
    shrunk, whole = (chain.search(caps, shrinks=flag, **settings) for flag in (True, False))
    counts = list(map(len, chain.sentences_left))
    assert len(counts) > 2 and counts == sorted(set(counts), reverse=True)
    for ours, expected in zip(shrunk, whole, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_missing_hypotheses_are_empty_with_a_finite_score():
    found = Chain(0).search(1, beam_size=5, n_best=5)  # Only three tokens may come first.
    assert found.scores[:, 3:].tolist() == [[-1e9] * 2] * 2
    assert (found.tokens[:, 3:] == PAD).all() and (found.tokens[:, :3] != PAD).all()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"beam_size": 0}, "`beam_size`.*Received: 0"),
        ({"n_best": 5}, "n_best=5 .*beam_size=4"),
        ({"top_p": 1.5}, "`top_p`.*Received: 1.5"),
        ({"temperature": -1}, "`temperature` must be 0 or more"),
        ({"length_penalty": float("nan")}, "Received: nan"),
        ({"beam_size": 257}, "`beam_size` must be at most 256. Received: 257"),
        ({"n_best": 1025, "top_k": 5}, "`n_best` must be at most 1,024"),
        ({"max_length": 2**31}, "`max_length` must be at most 65,536"),
        ({"min_length": 2**31}, "`min_length` must be at most 65,536"),
        ({"no_repeat_ngram_size": 65}, "`no_repeat_ngram_size` must be at most 64"),
        ({"beam_sise": 2}, "Did you mean `beam_size`"),
    ],
)
def test_bad_options_are_named(settings, words):
    with pytest.raises(kt.InputError, match=words):
        kt.DecodingOptions().replace(**settings)
