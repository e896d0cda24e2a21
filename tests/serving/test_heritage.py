"""What an export holds carries over to the model that is loaded from it, and to its next export."""

import json
import shutil

import pytest

import keras_transformer as kt
from keras_transformer.model.heritage import credit_in
from keras_transformer.paths import CARD
from keras_transformer.serving.runtime.exported import read_card
from tests import support
from tests.test_formats import unpacked
from tests.training import runs

pytestmark = pytest.mark.tensorflow

CREDIT = {"licence": "CC0", "credit": "Made-up pairs"}
ABOUT = CREDIT | {"score": {"bleu": 12.5}}
CHOSEN = {"signatures": ["serving_default", "score"], "n_best": 2, "xla": True}
CHOSEN |= {"sampling": {"temperature": None, "top_k": None, "top_p": 0.8}}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """With a beam of 3, a length penalty of 1 and a glossary, none of which its model had."""
    return unpacked("version-0.1.0", tmp_path_factory.mktemp("released")) / "export" / "1"


@pytest.fixture(scope="module")
def model(released):
    return kt.load_model(released)


def loaded_with(entries, released, folder):
    (shutil.copytree(released, folder) / CARD).write_text(json.dumps(read_card(released) | entries))
    return kt.load_model(folder)


@pytest.fixture(scope="module")
def with_choices(released, tmp_path_factory):
    entries = CHOSEN | {"limits": {"work_budget": 77}}
    return loaded_with(entries, released, tmp_path_factory.mktemp("chosen") / "1")


@pytest.fixture
def next_card(monkeypatch):
    """The card that `export` would write, without the time that tracing takes."""
    from keras_transformer.serving.publish import _card

    def card_alone(servable, path, about, int8):
        return json.loads(json.dumps(_card(servable, about)))

    monkeypatch.setattr("keras_transformer.serving.export.publish", card_alone)
    return lambda model, **settings: kt.export(model, "unused", **settings)


def test_exporting_an_export_changes_nothing(released, model, next_card):
    before, after = read_card(released), next_card(model)
    assert before["decoding"].items() <= after["decoding"].items()
    assert dict(model.decoding.glossary) == {"four": "Quattro"}
    for name in ("about", "signatures", "n_best", "sampling", "xla"):
        assert after[name] == before[name]


def test_the_settings_that_were_chosen_come_through_a_keras_file(with_choices, next_card, tmp_path):
    with_choices.save(tmp_path / "model.keras")
    card = next_card(kt.load_model(tmp_path / "model.keras"))
    assert {name: card[name] for name in CHOSEN} == CHOSEN
    assert (card["limits"]["work_budget"], card["about"]) == (77, ABOUT)


def test_each_can_be_overridden_alone(with_choices, next_card):
    changes = {"about": {"score": None, "owner": "me"}, "sampling": {"temperature": 0.5}}
    card = next_card(with_choices, beam_size=1, xla=False, signatures=[], **changes)
    assert card["about"] == CREDIT | {"owner": "me"}
    assert card["sampling"] == {"temperature": 0.5, "top_k": None, "top_p": 0.8}
    assert (card["n_best"], card["xla"], card["signatures"]) == (1, False, ["serving_default"])
    assert (card["decoding"]["length_penalty"], card["limits"]["work_budget"]) == (1.0, 77)
    assert not next_card(with_choices, quantization="int8")["xla"]


def test_what_only_followed_the_options_follows_new_ones(released, next_card, tmp_path):
    usual = {"n_best": 3, "sampling": {"temperature": None, "top_k": 10, "top_p": None}}
    card = next_card(loaded_with(usual, released, tmp_path / "1"), beam_size=6, top_p=0.5)
    assert (card["n_best"], card["sampling"]["top_k"], card["sampling"]["top_p"]) == (6, None, 0.5)


def test_any_change_to_the_weights_drops_the_score_and_keeps_the_credit(released, model, next_card):
    changed = kt.load_model(released)
    changed.weights[-1].assign(changed.weights[-1] + 1e-3)
    assert next_card(changed)["about"] == next_card(kt.Ensemble([model, model]))["about"] == CREDIT


@pytest.mark.slow
def test_a_run_that_starts_from_an_export_keeps_its_options_and_credit(
    released, next_card, tmp_path
):
    card = next_card(kt.load_model(runs.train(tmp_path, init=released, recipe={"steps": 2})))
    assert (card["decoding"]["length_penalty"], card["decoding"]["beam_size"]) == (1.0, 3)
    assert (card["decoding"]["glossary"], card["about"]) == ([["four", "Quattro"]], CREDIT)


def test_the_shipped_models_credit_is_its_data():
    about = read_card(support.SHIPPED)["about"]
    assert credit_in(about) == {"data": about["data"]}


@pytest.mark.parametrize(
    ("about", "credit"),
    [
        ({"License": "MIT", "test_bleu": 3.0, "f1": 0.5}, {"License": "MIT"}),
        ({"dataset": {"by": "A", "dev_BLEU": 3}}, {"dataset": {"by": "A"}}),
        ({"model": {"authors": ["A", "B"], "epochs": 3}}, {"model": {"authors": ["A", "B"]}}),
        ({"notes": ["Tatoeba, CC BY 2.0", "Good at slang"]}, {"notes": ["Tatoeba, CC BY 2.0"]}),
    ],
)
def test_credit_is_found_wherever_it_stands(about, credit):
    assert credit_in(about) == credit


def test_a_lost_card_is_not_passed_over(released, tmp_path):
    (shutil.copytree(released, tmp_path / "1") / CARD).unlink()
    with pytest.raises(kt.InputError, match=r"no readable .*model_card"):
        kt.load_model(tmp_path)
