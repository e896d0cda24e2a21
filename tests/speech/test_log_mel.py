import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests.speech.recordings import tone
from tests.support import assert_close, floats, numpy

SMALL = {"num_mels": 12, "sample_rate": 8000, "seconds": 1, "frame_length": 200, "frame_step": 50}


def test_a_tone_is_loudest_in_its_own_band_and_silence_lies_at_the_floor():
    frames = numpy(kt.LogMel(seconds=1)(np.stack([tone(560), tone(4000)]).astype("float32")))
    assert frames.shape == (2, 100, 80)
    # On Slaney's scale 560 Hz is 8.4 mels, 4 kHz is 35.16 and 8 kHz is 45.25.
    assert frames[:, 12].argmax(-1).tolist() == [round(81 * m / 45.25) - 1 for m in (8.4, 35.16)]
    assert_close(frames[:, 50, 0], frames.max(axis=(1, 2)) - 2)


def test_neither_padding_nor_a_louder_neighbour_changes_a_row():
    layer, samples = kt.LogMel(**SMALL), floats(2, 3000) * np.float32([[1e-4], [1]])
    assert_close(layer(np.pad(samples, [(0, 0), (0, 99)]))[:1], layer(samples[:1]))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_it_is_saved_whole_and_works_in_float32(policy, tmp_path):
    samples = keras.Input((None,))
    keras.Model(samples, kt.LogMel(**SMALL, dtype=policy)(samples)).save(tmp_path / "m.keras")
    loaded, loud = keras.saving.load_model(tmp_path / "m.keras"), floats(2, 3000) * 1e5
    assert SMALL.items() <= loaded.layers[-1].get_config().items()
    assert_close(loaded(loud), kt.LogMel(**SMALL)(loud), 5e-3)


def test_a_longer_recording_is_refused():
    with pytest.raises(kt.InputError, match="at most 8000 samples"):
        kt.LogMel(**SMALL)(floats(1, 8001))
