"""Each signature against the model, and what a server's batching asks of them."""

import io
import json
import sys

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer import Status
from keras_transformer.cli.main import main
from tests import support
from tests.support import assert_close

pytestmark = pytest.mark.tensorflow

TEXTS = ["two one", "five", "three four one"]
BAD_TEXTS = {
    "": Status.EMPTY,
    " \t": Status.EMPTY,
    "\0": Status.EMPTY,
    "é" * 2**19: Status.SOURCE_CUT,
    "one" + " " * 9000 + "two": Status.SOURCE_CUT,
    b"\xff one": Status.INVALID_UTF8,
    "one\ud800": Status.INVALID_UTF8,
    "one\0two": Status.NUL,
}
OPTIONS = {
    "serving_default": {},
    "n_best": {},
    "with_options": {"max_length": 6, "length_penalty": 1.0, "prefix": ""},
    "sample": {"max_length": 6, "seed": 7, "prefix": ""},
    "score": {"target": "zwei eins"},
}


def call(exported, signature, texts, **columns):
    usual = {name: [value] * len(texts) for name, value in OPTIONS[signature].items()}
    return exported(signature, text=texts, **{**usual, **columns})


def strings(array):
    return np.vectorize(bytes.decode, [object])(array).tolist()


def assert_same_row(outputs, row, alone):
    for name, array in outputs.items():
        same = assert_close if name == "score" else np.testing.assert_array_equal
        same(array[row : row + 1], alone[name])


def test_any_batch_and_length_is_answered_as_the_model_answers(exported, translator):
    texts = [source for source, _ in support.number_pairs(45, seed=3)] + ["one two three four five"]
    for batch in (texts, texts[:1], []):
        outputs, own = exported(text=batch), [t[0] for t in translator.translate_n_best(batch)]
        assert set(outputs) == {"text", "score", "truncated", "status"}
        assert {value.shape for value in outputs.values()} == {(len(batch),)}
        assert strings(outputs["text"]) == [t.text for t in own]
        assert_close(outputs["score"], np.array([t.score for t in own]))
        assert not outputs["status"].any()


def test_n_best_lists_and_each_rows_options_are_the_models(exported, translator):
    def own(texts, prefix="", **options):  # With prefixes and three places, it is traced once.
        prefixes = [prefix] * len(texts)
        return translator.translate_n_best(texts, prefixes=prefixes, n_best=3, **options)

    lists = exported("n_best", text=TEXTS)
    assert strings(lists["text"]) == [[t.text for t in row] for row in own(TEXTS)]
    assert_close(lists["score"], np.array([[t.score for t in row] for row in own(TEXTS)]))

    rows = {"max_length": [0, 0, 2], "length_penalty": [0, 2, 0.6], "prefix": ["", "drei", ""]}
    outputs = exported("with_options", text=TEXTS, **rows)
    for at, (cap, penalty, prefix) in enumerate(zip(*rows.values(), strict=True)):
        best = own([TEXTS[at]], prefix, max_length=cap or None, length_penalty=penalty)[0][0]
        assert outputs["text"][at].decode() == best.text
        assert outputs["score"][at] == pytest.approx(best.score, abs=1e-4)
    assert outputs["text"][1].startswith(b"drei")
    assert outputs["truncated"].tolist() == [False, False, True]


def test_a_sample_follows_its_rows_seed_alone(exported, translator):
    text, seeds = "six seven eight nine", [*range(30), -1, 2**31 - 1]
    drawn = strings(call(exported, "sample", [text] * len(seeds), seed=seeds)["text"])
    assert len(set(drawn)) > 1
    own = [translator.translate([text], top_k=10, seed=seed, max_length=6)[0] for seed in seeds]
    assert drawn == own


def test_pairs_are_scored_as_the_model_scores_them(exported, translator):
    targets = ["zwei eins", "", "fünf fünf drei zwei"]
    outputs, own = exported("score", text=TEXTS, target=targets), translator.score(TEXTS, targets)
    assert_close(outputs["score"], own.per_sentence)
    assert outputs["length"].tolist() == [len(x) + 1 for x in translator.tokenizer.encode(targets)]


def test_ids_are_served_however_a_client_pads_them(exported, translator):
    rows = [[*row, translator.end_id] for row in translator.tokenizer.encode(TEXTS)]
    lengths = [len(row) for row in rows]
    source = np.array([row + [rows[0][0]] * (9 - len(row)) for row in rows])
    outputs = exported("tokens", source=source, length=lengths)
    assert translator.tokenizer.decode(outputs["tokens"]) == translator.translate(TEXTS)
    assert_same_row(outputs, 1, exported("tokens", source=rows[1:2], length=lengths[1:2]))

    bad = [rows[1], [10**6, 3], [-1, 3], rows[1], rows[1], rows[1]]
    answered = exported("tokens", source=bad, length=[2, 2, 2, 3, -1, 0])
    assert answered["status"].tolist() == [0, *[Status.BAD_INPUT] * 4, Status.EMPTY]
    np.testing.assert_array_equal(answered["tokens"][0], outputs["tokens"][1])
    assert not answered["tokens"][1:].any()
    no_columns = exported("tokens", source=np.zeros((2, 0), int), length=[0, 1])
    assert no_columns["status"].tolist() == [Status.EMPTY, Status.BAD_INPUT]


def test_python_reads_bad_text_as_the_export_does(exported, translator):
    texts = [text for text in BAD_TEXTS if isinstance(text, str) and len(text) < 99]
    outputs = exported(text=texts)
    with pytest.warns(kt.DataWarning, match="invalid UTF-8"), pytest.warns(match="NUL: index 4"):
        own = [best for best, *_ in translator.translate_n_best(texts)]
    assert strings(outputs["text"]) == [best.text for best in own]
    assert_close(outputs["score"], np.array([best.score for best in own]))


