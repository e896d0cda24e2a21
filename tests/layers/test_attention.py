import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from tests import reference
from tests.support import assert_close, floats, numpy, perturbed

QUERY, VALUE, KEY = floats(2, 4, 12), floats(2, 7, 5, seed=1), floats(2, 7, 9, seed=2)
REAL = np.arange(7) < np.array([[7], [3]])


def built(*inputs, **options):
    layer = kt.MultiHeadAttention(**{"num_heads": 4, "key_dim": 6, **options})
    layer(*inputs)
    return perturbed(layer)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key_dim": None, "use_bias": False},
        {"value_dim": 3, "output_dim": 10, "scale": 1.0},
        {"num_key_value_heads": 2},
        {"num_key_value_heads": 1, "rotary_base": 100.0},
        {"qk_norm": True, "rotary_base": 100.0, "use_gate": True},
        {"fused": True},
        {"fused": True, "num_key_value_heads": 2, "rotary_base": 100.0},
    ],
    ids=str,
)
def test_outputs_and_scores_follow_the_formula(options):
    layer, bias = built(QUERY, VALUE, KEY, **options), floats(1, 4, 4, 7)
    expected = reference.attention(layer, QUERY, VALUE, KEY, REAL[:, None, None], bias)
    call = {"value_mask": REAL, "attention_bias": bias}
    assert_close(layer(QUERY, VALUE, KEY, **call), expected[0])
    outputs, scores = layer(QUERY, VALUE, KEY, **call, return_attention_scores=True)
    assert_close(outputs, expected[0])
    assert_close(scores, expected[1])


@pytest.mark.parametrize("shape", [(7, 7), (2, 7, 7), (2, 1, 7), (2, 4, 7, 7)])
def test_padding_causal_and_explicit_masks_all_apply(shape):
    layer = built(VALUE, VALUE)
    explicit = np.random.default_rng(0).random(shape) < 0.6
    explicit[..., 0] = True
    by_head = explicit[:, None] if len(shape) == 3 else explicit
    visible = by_head & np.tri(7, dtype=bool) & REAL[:, None, None]
    outputs = layer(VALUE, VALUE, attention_mask=explicit, use_causal_mask=True, value_mask=REAL)
    assert_close(outputs, reference.attention(layer, VALUE, VALUE, visible=visible)[0])


