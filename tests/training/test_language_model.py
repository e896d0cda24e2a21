"""Runs on plain text."""

import gzip
import json
import math
import re
import signal

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.cli.main import main
from tests import support
from tests.training import runs

TEXT = "".join(f"{word}:\n  {other}\n" for word, other in support.NUMBERS.items()) * 60
MODEL = {"decoder_layers": 1, "d_model": 16, "num_heads": 2, "ff_dim": 32, "dropout": 0.05}
MODEL |= {"positions": "rotary"}
RECIPE = {"steps": 100, "vocab_size": 300, "batch_tokens": 128, "max_length": 16, "eval_steps": 50}
RECIPE |= {"learning_rate": 0.02, "warmup_steps": 5, "algorithm": "adam"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With `run`, which the command trained."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text(TEXT, "utf-8")
    (folder / "short.txt").write_text(TEXT[:50], "utf-8")
    (folder / "config.json").write_text(json.dumps({"model": MODEL, "recipe": RECIPE}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_transformer.training.reports._draw_curves", lambda _, to: to.touch())
        patch.chdir(folder)
        assert main(["train", "--text", "text.txt", "--config", "config.json", "--out", "run"]) == 0
        yield folder


def test_the_model_continues_a_prompt_with_its_spaces_and_line_breaks(folder):
    model = kt.load_model(folder / "run")
    first, second = model.translate(["two:\n", "three:"], max_length=6)
    assert re.match(r"  \w+\n", first) and re.match(r"\n  \w+\n", second)
    assert runs.log(folder / "run")[-1]["val_perplexity"] < 2


def test_a_stopped_run_resumes_to_the_same_weights_from_a_file_saved_otherwise(folder, capsys):
    other = folder / "windows.txt.gz"
    other.write_bytes(gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")))
    settings = (folder / "stopped", *kt.read_config(folder / "config.json"))
    interrupt = runs.at_batch(25, lambda model: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        kt.train(kt.read_text(folder / "text.txt"), *settings, callbacks=[interrupt])
    kt.train(kt.read_text(other), *settings)
    said = capsys.readouterr().out
    assert "Resuming from step 25" in said and "best perplexity on held-out text is 1." in said
    support.assert_same_weights(runs.weights(settings[0]), runs.weights(folder / "run"), 1e-6)
    with pytest.raises(kt.InputError, match="other training data"):
        kt.train(kt.read_text([other, other]), *settings)


def test_evaluate_gives_the_perplexity_of_each_row_after_the_start_token(folder, capsys):
    assert main(["evaluate", "run", "--text", "short.txt", "--json"]) == 0
    scores, model = json.loads(capsys.readouterr().out), kt.load_model(folder / "run")
    ids = [*model.tokenizer.encode([TEXT[:50]])[0], model.end_id]
    rows = [ids[at : at + 16] for at in range(0, len(ids), 16)]
    nats = -model.score(None, rows).per_token.sum()
    assert len(rows) > 1 and (scores["tokens"], scores["row_length"]) == (len(ids), 16)
    assert scores["perplexity"] == pytest.approx(np.exp(nats / len(ids)), rel=1e-4)
    bits = nats / math.log(2) / len(TEXT[:50].encode())
    assert scores["bits_per_byte"] == pytest.approx(bits, rel=1e-4)


def test_lora_adapts_a_language_model_to_other_text(folder):
    (folder / "new.txt").write_text("one: two: three:\n" * 100)
    text, recipe = kt.read_text(folder / "new.txt"), kt.Recipe(**RECIPE, lora_rank=2)
    recipe = recipe.replace(steps=20, eval_steps=10)
    kt.train(text, folder / "tuned", recipe=recipe, init=folder / "run", dev_text=text)
    first, last = (row["val_perplexity"] for row in runs.log(folder / "tuned"))
    assert last < first and (folder / "tuned" / "adapter.npz").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --out x --text short.txt", "too few to hold some out"),
        ("train --out x --text text.txt --pairs text.txt", "takes the place of pairs"),
        ("train --out x --dev-text text.txt", "--dev-text goes with --text"),
        ("train --out x --text text.txt --metric chrf", "`metric` is a setting for pairs"),
        ("train --out x --text text.txt --init NUMBERS", "is a translator"),
        ("train --out x --text run", "is a folder"),
        ("evaluate NUMBERS --text text.txt", "scores a language model"),
        ("evaluate run --text text.txt --beam-size 2", "--beam-size does not change"),
        ("evaluate run --text text.txt --max-length 99999", "at most 65,536 tokens"),
    ],
)
def test_a_mistake_gets_one_line(folder, capsys, command, message):
    numbers = support.ROOT / "tests" / "fixtures" / "numbers.keras"
    assert main([str(numbers) if x == "NUMBERS" else x for x in command.split()]) == 1
    assert message in capsys.readouterr().err and not (folder / "x").exists()


@pytest.mark.slow
@pytest.mark.tensorflow
def test_its_export_answers_as_the_model_does(folder):
    model, prompts = kt.load_model(folder / "run"), ["two:\n", "three:", "  ", ""]
    exported = kt.ExportedModel(kt.export(model, folder / "served", signatures=[], max_length=6))
    assert exported.translate(prompts) == model.translate(prompts, max_length=6)
