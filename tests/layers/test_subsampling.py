import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests import support
from tests.support import assert_close, floats, numpy, perturbed

LENGTHS = np.array([1, 2, 3, 4, 6, 7])
REAL = np.arange(7) < LENGTHS[:, None]
FRAMES = floats(6, 7, 4) - 1  # Mostly negative, so that a zero would win a maximum.


def by_hand(layer, row):
    """One row without any padding."""
    starts = range(0, len(row), layer.stride)
    if layer.kind != "conv":
        pool = np.max if layer.kind == "max" else np.mean
        return np.array([pool(row[at : at + layer.stride], axis=0) for at in starts])
    kernel, bias = layer.get_weights()
    taps = list(enumerate(kernel, -((len(kernel) - 1) // 2)))
    return np.array(
        [bias + sum(row[at + d] @ w for d, w in taps if 0 <= at + d < len(row)) for at in starts]
    )


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"kernel_size": 4, "filters": 3}, {"kind": "average"}, {"kind": "max"}], ids=str
)
def test_each_row_gives_what_it_would_alone_whatever_the_padding_holds(stride, options):
    layer, frames = kt.Subsampling(stride, **options), np.where(REAL[:, :, None], FRAMES, np.nan)
    layer.build(FRAMES.shape)
    outputs = numpy(perturbed(layer)(frames, mask=REAL))
    mask = numpy(layer.compute_mask(frames, REAL))
    assert np.isfinite(outputs).all()
    assert outputs.shape == layer.compute_output_shape(FRAMES.shape)
    for row, length in enumerate(LENGTHS):
        expected = by_hand(layer, FRAMES[row, :length])
        assert mask[row].tolist() == (np.arange(mask.shape[1]) < len(expected)).tolist()
        assert_close(outputs[row, : len(expected)], expected)
    assert_close(layer(FRAMES[:1, :4])[0], by_hand(layer, FRAMES[0, :4]))


def test_a_masked_frame_in_the_middle_does_not_hide_its_neighbour():
    layer, real = kt.Subsampling(2, "average"), np.array([[0, 1, 0, 0, 1]], bool)
    assert numpy(layer.compute_mask(None, real)).tolist() == [[1, 0, 1]]
    assert_close(layer(FRAMES[:1, :5], mask=real)[0, 0], FRAMES[0, 1])


@pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")
def test_a_speech_model_searches_alike_alone_and_in_a_batch():
    source, target = keras.Input((None, 4), name="source"), support.id_inputs()[1]
    x = kt.Subsampling(2, filters=8, activation="gelu")(keras.layers.Masking()(source))
    memory = kt.EncoderBlock(2, 8)(kt.PositionEncoding()(kt.Subsampling(2, "max")(x)))
    embed = kt.PositionalEmbedding(support.VOCAB, 8)
    logits = embed(kt.DecoderBlock(2, 8)(embed(target), memory), reverse=True)
    model = perturbed(kt.Seq2Seq([source, target], logits))
    together = model.generate(FRAMES * REAL[:, :, None], max_length=4)
    alone = model.generate(FRAMES[2:3, :3], max_length=4)
    assert_close(together.scores[2], alone.scores[0])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: kt.Subsampling(0), "`stride`.*Received: 0"),
        (lambda: kt.Subsampling(2, "mean"), "Received: 'mean'"),
        (lambda: kt.Subsampling(2, "max", filters=8), "need kind='conv'"),
        (lambda: kt.Subsampling(activation="swiglu"), "gated"),
        (lambda: kt.Subsampling()(FRAMES[0]), r"Received shape: \(7, 4\)"),
    ],
)
def test_errors_quote_the_values(mistake, words):
    with pytest.raises(kt.InputError, match=words):
        mistake()
