"""Which run a folder lets go on, and what it shows of that run."""

import dataclasses
import json

import pytest

import keras_transformer as kt
from keras_transformer.training import reports, run_folder

EARLIER = {"algorithm": "adam", "batch_tokens": 1536, "learning_rate": 4e-3}
EARLIER |= {"warmup_steps": 400, "weight_decay": None}


def settings(**changes):
    recipe = dataclasses.asdict(kt.Recipe.preset("tiny", **{"epochs": 5, **changes}))
    return {"model": None, "recipe": recipe, "data": {"train": 1, "dev": None}, "init": None}


def claim(folder, settings):
    record, kept = run_folder.record_for(folder, settings)
    run_folder.write_record(folder, record)
    return kept


def begun(folder, version, **changes):
    record = {"format_version": version, **settings(**EARLIER | changes)}
    (folder / "config.json").write_text(json.dumps(record))
    (folder / "model.keras").touch()
    return folder


def test_a_default_run_of_format_1_keeps_its_defaults_as_its_budget_grows(tmp_path):
    begun(tmp_path, 1)
    for epochs in (5, 6, 6):
        assert claim(tmp_path, settings(epochs=epochs)) == EARLIER
    assert kt.read_config(tmp_path / "config.json")[1] == kt.Recipe(**EARLIER, epochs=6)


def test_what_its_command_set_must_still_be_repeated(tmp_path):
    begun(tmp_path, 1, batch_tokens=99)
    assert "batch_tokens" not in claim(tmp_path, settings(batch_tokens=99))
    with pytest.raises(kt.InputError, match=r"\(batch_tokens was 99, not 2560\)"):
        claim(tmp_path, settings())
    with pytest.raises(kt.InputError, match=r"\(warmup_steps was 400, not 7\)"):
        claim(tmp_path, settings(batch_tokens=99, warmup_steps=7))


@pytest.mark.parametrize(("version", "words"), [(2, "was adam, not muon"), (3, "newer release")])
def test_later_formats_get_no_such_allowance(tmp_path, version, words):
    with pytest.raises(kt.InputError, match=words):
        claim(begun(tmp_path, version), settings())


def test_a_run_from_before_lora_was_a_setting_had_none(tmp_path):
    record = {"format_version": 2, **settings()}
    del record["recipe"]["lora_rank"]
    (begun(tmp_path, 2) / "config.json").write_text(json.dumps(record))
    assert claim(tmp_path, settings()) == {}
    with pytest.raises(kt.InputError, match="lora_rank was None, not 4"):
        claim(tmp_path, settings(lora_rank=4))


def test_a_run_of_format_1_that_left_nothing_starts_afresh(tmp_path):
    (begun(tmp_path, 1) / "model.keras").unlink()
    assert claim(tmp_path, settings()) == {}
    assert json.loads((tmp_path / "config.json").read_text()) == {"format_version": 2, **settings()}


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
