"""`split_sentences`: running text gets what its sentences would get one by one."""

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer import Status
from keras_transformer.cli.main import main
from tests.support import assert_close

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore::UserWarning")]

SENTENCES = ["two one", "five four.", "three one!", "four two"]
LAYOUT = "\n  - {}\r\n\r\n1) {} {} {}\t42 "
TEXT = LAYOUT.format(*SENTENCES)
SPLIT = {"split_sentences": True}


def laid_out(translations):
    return LAYOUT.format(*translations)


@pytest.fixture(scope="module")
def folder(translator, tmp_path_factory):
    path = tmp_path_factory.mktemp("passages")
    return kt.export(translator, path, signatures=["n_best", "with_options"], **SPLIT)


@pytest.fixture(scope="module")
def served(folder):
    return kt.ExportedModel(folder)


def test_each_sentence_is_translated_in_its_place(translator, served):
    texts = [TEXT, "", "one two", " \n"]
    expected = [laid_out(translator.translate(SENTENCES)), "", "eins zwei", ""]
    assert translator.translate(texts, **SPLIT) == expected
    assert "".join(translator.stream(TEXT, **SPLIT)) == expected[0]
    outputs = served(text=texts)
    assert [text.decode() for text in outputs["text"]] == expected
    assert outputs["status"].tolist() == [0, Status.EMPTY, 0, Status.EMPTY]
    assert translator.translate([], **SPLIT) == served(text=[])["text"].tolist() == []


def test_a_space_comes_between_sentences_that_had_none(translator, served):
    (text,) = translator.translate(["one。two"], **SPLIT)
    assert (
        served.translate(["one。two"])
        == [text]
        == [" ".join(translator.translate(["one。", "two"]))]
    )


def test_the_nth_best_holds_each_sentences_nth_best(translator, served):
    ranks = list(zip(*translator.translate_n_best(SENTENCES, n_best=4), strict=True))
    texts = [laid_out(found.text for found in rank) for rank in ranks]
    scores = np.array([sum(found.score for found in rank) for rank in ranks])
    (own,), outputs = (
        translator.translate_n_best([TEXT], n_best=4, **SPLIT),
        served("n_best", text=[TEXT]),
    )
    assert [found.text for found in own] == [text.decode() for text in outputs["text"][0]] == texts
    assert_close(np.array([found.score for found in own]), scores)
    assert_close(outputs["score"][0], scores)


def test_a_prefix_opens_the_first_sentence_and_a_cap_holds_for_each(translator, served):
    options = {"max_length": 2, "length_penalty": 0.6}
    alone = translator.translate(SENTENCES, prefixes=["drei", "", "", ""], **options)
    outputs = served(
        "with_options", text=[TEXT], prefix=["drei"], **{k: [v] for k, v in options.items()}
    )
    assert outputs["text"][0].decode() == laid_out(alone)
    assert outputs["truncated"].tolist() == [True]
    assert translator.translate([TEXT], prefixes=["drei"], **options, **SPLIT) == [laid_out(alone)]


def test_like_sentences_are_sampled_apart(translator):
    (text,) = translator.translate(["one two\n" * 8], temperature=5.0, seed=1, **SPLIT)
    assert len(set(text.splitlines())) > 1


def test_a_row_says_what_befell_any_of_its_sentences(served):
    rows = {
        "one two\n" * 256: Status.OK,
        "one two\n" * 257: Status.SOURCE_CUT,
        "one\n" + "one " * 600: Status.SOURCE_CUT,
        "one two\n" + " " * 9000 + "two": Status.SOURCE_CUT,
        b"one\n\xff two": Status.INVALID_UTF8,
        "one\n\0two": Status.NUL,
    }
    outputs = served(text=list(rows))
    assert outputs["status"].tolist() == list(rows.values())
    assert outputs["text"][0] == outputs["text"][1] == b"eins zwei\n" * 256


def test_a_row_is_never_answered_in_part(served):
    outputs = served(text=["one"] + ["one\n" * 256] * 32)
    assert outputs["status"].tolist() == [0] * 32 + [Status.OVER_LIMIT]
    assert outputs["text"][-1] == b""
    options = {"prefix": ["", ""], "max_length": [-1, 0], "length_penalty": [0.6, 0.6]}
    outputs = served("with_options", text=["one\ntwo"] * 2, **options)
    assert outputs["status"].tolist() == [Status.BAD_INPUT, 0]
    assert outputs["text"].tolist() == [b"", b"eins\nzwei"]


def test_a_rows_budget_does_not_depend_on_its_neighbours(served):
    def greedy_for_work(texts):
        columns = {"prefix": "", "max_length": 1000, "length_penalty": 10.0}
        outputs = served(
            "with_options", text=texts, **{k: [v] * len(texts) for k, v in columns.items()}
        )
        return outputs["text"][0], outputs["status"][0]

    alone = greedy_for_work(["one\ntwo"])
    assert alone[1] == Status.OVER_BUDGET
    assert greedy_for_work(["one\ntwo", "one\n" * 100]) == alone


def test_the_command_follows_the_flag_and_the_export(translator, folder, tmp_path, capsysbinary):
    (tmp_path / "in.txt").write_text("  - one two\tfive four\n")
    translator.save(tmp_path / "model.keras")
    for model in ([str(tmp_path / "model.keras"), "--split-sentences"], [str(folder)]):
        main(["translate", *model, "--input", str(tmp_path / "in.txt")])
        assert capsysbinary.readouterr().out.decode() == "  - eins zwei\tfünf vier\n"


def test_what_cannot_be_split_is_refused(translator):
    with pytest.raises(kt.InputError, match="`stop`"):
        translator.translate(["one"], stop=["."], **SPLIT)
    language_model = kt.build_language_model(
        kt.TransformerConfig.preset("tiny", decoder_layers=1), translator.tokenizer
    )
    with pytest.raises(kt.InputError, match="from text to text"):
        language_model.translate(["one"], **SPLIT)
