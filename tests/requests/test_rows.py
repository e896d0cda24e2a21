"""Rows of ids against Python's lists, and the budget against its definition."""

import numpy as np
import pytest
from keras import ops, tree

import keras_transformer as kt
from keras_transformer.requests.limits import allowed_lengths
from keras_transformer.requests.rows import Ids, Ledger
from tests import support


@pytest.mark.parametrize("convert", [np.asarray, ops.convert_to_tensor])
@pytest.mark.parametrize(("count", "width"), [(0, 3), (4, 0), (1, 1), (9, 6)])
def test_ids_are_cut_and_framed_as_lists_are(convert, count, width):
    if not count and convert is ops.convert_to_tensor and not support.ON_TENSORFLOW:
        pytest.skip("only an export's graph is given tensors of no rows")
    rng = np.random.default_rng(count)
    values = rng.integers(1, 9, (count, width), "int32")
    lengths = rng.integers(0, width + 1, count, "int32")
    ids, rows = (
        Ids(convert(values), convert(lengths)),
        [[*x[:n]] for x, n in zip(values, lengths, strict=True)],
    )

    def listed(ids):
        values, lengths = tree.map_structure(support.numpy, (ids.padded(0), ids.lengths))
        assert np.count_nonzero(values, axis=1).tolist() == lengths.tolist()
        return [[*row[row != 0]] for row in values]

    assert listed(ids.first(2).opened_with([7, 8]).closed_with([5, 6])) == [
        [7, 8, *x[:2], 5, 6] for x in rows
    ]
    assert listed(ids.last(3)) == [row[-3:] for row in rows]
    assert listed(Ids.unpadded(ids.padded(0), 0)) == rows
    assert support.numpy(ids.holds(4)).tolist() == [4 in row for row in rows]


def allowed(replay, tokens, work_budget=30, **options):
    lengths, ledger = np.array(tokens, "int32"), Ledger(np.array(tokens), 8192)
    ledger.size += lengths
    options = kt.DecodingOptions(**options)
    return allowed_lengths(replay, options, work_budget, lengths, 2 * lengths + 10, ledger)


def test_the_budget_buys_steps_in_proportion_to_a_rows_size(translator):
    tokens = np.random.default_rng(0).integers(1, 513, 8192)
    for budget in (300, 3000):
        steps = allowed(translator.replay, tokens, budget)
        cost, next_cost = (n * (1 + (tokens + n) / 128) for n in (steps, steps + 1))
        paid = budget * tokens / 3.75
        assert (cost <= paid + budget).all() and (next_cost > paid).all()


def test_a_sentence_always_reaches_its_default_cap_and_the_owners_minimum(translator):
    tokens = np.arange(1, 4097).repeat(2)
    for ratio in (2, 5.5):
        caps = (ratio * tokens).astype(int) + 10
        assert (allowed(translator.replay, tokens, max_length_ratio=ratio) >= caps).all()
    assert allowed(translator.replay, [512]) == 1034  # And no further.
    assert allowed(translator.replay, [512], work_budget=3) < 200
    assert allowed(translator.replay, [1] * 8192, min_length=50).min() > 50
    assert allowed(translator.replay, [1] * 32, max_length=200).min() >= 200