def test_a_row_that_asks_for_too_much_is_cut_short_whatever_it_is_merged_with(exported):
    def asking(count):  # So high a penalty makes the longest output the best.
        greedy = {"max_length": [1088] * count, "length_penalty": [10.0] * count}
        return call(exported, "with_options", ["one"] * count, **greedy)

    alone, merged, crowd = asking(1), asking(32), asking(150)
    assert {*alone["status"], *merged["status"], *crowd["status"]} == {Status.OVER_BUDGET}
    assert_same_row(merged, 31, alone)
    words = [len(outputs["text"][0].split()) for outputs in (crowd, alone)]
    assert 10 < words[0] < words[1] < 100


def test_ordinary_sentences_are_within_their_budget_even_with_a_distant_cap(exported, translator):
    texts = [source for source, _ in support.number_pairs(150, seed=5)]
    outputs = call(
        exported, "with_options", texts, max_length=[1088] * 150, length_penalty=[0.3] * 150
    )
    assert not outputs["status"].any() and strings(outputs["text"]) == translator.translate(texts)


@pytest.mark.parametrize("signature", OPTIONS)
def test_a_bad_row_gets_a_status_and_leaves_the_others_alone(exported, signature):
    texts = [TEXTS[0], *BAD_TEXTS, TEXTS[2]]
    outputs = call(exported, signature, texts)
    assert outputs["status"].tolist() == [0, *BAD_TEXTS.values(), 0]
    assert np.isfinite(outputs["score"]).all()
    for row, text in {0: TEXTS[0], 1: "", 9: TEXTS[2]}.items():
        assert_same_row(outputs, row, call(exported, signature, [text]))
    assert_close(outputs["score"][8], call(exported, signature, ["one two"])["score"][0])
    assert {len(array) for array in call(exported, signature, []).values()} == {0}


@pytest.mark.parametrize(
    ("signature", "name", "values"),
    [
        ("with_options", "max_length", [-1, 1089, 2**31 - 1, -(2**31)]),
        ("with_options", "length_penalty", [np.nan, np.inf, -10, 10.5]),
        ("with_options", "prefix", ["a" * 2**20, "a " * 2000]),
        ("sample", "max_length", [-1, 2**31 - 1]),
        ("score", "target", ["a" * 2**20, "a " * 2000]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_out_of_range_refuses_only_its_row(exported, signature, name, values):
    column = [*values, OPTIONS[signature][name]]
    outputs = call(exported, signature, TEXTS[:1] * len(column), **{name: column})
    assert outputs["status"].tolist() == [Status.BAD_INPUT] * len(values) + [0]
    assert not outputs["score"][:-1].any() and not any(outputs.get("text", [""])[:-1])
    assert_same_row(outputs, len(values), call(exported, signature, TEXTS[:1]))


def test_rows_past_the_limit_on_work_are_refused_and_can_be_sent_again(exported):
    limits, options = exported.card["limits"], {"length_penalty": 0.0, "prefix": ""}
    options["max_length"] = limits["output_tokens"]
    tokens = 2 + limits["output_tokens"]
    fit = limits["request_work"] // (tokens + tokens**2 // 128)
    outputs = exported(
        "with_options", text=["five"] * 250, **{k: [v] * 250 for k, v in options.items()}
    )
    assert outputs["status"].tolist() == [0] * fit + [Status.OVER_LIMIT] * (250 - fit)
    answers = exported.answers(["five"] * 250, "with_options", **options)
    assert {(answer["text"], answer["status"]) for answer in answers} == {("fünf", 0)}


def test_rows_past_the_limits_on_rows_and_bytes_are_refused(exported):
    outputs = exported(text=[""] * 8191 + ["five"] * 50_000)
    assert outputs["text"][8191] == b"f\xc3\xbcnf"
    assert outputs["status"][8191:].tolist() == [0] + [Status.OVER_LIMIT] * 49_999
    statuses = exported(text=["\u200b" * 3000] * 1100)["status"]  # No tokens, but 8 KiB are read.
    assert (statuses == Status.OVER_LIMIT).tolist() == [False] * 1024 + [True] * 76


@pytest.mark.parametrize(
    ("signature", "inputs", "words"),
    [
        ("best", {"text": ["a"]}, "has the signatures"),
        ("score", {"text": ["a"]}, r"takes \['target', 'text'\]"),
        ("score", {"text": ["a"], "target": []}, "one row per sentence"),
        ("n_best", {"text": "a"}, r"strings of shape \[batch\]"),
        ("n_best", {"text": [1]}, "must be strings"),
        ("tokens", {"source": [4, 3], "length": [2]}, r"int32 of shape \[batch, any\]"),
        ("tokens", {"source": [[2**40]], "length": [1]}, "must be int32"),
    ],
)
def test_a_malformed_call_is_named(exported, signature, inputs, words):
    with pytest.raises(kt.InputError, match=words):
        exported(signature, **inputs)


def test_the_command_line_takes_its_flags_to_the_right_signature(version, monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"two one\n\n")))
        main(["translate", str(version), *flags])
        return capsys.readouterr()

    lists = [json.loads(line)["n_best"] for line in run("--n-best", "2").out.splitlines()]
    assert [len(found) for found in lists] == [2, 1] and lists[0][0]["text"] == "zwei eins"
    out, err = run("--max-length", "1")
    assert out == "zwei\n\n" and "line 1 was truncated" in err
    assert "at most 3" in run("--n-best", "4").err
