"""Which run a folder lets go on, when the `tiny` recipe is not the one that it began with."""

import dataclasses
import json

import pytest

import keras_transformer as kt
from keras_transformer.training import run_folder

EARLIER = {"algorithm": "adam", "batch_tokens": 1536, "learning_rate": 4e-3}
EARLIER |= {"warmup_steps": 400, "weight_decay": None}


def settings(**changes):
    recipe = dataclasses.asdict(kt.Recipe.preset("tiny", **{"epochs": 5, **changes}))
    return {"model": None, "recipe": recipe, "data": {"train": 1, "dev": None}, "init": None}


def begun(folder, version, **changes):
    record = {"format_version": version, **settings(**EARLIER | changes)}
    (folder / "config.json").write_text(json.dumps(record))
    (folder / "model.keras").touch()
    return folder


def test_a_default_run_of_format_1_keeps_its_defaults_as_its_budget_grows(tmp_path):
    begun(tmp_path, 1)
    for epochs in (5, 6, 6):
        assert run_folder.claim(tmp_path, settings(epochs=epochs)) == EARLIER
    assert kt.read_config(tmp_path / "config.json")[1] == kt.Recipe(**EARLIER, epochs=6)


def test_what_its_command_set_must_still_be_repeated(tmp_path):
    begun(tmp_path, 1, batch_tokens=99)
    assert "batch_tokens" not in run_folder.claim(tmp_path, settings(batch_tokens=99))
    with pytest.raises(kt.InputError, match=r"\(batch_tokens was 99, not 2560\)"):
        run_folder.claim(tmp_path, settings())
    with pytest.raises(kt.InputError, match=r"\(warmup_steps was 400, not 7\)"):
        run_folder.claim(tmp_path, settings(batch_tokens=99, warmup_steps=7))


@pytest.mark.parametrize(("version", "words"), [(2, "was adam, not muon"), (3, "newer release")])
def test_later_formats_get_no_such_allowance(tmp_path, version, words):
    with pytest.raises(kt.InputError, match=words):
        run_folder.claim(begun(tmp_path, version), settings())


def test_a_run_of_format_1_that_left_nothing_starts_afresh(tmp_path):
    (begun(tmp_path, 1) / "model.keras").unlink()
    assert run_folder.claim(tmp_path, settings()) == {}
    assert json.loads((tmp_path / "config.json").read_text()) == {"format_version": 2, **settings()}
