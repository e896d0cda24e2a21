"""Which run a folder lets go on, and what it shows of that run."""

import copy
import dataclasses
import json

import pytest

import keras_transformer as kt
from keras_transformer.training import reports, run_folder
from keras_transformer.training.recipe import CHOICES

TINY = kt.Recipe.preset("tiny")
EARLIER = {"algorithm": "adam", "batch_tokens": 1536, "learning_rate": 4e-3}
EARLIER |= {"warmup_steps": 400, "weight_decay": None}


def claim(folder, recipe, model="tiny", names_model=False):
    """The record that a run with these settings goes on with."""
    asked = {"model": dataclasses.asdict(kt.TransformerConfig.preset(model))}
    asked |= {"recipe": dataclasses.asdict(recipe), "data": {"train": 1, "dev": None}, "init": None}
    named = recipe._named | ({"model"} if names_model else set())
    record = run_folder.record_for(folder, asked, named, lambda: dict.fromkeys(CHOICES, True))
    run_folder.write_record(folder, record)
    return record


def begun(folder, version=2, without=(), **changes):
    record = claim(folder, kt.Recipe(epochs=5, **EARLIER | changes), "small")
    record["recipe"] = {name: x for name, x in record["recipe"].items() if name not in without}
    (folder / "config.json").write_text(json.dumps(record | {"format_version": version}))
    (folder / "model.keras").touch()
    return folder


@pytest.mark.parametrize(
    "recipe",
    [kt.Recipe(), TINY, kt.Recipe.preset("base", seed=3), TINY.replace(augment="auto")],
    ids=["defaults", "a preset", "one with a budget", "an open choice"],
)
def test_a_resumed_run_keeps_whatever_is_not_named(tmp_path, recipe):
    stored = json.loads((begun(tmp_path, seed=3, lora_rank=2) / "config.json").read_text())
    assert claim(tmp_path, recipe) == stored
    assert claim(tmp_path, copy.deepcopy(recipe).replace(epochs=6))["recipe"]["epochs"] == 6
    assert claim(tmp_path, recipe)["recipe"] == stored["recipe"] | {"epochs": 6}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"batch_tokens": 2560}, "batch_tokens was 1536, not 2560"),  # Though it is tiny's own.
        ({"lora_rank": None}, "lora_rank was 2, not None"),
        ({"augment": False}, "augment was True, not False"),
        ({"steps": 10**6}, "5 epochs, which can only grow"),
    ],
)
def test_what_is_named_must_be_the_runs_own(tmp_path, changes, words):
    with pytest.raises(kt.InputError, match=words):
        claim(begun(tmp_path, lora_rank=2), TINY.replace(**changes))
    with pytest.raises(kt.InputError, match="encoder_layers was 6, not 4"):
        claim(tmp_path, TINY, names_model=True)


def test_settings_that_a_release_had_no_name_for_are_what_it_did(tmp_path):
    begun(tmp_path, 1, without=["algorithm", "lora_rank", *CHOICES])
    with pytest.raises(kt.InputError, match="lora_rank was None, not 4"):
        claim(tmp_path, TINY.replace(lora_rank=4))
    expected = kt.Recipe(epochs=5, **EARLIER, **dict.fromkeys(CHOICES, False))
    assert kt.Recipe(**claim(tmp_path, TINY)["recipe"]) == expected


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(kt.InputError, match="newer release"):
        claim(begun(tmp_path, 3), TINY)


def test_a_run_that_left_nothing_starts_afresh(tmp_path):
    (begun(tmp_path, 1) / "model.keras").unlink()
    record = claim(tmp_path, TINY)
    assert (record["format_version"], record["recipe"]["algorithm"]) == (2, "muon")


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"a":' * 100_000, "nested too deeply"), ('{"recipe"', "not valid JSON"), ("[]", "no run's")],
    ids=["deep", "cut short", "another program's"],
)
def test_a_damaged_record_is_named(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(kt.InputError, match=words), run_folder.locked(tmp_path):
        pass


def test_the_log_reads_back_and_is_drawn(tmp_path):
    rows = [
        {"step": n, "epoch": n / 2, "minutes": 0.25, "loss": 1 / n, "accuracy": 0.5} for n in (2, 4)
    ]
    rows[1]["val_chrf"] = 7.0
    reports.write_reports(tmp_path, rows)
    assert reports.read_log(tmp_path) == rows
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "log.csv").write_bytes(b"step\n\xff,1")
    assert reports.read_log(tmp_path) == []
