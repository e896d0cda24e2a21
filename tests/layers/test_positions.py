import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from tests import reference
from tests.support import VOCAB, assert_close, floats, numpy, padded_ids, perturbed

IDS = padded_ids([5, 2])


@pytest.mark.parametrize("width", [8, 7])
def test_tokens_are_scaled_and_the_papers_positions_added(width):
    layer = kt.PositionalEmbedding(VOCAB, width)
    outputs = layer(IDS)
    assert_close(outputs, numpy(layer.embeddings)[IDS] * width**0.5 + reference.sinusoids(5, width))


def test_sinusoids_hold_far_beyond_any_training_length():
    outputs = numpy(kt.PositionEncoding()(np.zeros((1, 20_000, 8), "float32")))
    assert_close(
        outputs[0, -1], np.array([reference.sinusoid(19_999, f, 8) for f in range(8)]), 2e-3
    )


def test_halves_put_the_sines_first():
    table = reference.sinusoids(6, 8)
    outputs = kt.PositionEncoding("sinusoidal_halves")(np.zeros((1, 6, 8), "float32"))
    assert_close(outputs[0], np.concatenate([table[:, ::2], table[:, 1::2]], 1))


def test_learned_positions_add_their_rows():
    layer, x = kt.PositionEncoding("learned", 9), floats(2, 5, 8)
    assert_close(layer(x), x + numpy(layer.table)[:5])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_4096_positions_stay_finite_and_distinct_in_half_precision(policy):
    rows = numpy(kt.PositionalEmbedding(VOCAB, 64, dtype=policy)(np.full((1, 4096), 5)))[0]
    assert np.isfinite(rows).all()
    assert len(np.unique(rows, axis=0)) == 4096


def test_reverse_gives_logits_from_the_same_table():
    layer, hidden = kt.PositionalEmbedding(VOCAB, 8), floats(2, 3, 8)
    assert_close(layer(hidden, reverse=True), hidden @ numpy(layer.embeddings).T)
    assert len(layer.weights) == 1


def test_float_ids_are_not_rounded_by_a_half_policy():
    layer = kt.TokenEmbedding(1000, 4, scale=False, dtype="mixed_bfloat16")
    ids = keras.Input((None,))
    outputs = keras.Model(ids, layer(ids))(np.array([[999.0, 997.0]], "float32"))
    assert_close(outputs[0], numpy(layer.embeddings)[[999, 997]], 1e-2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 1, 1, 0]), ({"pad_id": 1}, [1, 0, 1, 1]), ({"mask_first": False}, [1, 1, 1, 0])],
)
def test_the_mask_follows_the_pad_id(options, expected):
    mask = kt.TokenEmbedding(VOCAB, 4, **options).compute_mask(np.array([[0, 1, 5, 0]]))
    assert numpy(mask).tolist() == [expected]


@pytest.mark.parametrize(
    ("heads", "exponents"), [(8, [1, 2, 3, 4, 5, 6, 7, 8]), (6, [2, 4, 6, 8, 1, 3])]
)
def test_alibi_has_the_papers_slopes(heads, exponents):
    distance = np.abs(np.subtract.outer(np.arange(5), np.arange(5)))
    expected = np.array([-distance / 2**exponent for exponent in exponents])
    assert_close(kt.AlibiBias(heads)(floats(2, 5, 4)), expected[None])


@pytest.mark.parametrize("settings", [(32, 128, True), (32, 128, False), (8, 20, True)])
def test_relative_bias_looks_up_t5s_buckets(settings):
    layer, x = kt.RelativePositionBias(2, *settings), floats(1, 150, 4)
    layer(x)
    table = numpy(perturbed(layer).table)
    by_offset = {at: reference.t5_bucket(at, *settings) for at in range(-150, 150)}
    buckets = [[by_offset[key - query] for key in range(150)] for query in range(150)]
    assert_close(layer(x)[0], table[buckets].transpose(2, 0, 1))


@keras.saving.register_keras_serializable("tests")
class Window(kt.PositionBias):
    def __init__(self, num_heads, size=8, **kwargs):
        super().__init__(num_heads, **kwargs)
        self.size = size

    def of_offsets(self, offsets):
        bias = ops.where(ops.abs(offsets) <= self.size, 0.0, -1e4)
        return ops.repeat(bias[None], self.num_heads, axis=0)


def test_a_new_bias_needs_only_its_formula_to_be_cached_and_saved():
    layer, x = Window(2, size=1), floats(1, 4, 8)
    expected = np.where(np.abs(np.subtract.outer(range(4), range(4))) <= 1, 0, -1e4)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    assert_close(copy(x), np.broadcast_to(expected, (1, 2, 4, 4)))
    step, cache = layer.start_decoding(kt.Decoding(1, 1, 4), keras.KerasTensor((None, 1, 8)))
    assert_close(step(ops.convert_to_tensor(3), cache, x[:, 3:])[0][0, 1, 0], expected[3])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: kt.PositionalEmbedding(VOCAB, 4)(np.array([[1, 11]])), "id 11 .*vocab_size=11"),
        (lambda: kt.TokenEmbedding(VOCAB, 4)(np.array([[-1]])), "id -1 is out of range"),
        (lambda: kt.TokenEmbedding(VOCAB, 4)(floats(1, 2, 5), reverse=True), r"4\].*\(1, 2, 5\)"),
        (lambda: kt.TokenEmbedding(VOCAB, 4)(np.array([1, 2])), r"\[batch, time\].*\(2,\)"),
        (lambda: kt.PositionEncoding("learned", 3)(floats(1, 5, 4)), "length 5 .*max_length=3"),
        (lambda: kt.PositionEncoding("learned"), "need a `max_length`"),
        (lambda: kt.PositionEncoding("fourier"), "Received: 'fourier'"),
    ],
)
def test_errors_quote_the_values(mistake, words):
    with pytest.raises(kt.InputError, match=words):
        mistake()
