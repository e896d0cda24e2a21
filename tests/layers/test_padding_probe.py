"""The probe, on plain functions whose dependence on padding is known."""

import numpy as np
import pytest

from keras_transformer.layers.padding_probe import padding_effect

ROWS = np.array([[1, 2, 3], [4, 5, 9]], "float32")


def effect_on(function):
    return padding_effect(lambda n: function(np.pad(ROWS, [(0, 0), (0, n)])), [1, 3])


def sure(logits):
    return np.exp(np.stack([0 * logits, -20 - logits], axis=1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(1),
        lambda x: {"by position": x.cumsum(1), "by pair": x[:, None] * x[..., None], "none": None},
        lambda x: x.sum(1) * (1 + 1e-7 * x.shape[1]),
        lambda x: x.sum(1) * np.nan,
    ],
    ids=["pooled", "padded positions", "rounding", "diverged"],
)
def test_what_ignores_padding_has_no_effect(function):
    assert effect_on(function) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(1),
        lambda x: sure(x.mean(1)),
        lambda x: np.stack([x.mean(1), np.full(2, -1e9)], axis=1),
    ],
    ids=["plain", "sure probabilities", "beside a banned token"],
)
def test_the_effect_is_the_largest_change_over_the_difference_between_rows(function):
    assert effect_on(function) == pytest.approx((6 - 3) / (6 - 2), abs=1e-3)
