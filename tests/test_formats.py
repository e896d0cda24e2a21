"""What users stored with a released version still opens, whole.

`fixtures/format-1.tar.xz` is never written again. It holds a run folder with the made-up pairs it
was trained on, that run's export, a model with every layer, one with a keras-nlp tokenizer, and
the answers that they gave. Nor is `format-2.tar.xz`, which holds that model's export with every
signature, and a request to each with its answer, or `run-format-2.tar.xz`, a later run on those
pairs.
"""

import json
import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_transformer as kt
from tests.support import assert_close, assert_same_weights


def unpacked(name, folder):
    with tarfile.open(Path(__file__).parent / "fixtures" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(tmp_path):
    return unpacked("format-1", tmp_path)


@pytest.fixture
def then(stored):
    return json.loads((stored / "answers.json").read_text("utf-8"))


def test_a_keras_file_with_every_layer_gives_its_logits_and_its_optimizer(stored, then):
    model, ids = keras.saving.load_model(stored / "layers.keras"), np.array(then["ids"])
    assert_close(model({"source": ids, "target": ids}), np.array(then["logits"]))
    assert model.optimizer.iterations.numpy() == 1
    assert (model.decoding.beam_size, model.decoding.banned_tokens) == (2, (5,))


def test_a_runs_model_translates_as_it_did(stored, then):
    assert kt.load_model(stored / "run").translate(then["texts"]) == then["translations"]


def test_a_keras_nlp_tokenizer_comes_back(stored, then):
    pytest.importorskip("keras_nlp", exc_type=ImportError)
    assert kt.load_model(stored / "nlp.keras").tokenizer.encode(then["texts"]) == then["nlp_ids"]


@pytest.mark.tensorflow
def test_an_export_answers_as_it_did(stored, then):
    assert kt.ExportedModel(stored / "export").translate(then["texts"]) == then["translations"]


@pytest.mark.tensorflow
@pytest.mark.slow
def test_an_export_with_every_signature_answers_as_it_did_and_loads_back(stored):
    exported = kt.ExportedModel(unpacked("format-2", stored / "2") / "export")
    calls = json.loads((stored / "2" / "calls.json").read_text("utf-8"))
    assert calls.keys() == exported.signatures.keys()
    for signature, (inputs, outputs) in calls.items():
        for name, array in exported(signature, **inputs).items():
            values = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
            assert values == pytest.approx(outputs[name], abs=1e-3)
    loaded = kt.load_model(exported.path)
    assert_same_weights(loaded.get_weights(), kt.load_model(stored / "run").get_weights())


def its_config_file(run):
    return kt.read_config(run / "config.json")


def its_first_call(run):
    """A preset, with only what the run's author changed."""
    changes = {"steps": 200, "vocab_size": 400, "batch_tokens": 96, "accumulation": 2}
    changes |= {"learning_rate": 0.02, "warmup_steps": 5, "clip_norm": 1.0, "ema_momentum": 0.5}
    changes |= {"eval_steps": 100, "checkpoint_steps": 4, "keep_checkpoints": 2}
    return its_config_file(run)[0], kt.Recipe.preset("tiny", **changes)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("archive", "settings"),
    [
        ("format-1", its_config_file),
        pytest.param("format-1", its_first_call, marks=pytest.mark.slow),
        pytest.param("run-format-2", its_first_call, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_to_the_model_that_it_reached(stored, capsys, archive, settings):
    run = unpacked(archive, stored / archive) / "run"
    reached = kt.load_model(run).get_weights()
    max(run.glob("checkpoints/*.npz")).unlink()
    (run / "model.keras").unlink()
    kt.train(kt.read_pairs(stored / "pairs.tsv"), run, *settings(run))
    assert "Resuming from step 196" in capsys.readouterr().out
    assert_same_weights(kt.load_model(run).get_weights(), reached, 1e-4)
