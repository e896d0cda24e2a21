"""Other backends, each in a process of its own."""

import importlib.util

import numpy as np
import pytest

import keras_transformer as kt
from tests import support
from tests.training import runs

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

WITHOUT_TENSORFLOW = """
import os, shutil, sys
sys.modules["tensorflow"] = sys.modules["tensorflow_text"] = None  # As if not installed.

import numpy as np
import keras_transformer as kt
from keras_transformer.cli.main import main
from tests import support

model = kt.load_model("from_tensorflow.keras")
ids = np.load("ids.npy")
np.save("logits.npy", support.numpy(model({"source": ids, "target": ids})))
assert model.translate(["four two", "", "one"]) == ["vier zwei", "", "eins"]

assert main([*sys.argv[1:], "--out", "run"]) == 0
shutil.copytree("run", "resumed")
for step in (28, 30):
    os.remove(f"resumed/checkpoints/step-{step:09d}.npz")
assert main([*sys.argv[1:], "--out", "resumed"]) == 0
"""


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_backend_loads_translates_trains_and_resumes_without_tensorflow(
    backend, translator, tmp_path
):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    ids = support.padded_ids([5, 2])
    np.save(tmp_path / "ids.npy", ids)
    translator.save(tmp_path / "from_tensorflow.keras")
    dev = ["--dev-pairs", tmp_path / "pairs.tsv", "--no-hold-out-dev"]
    command = runs.command(tmp_path, *dev, "--metric", "loss")[2:]
    variables = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    variables["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"  # Both shorten JAX's compiling.
    done = support.python("-c", WITHOUT_TENSORFLOW, *command, cwd=tmp_path, **variables)

    support.assert_close(
        np.load(tmp_path / "logits.npy"), translator({"source": ids, "target": ids})
    )
    log = runs.log(tmp_path / "run")
    assert log[-1]["val_loss"] < log[0]["val_loss"] and "Resuming from step 24" in done.stdout
    support.assert_same_weights(
        runs.weights(tmp_path / "resumed"), runs.weights(tmp_path / "run"), 1e-6
    )
    pair = [[source] for source in runs.PAIRS[0]]
    assert kt.load_model(tmp_path / "run").score(*pair).per_token.mean() > -np.log(300)
