"""`saved_models/en_es` does what the README and its card say."""

import re
import shlex

import pytest

import keras_transformer as kt
from keras_transformer.cli.main import _parser
from keras_transformer.serving.runtime.exported import read_card
from tests import support

pytestmark = pytest.mark.tensorflow

VERSION = support.ROOT / "saved_models" / "en_es" / "1"


def test_the_readme_shows_its_real_answer():
    readme = (support.ROOT / "README.md").read_text("utf-8")
    text, command, answer = re.search(
        r'\$ echo "(.*)" \| keras-transformer (.*)\n(.*)', readme
    ).groups()
    done = support.python(
        "-m", "keras_transformer_command", *command.split(), cwd=support.ROOT, input=text
    )
    assert (text, done.stdout) == ("I love you very much", f"{answer}\n")


def test_it_is_small_and_its_card_credits_the_data():
    assert sum(path.stat().st_size for path in VERSION.rglob("*")) <= 20e6
    about = read_card(VERSION)["about"]
    assert "Tatoeba" in about["data"]["credit"] and about["data"]["licence"].startswith("CC BY 2.0")


def test_no_request_can_abort_its_server_or_buy_unbounded_work():
    assert "pad_variable_length_inputs: false" in (VERSION / "batching_params.pbtxt").read_text()
    assert read_card(VERSION)["limits"]["work_budget"] == 30


def test_the_cards_commands_parse_and_name_a_recipe_that_is_here():
    commands = read_card(VERSION)["about"]["commands"]
    train, *_ = (_parser().parse_args(shlex.split(command)[1:]) for command in commands)
    assert kt.read_config(support.ROOT / train.config)[1].epochs == 18


@pytest.mark.slow
def test_it_verifies_and_loads_back_as_the_model_that_it_serves():
    texts = ["Where is the train station?", "My sister bought two red apples."]
    assert len(kt.verify_export(VERSION, repeats=1).outputs) == 6
    exported = kt.ExportedModel(VERSION, ["serving_default"])
    options = {name: exported.card["decoding"][name] for name in ("beam_size", "length_penalty")}
    assert kt.load_model(VERSION).translate(texts, **options) == exported.translate(texts)