def test_two_layers_on_one_memory_both_see_its_mask():
    memory = keras.layers.Masking()(VALUE * REAL[:, :, None])
    for layer in (built(QUERY, VALUE), built(QUERY, VALUE)):
        expected, _ = reference.attention(layer, QUERY, VALUE, visible=REAL[:, None, None])
        assert_close(layer(QUERY, memory), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_query_that_sees_nothing_gets_only_the_bias(fused):
    layer = built(QUERY, VALUE, fused=fused)
    outputs = layer(QUERY, VALUE, value_mask=np.zeros((2, 7), bool))
    assert_close(outputs, np.broadcast_to(numpy(layer.output_dense.bias), (2, 4, 12)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "call",
    [{"value_mask": REAL}, {"attention_mask": REAL[:, None]}, {"use_causal_mask": True}],
    ids=["padding", "explicit", "causal"],
)
def test_nan_spoils_only_the_queries_that_see_it(call, fused):
    layer, broken = built(QUERY, VALUE, fused=fused), VALUE.copy()
    broken[1, 3:, 0] = [np.nan, np.inf, np.nan, -np.inf]
    expected = numpy(layer(QUERY, VALUE, **call)).copy()
    if "use_causal_mask" in call:
        expected[1, 3] = np.nan
    assert_close(layer(QUERY, broken, **call), expected)


def test_the_fused_kernel_gets_a_flag_and_one_row_of_padding(monkeypatch):
    seen, kernel = [], ops.dot_product_attention
    monkeypatch.setattr(
        ops, "dot_product_attention", lambda *x, **k: seen.append(k) or kernel(*x, **k)
    )
    layer, real = built(VALUE, VALUE, flash_attention=True), REAL[:, ::-1].copy()
    outputs = layer(VALUE, VALUE, value_mask=real, use_causal_mask=True)
    whole, _ = layer(
        VALUE, VALUE, None, value_mask=real, use_causal_mask=True, return_attention_scores=True
    )
    assert_close(outputs, whole)
    if keras.backend.backend() == "tensorflow":  # Which has no such kernel.
        assert not seen
    else:
        assert seen[-1]["is_causal"] and "bias" not in seen[-1]
        assert tuple(seen[-1]["mask"].shape) == (2, 1, 1, 7)


def test_a_seed_repeats_the_dropout():
    first, again, other = (built(QUERY, VALUE, dropout=0.5, seed=seed) for seed in (1, 1, 2))
    for layer in (again, other):
        layer.set_weights(first.get_weights())
    outputs = [numpy(layer(QUERY, VALUE, training=True)) for layer in (first, again, other, first)]
    assert [np.allclose(outputs[0], x) for x in outputs[1:]] == [True, False, False]


def test_padding_on_further_axes_is_hidden():
    image, real = floats(2, 3, 4, 8), np.broadcast_to(np.arange(4) < 3, (2, 3, 4)).copy()
    for axes in (None, 2):
        layer = built(image, image, attention_axes=axes)
        cropped = image[:, :, :3]
        assert_close(layer(image, image, value_mask=real)[:, :, :3], layer(cropped, cropped))


def test_a_mask_for_each_head_may_blind_one_in_a_cached_step():
    layer = kt.MultiHeadAttention(4, num_key_value_heads=2)
    query, memory = floats(6, 1, 8), ops.convert_to_tensor(floats(2, 5, 8))
    mask = np.random.default_rng(0).random((1, 4, 1, 5)) < 0.6
    mask[:, 1] = False
    expected = layer(query, ops.repeat(memory, 3, 0), attention_mask=mask)
    pending, visible = keras.KerasTensor((None, 1, 8)), ops.convert_to_tensor(mask)
    step, _ = layer.start_decoding(kt.Decoding(2, 3, 4), pending, memory, attention_mask=visible)
    outputs, _ = step(ops.convert_to_tensor(0), (), ops.convert_to_tensor(query))
    assert_close(outputs, expected, 1e-5)


def test_projections_start_from_different_weights():
    layer = kt.MultiHeadAttention(2)
    layer(QUERY, QUERY)
    kernels = (layer.query_dense.kernel, layer.key_dense.kernel, layer.value_dense.kernel)
    assert len({numpy(kernel).tobytes() for kernel in kernels}) == 3


def test_symbolic_call_knows_the_shape_of_the_scores():
    query, value = keras.Input((4, 12)), keras.Input((None, 5))
    outputs, scores = kt.MultiHeadAttention(3, 2)(query, value, return_attention_scores=True)
    assert (outputs.shape, scores.shape) == ((None, 4, 12), (None, 3, 4, None))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (
            lambda: kt.MultiHeadAttention(5)(QUERY, QUERY),
            "num_heads=5 does not divide the width 12",
        ),
        (lambda: kt.MultiHeadAttention(4, num_key_value_heads=3), "=3 must divide num_heads=4"),
        (lambda: kt.MultiHeadAttention(2, attention_axes=2)(QUERY, QUERY), r"axes.*\(2,\)"),
        (lambda: kt.MultiHeadAttention(2, kernel_constraint="x"), "`kernel_constraint`.*'x'"),
        (lambda: built(*[floats(1, 2, 2, 4)] * 2, sliding_window=2), "one axis of time"),
        (lambda: kt.MultiHeadAttention(0), "`num_heads`.*Received: 0"),
        (lambda: kt.MultiHeadAttention(2, dropout=1.5), "`dropout`.*Received: 1.5"),
        (lambda: kt.MultiHeadAttention(2, 3, rotary_base=9.0)(QUERY, QUERY), "even.*Received: 3"),
        (lambda: kt.MultiHeadAttention(2)(QUERY[0], QUERY[0]), r"Received shape: \(4, 12\)"),
        (lambda: built(QUERY, VALUE)(QUERY, KEY), r"time, 5\].*\(2, 7, 9\)"),
        (lambda: built(QUERY, VALUE)(QUERY, VALUE, VALUE[:, :3]), r"`key`.*\(2, 3, 5\)"),
        (
            lambda: built(QUERY, VALUE)(QUERY, VALUE, attention_mask=REAL),
            r"attention_mask.*\(2, 7\)",
        ),
    ],
)
def test_errors_quote_the_values(mistake, words):
    with pytest.raises(kt.InputError, match=words):
        mistake()
