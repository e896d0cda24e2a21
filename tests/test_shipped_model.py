"""`saved_models/en_es` does what the README and its card say."""

import re
import shlex
from pathlib import Path

import pytest

import keras_transformer as kt
from keras_transformer.cli.main import _parser, main
from keras_transformer.serving.runtime.exported import read_card
from tests import support
from tests.support import SHIPPED

pytestmark = pytest.mark.tensorflow

# What people write, and what the answer must match.
WRITTEN = {
    "WHERE IS THE TRAIN STATION?": "¿DÓNDE [A-ZÁÓ ]*ESTACIÓN[A-Z ]*\\?",
    "Turn Left At The Bank": r"([A-Z]\w* )+Banco\.?",
    "The repair costs $1,249.50.": r"\D* \$1,249\.50\.",
    "The meeting is on 14 March 2027 at 10:45.": r"\D* 14 \D* 2027 \D* 10:45\.",
    "See https://example.org/help?id=7.": r"\D* https://example\.org/help\?id=7\.",
    "Hello {name}, you have %d new messages.": r"\w+ \{name\}, \w+ %d [\w ]+\.",
    "Open the <b>door</b> before you leave.": r"\w+ la <b>puerta</b> [\w ]+\.",
    "I passed the exam 🎉": r"[\w ]+ examen 🎉",
    "We call the city Москва.": r"[\w ]+ Москва[\w ]*\.",
    "It was raining, so Dr. Lee drove me home. We had tea. Then she left.": (
        r"[^.]* Dr\. Lee [^.]*\. [^.]* té\. [^.]* fue\."
    ),
    "Today:\n  - Open the door.\n  - Sit down.": r"Hoy:\n  - [\w ]+ puerta\.\n  - \w+\.",
}
# What once went wrong, with status 0.
MENDED = {
    "Is Tom Canadian?": r"¿.* canadiense\?",
    "I met François yesterday.": r"Ayer .* François\.",
    "My broth\xader is a teach&shy;er.": r"Mi hermano es \w+\.",
    "Hello.<br><br>The dog runs.": r"Hola\.<br><br>El perro corre\.",
    "<!-- A note. Keep it. -->": r"<!-- A note\. Keep it\. -->",
    "See https://example.org/a?x[]=1&y=2 now.": r".* https://example\.org/a\?x\[]=1&y=2 .*",
    "See #niño now.": r".* #niño .*",
    "I like 1️⃣.": r"Me gusta .*1️⃣\.",
    "I ran 5 km.": r"Corrí 5 km\.",
    "It costs $1,249.50.": r"Cuesta \$1\.249,50\.",
    "| The dog | The house |": r"\| El perro \| La casa \|",
    "I cannot find the book '%s'.": r"No puedo .* libro '%s'\.",
    "I can't go.": r"No puedo ir\.",
    "I use Yahoo! Mail.": r"Uso Correo Yahoo\.",
    "I like the cafe\u0301.": r"Me gusta la cafetería\.",
    "Where is the Acme Inc.?": r"¿Dónde está la Acme S\.A\.\?",
}
TERMS = {
    "can": "lata",
    "Yahoo! Mail": "Correo Yahoo",
    "Acme Inc.": "Acme S.A.",
    "café": "cafetería",
}


@pytest.fixture(scope="module")
def model():
    return kt.load_model(SHIPPED)


@pytest.fixture(scope="module")
def exported():
    return kt.ExportedModel(SHIPPED, ["serving_default"])


@pytest.mark.parametrize("page", ["README.md", "docs/text.md"])
def test_the_docs_show_its_real_answer(page):
    text, command, answer = re.search(
        r'\$ echo "(.*)" \| keras-transformer (.*)\n(.*)', (support.ROOT / page).read_text("utf-8")
    ).groups()
    done = support.python(
        "-m", "keras_transformer_command", *command.split(), cwd=support.ROOT, input=text
    )
    assert (done.stdout, done.stderr) == (f"{answer}\n", "")


def test_it_takes_text_as_people_write_it(exported):
    answers = exported(text=list(WRITTEN))
    assert [x for x in answers["status"] if x] in ([], [kt.Status.DOUBTFUL])
    for answer, pattern in zip(answers["text"], WRITTEN.values(), strict=True):
        assert re.fullmatch(pattern, answer.decode())


def test_it_doubts_text_that_is_unlike_its_corpus(exported):
    answers = exported(text=["I am tired.", "Regulators scrutinised the leveraged acquisition."])
    assert answers["status"].tolist() == [kt.Status.OK, kt.Status.DOUBTFUL]
    assert answers["confidence"][0] > 0.8 > 0.5 > answers["confidence"][1]


@pytest.mark.filterwarnings("error::keras_transformer.DataWarning")
def test_names_units_markup_and_terms_come_through(model):
    answers = model.translate(list(MENDED), glossary=TERMS, number_format=("1,234.5", "1.234,5"))
    for answer, pattern in zip(answers, MENDED.values(), strict=True):
        assert re.fullmatch(pattern, answer)


def test_it_is_small_and_its_card_credits_the_data():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*")) <= 12 * 2**20
    about = read_card(SHIPPED)["about"]
    assert "Tatoeba" in about["data"]["credit"] and about["data"]["licence"].startswith("CC BY 2.0")


def test_no_request_can_abort_its_server_or_buy_unbounded_work():
    assert "pad_variable_length_inputs: false" in (SHIPPED / "batching_params.pbtxt").read_text()
    assert read_card(SHIPPED)["limits"]["work_budget"] == 30


def test_the_cards_commands_parse_and_name_recipes_that_are_here():
    commands = read_card(SHIPPED)["about"]["commands"]
    stages = [_parser().parse_args(shlex.split(command)[1:]) for command in commands][:3]
    recipes = [kt.read_config(support.ROOT / stage.config)[1] for stage in stages]
    assert [recipe.augment for recipe in recipes] == [False, True, True]
    assert [stage.init for stage in stages] == [None, stages[0].out, stages[1].out]


@pytest.mark.slow
def test_it_verifies_and_loads_back_as_the_model_that_it_serves(model, exported):
    assert len(kt.verify_export(SHIPPED, repeats=1).outputs) == 6
    assert model.translate(list(WRITTEN)) == exported.translate(list(WRITTEN))


@pytest.mark.slow
def test_a_glossary_works_in_the_command_a_file_and_an_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    terms = "Français;English;Español\r\nvoiture;car;automóvil\r\nmaison;house;chalé\r\n"
    Path("terms.csv").write_bytes(terms.encode("cp1252"))
    Path("in").write_text("My car is red.\nShe sold the house.\n")
    flags = ["--glossary", "terms.csv"]
    translate = ["translate", str(SHIPPED), "--input", "in"]
    for cure in ["--glossary-encoding", "cp1252"], ["--glossary-columns", "en", "es"]:
        assert main([*translate, *flags]) and cure[0] in capsys.readouterr().err
        flags += cure
    assert not main([*translate, *flags])
    answers = capsys.readouterr().out.splitlines()
    assert "Mi automóvil es" in answers[0] and "el chalé." in answers[1]

    assert not main(["export", str(SHIPPED), "--out", "x", "--signatures", "score", *flags])
    texts = Path("in").read_text().splitlines()
    assert kt.ExportedModel("x", ["serving_default"]).translate(texts) == answers
    model = kt.load_model("x")
    glossary = {"car": "automóvil", "house": "chalé"}
    model.decoding = model.decoding.replace(glossary=glossary, length_penalty=1.0)
    model.save("model.keras")
    assert kt.load_model("model.keras").translate(texts) == answers
