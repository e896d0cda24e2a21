import re
import runpy
import sys

import pytest

from tests import support

pytestmark = pytest.mark.slow

EXAMPLES = support.ROOT / "examples"


@pytest.mark.parametrize("name", ["transcribe.py", "vision.py"])
def test_the_example_learns_its_task(name):
    assert runpy.run_path(EXAMPLES / name)["accuracy"] >= 0.9


def test_the_forecaster_beats_the_last_value():
    example = runpy.run_path(EXAMPLES / "forecast.py")
    assert example["error"] < example["naive_error"] / 3


@pytest.mark.tensorflow
def test_the_classifier_learns_and_is_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(EXAMPLES / "classify.py")
    assert example["accuracy"] >= 0.9 and example["served"] == ["good", "bad"]


def test_the_language_model_continues_its_prompts():
    continuations = runpy.run_path(EXAMPLES / "language_model.py")["continuations"]
    assert continuations == ["comes Saturday", "Sunday"]


@pytest.mark.tensorflow
def test_the_whole_road_in_python(tmp_path, monkeypatch, capsys):
    pairs = support.number_pairs(6000)
    for name, texts in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(texts), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "en", "de", "--layers", "1", "--epochs", "21"])
    runpy.run_path(EXAMPLES / "translate.py")
    assert f"{pairs[0][0]} -> {pairs[0][1]}\n" in capsys.readouterr().out


@pytest.mark.tensorflow
def test_the_demo_learns_to_pronounce(tmp_path):
    done = support.python(EXAMPLES / "pronounce.py", "--steps", 300, cwd=tmp_path)
    assert float(re.search(r"phoneme error rate (.*)%", done.stdout)[1]) < 70
    assert (tmp_path / "saved_models" / "pronounce" / "1" / "saved_model.pb").exists()
