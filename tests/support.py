"""Small models, data and processes that many tests need."""

import os
import random
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

import keras_transformer as kt

ROOT = Path(__file__).parents[1]
SHIPPED = ROOT / "saved_models" / "en_es" / "3"
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
VOCAB, WIDTH = 11, 16
PAD, START, END = 0, 2, 3

NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}


def number_pairs(count, seed=0):
    rng = random.Random(seed)
    runs = [rng.sample(sorted(NUMBERS), rng.randint(1, 3)) for _ in range(count)]
    return [(" ".join(run), " ".join(NUMBERS[word] for word in run)) for run in runs]


def whole(texts):
    """What `translate` makes of a random model's bytes."""
    return [text.replace("\ufffd", "") for text in texts]


def small_config(**changes):
    shape = {"encoder_layers": 1, "decoder_layers": 1, "d_model": WIDTH, "num_heads": 2}
    return kt.TransformerConfig.preset("tiny", **{**shape, "ff_dim": 32, "dropout": 0, **changes})


def learn_numbers(tokenizer):
    """A model that has learned to translate short runs of numbers."""
    model = kt.build_transformer(small_config(d_model=32), tokenizer)
    model.compile(keras.optimizers.Adam(kt.WarmupSchedule(1e-2, 40)))
    model.fit(kt.make_dataset(number_pairs(2000), tokenizer, 256), epochs=12, verbose=0)
    return model


def id_inputs():
    return [keras.Input((None,), dtype="int32", name=name) for name in ("source", "target")]


def small_model(dropout=0.0, dtype=None, **block):
    source, target = id_inputs()
    embed = kt.PositionalEmbedding(VOCAB, WIDTH, dtype=dtype)
    memory = kt.EncoderBlock(2, 32, dropout, dtype=dtype, **block)(embed(source))
    hidden = kt.DecoderBlock(2, 32, dropout, dtype=dtype, **block)(embed(target), memory)
    return kt.Seq2Seq({"source": source, "target": target}, embed(hidden, reverse=True))


def perturbed(layer, scale=0.2):
    """Moves every weight, so that zero biases and unit gains cannot hide a fault."""
    rng = np.random.default_rng(1)
    layer.set_weights([w + rng.normal(0, scale, w.shape) for w in layer.get_weights()])
    return layer


def padded_ids(lengths, seed=0):
    ids = np.random.default_rng(seed).integers(4, VOCAB, (len(lengths), max(lengths)), "int32")
    return ids * (np.arange(max(lengths)) < np.array(lengths)[:, None])


def teacher_forcing(source, labels):
    return {
        "source": source,
        "target": np.pad(labels, [(0, 0), (1, 0)], constant_values=START)[:, :-1],
    }


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def numpy(tensor):
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32"))


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(numpy(actual), numpy(expected), rtol=tolerance, atol=tolerance)


def assert_same_weights(first, second, tolerance=0.0):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def environment(**variables):
    """That of a user's shell, with this checkout importable."""
    inherited = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return {**inherited, "PYTHONPATH": path, **variables}


def python(*arguments, cwd=None, input=None, **variables):
    """Runs a fresh interpreter, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**variables), cwd=cwd, input=input, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done
