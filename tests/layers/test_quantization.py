"""What Keras has quantized is saved, loads, and decodes as it did."""

import gc
import json

import h5py
import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests import support
from tests.support import assert_close, floats, numpy, padded_ids, perturbed, teacher_forcing

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize` method")

SOURCE = padded_ids([5, 3])
INPUTS, VECTORS = teacher_forcing(SOURCE, SOURCE), floats(2, 3, 8)

CONFIGS = {
    "int8": keras.quantizers.Int8QuantizationConfig(),
    "int8 weights": keras.quantizers.Int8QuantizationConfig(activation_quantizer=None),
    "int4": keras.quantizers.Int4QuantizationConfig(block_size=8),
    "int4 by column": keras.quantizers.Int4QuantizationConfig(block_size=None),
    "float8": keras.quantizers.Float8QuantizationConfig(),
}


@keras.saving.register_keras_serializable("tests")
class OwnEncoder(keras.Model):
    """Its block is in no config."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block = kt.EncoderBlock(2, 8, activation="swiglu")

    def call(self, x):
        return self.block(x)


def encoder():
    model = OwnEncoder()
    model(VECTORS)
    return perturbed(model)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_form_comes_back_even_inside_a_subclass(name, tmp_path):
    model = encoder()
    exact = numpy(model(VECTORS))
    model.quantize(config=CONFIGS[name])
    model.save(tmp_path / "m.keras")
    assert 1e-5 < np.abs(numpy(model(VECTORS)) - exact).mean() < 0.4
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(VECTORS), model(VECTORS), 1e-6)


def test_only_the_filtered_layers_come_back_quantized(tmp_path):
    model = support.small_model()
    model.quantize("int8", filters="inner")
    model.save(tmp_path / "m.keras")
    loaded = kt.load_model(tmp_path / "m.keras")
    assert [weight.dtype for weight in loaded.weights].count("int8") == 2
    assert_close(loaded(INPUTS), model(INPUTS), 1e-6)


@pytest.mark.slow
def test_a_trained_int8_model_decodes_alike_in_a_fresh_process(tmp_path):
    model = perturbed(support.small_model())
    model.compile()
    model.train_on_batch(INPUTS, SOURCE)
    model.quantize("int8")
    model.save(tmp_path / "m.keras")
    found = model.generate(SOURCE, max_length=6)
    program = f"""import keras, keras_transformer, numpy
found = keras.saving.load_model("m.keras").generate(numpy.array({SOURCE.tolist()}), max_length=6)
print([found.tokens.tolist(), found.scores.tolist()])"""
    tokens, scores = json.loads(support.python("-c", program, cwd=tmp_path).stdout)
    assert tokens == found.tokens.tolist()
    assert_close(np.array(scores), found.scores)


def test_int8_weights_that_do_not_state_their_form_load(tmp_path):
    model, fresh, path = encoder(), encoder(), tmp_path / "m.weights.h5"
    model.quantize("int8")
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        for name in [name for name in names if name.endswith("/quantization")]:
            del file[name]
    fresh.load_weights(path)
    assert_close(fresh(VECTORS), model(VECTORS), 1e-6)


def test_quantizing_replaces_each_kernel_without_collecting_garbage(monkeypatch):
    model = encoder()
    monkeypatch.setattr(gc, "collect", lambda: pytest.fail("collected"))
    model.quantize("int8")
    assert [weight.dtype for weight in model.weights if weight.name == "kernel"] == ["int8"] * 7


def test_a_mode_that_needs_calibration_is_refused():
    with pytest.raises(kt.InputError, match="'int8', 'int4', 'float8'. Received: 'gptq'"):
        encoder().quantize(config=keras.quantizers.GPTQConfig(dataset=None, tokenizer=None))
