"""Models and exports take any iterable, and report a reply in the same words."""

import warnings

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.requests.reporter import Reporter
from keras_transformer.status import Reply, Status


class SortedColumn:
    """As a pandas column after `sort_values`: an index finds another row than that place holds."""

    ndim = 1

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, label):
        return self.rows[label - 1]


TEXTS = ["four", "one two", "three"]
ANSWERS = ["vier", "eins zwei", "drei"]
FORMS = {
    "generator": lambda rows: (row for row in rows),
    "tuple": tuple,
    "array": lambda rows: np.array(rows, object if isinstance(rows[0], list) else None),
    "sorted column": SortedColumn,
}


@pytest.fixture(scope="module")
def export(version):
    return kt.ExportedModel(version, ["serving_default"], quick_start=True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_model_answers_any_iterable_in_its_order(translator, form):
    assert translator.translate(form(TEXTS)) == ANSWERS
    assert translator.translate(form(TEXTS), prefixes=form(["", "eins", "drei"])) == ANSWERS
    scores = translator.score(form(TEXTS), form(ANSWERS)).per_sentence
    assert scores.tolist() == translator.score(TEXTS, ANSWERS).per_sentence.tolist()
    ids = [[*row, translator.end_id] for row in translator.tokenizer.encode(TEXTS)]
    assert translator.tokenizer.decode(translator.generate(form(ids)).tokens[:, 0]) == ANSWERS


@pytest.mark.tensorflow
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_export_answers_any_iterable_in_its_order(export, form):
    assert export.translate(form(TEXTS)) == ANSWERS
    assert [answer["text"] for answer in export.answers(form(TEXTS))] == ANSWERS
    assert [text.decode() for text in export(text=form(TEXTS))["text"]] == ANSWERS


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.array([TEXTS]), "list of strings"),
        (SortedColumn(["one", float("nan")]), "Item 1 is nan"),
        (np.array("one"), "list of strings"),
        (None, "list of strings"),
    ],
)
def test_what_is_not_a_list_of_texts_is_refused(translator, given, words):
    with pytest.raises(kt.InputError, match=words):
        translator.translate(given)


@pytest.mark.tensorflow
def test_a_model_and_its_export_warn_alike_and_at_the_callers_line(translator, export):
    texts, said = ["one", "two\0", "", "three \ud800", " " * 9 + "one " * 600], []
    for translate in (translator.translate, export.translate):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            translate(texts)
        said.append([(str(x.message), x.filename) for x in caught if x.category is kt.DataWarning])
    assert said[0] == said[1] and len(said[0]) >= 3
    assert {file for _, file in said[0]} == {__file__}


@pytest.mark.tensorflow
def test_an_export_warns_of_a_truncated_output(version, monkeypatch):
    export = kt.ExportedModel(version, ["with_options"], quick_start=True)
    short = {"prefix": "", "max_length": 2, "length_penalty": 0.6}
    answers = export.answers(["one", "one two three"], "with_options", **short)
    monkeypatch.setattr(export, "answers", lambda texts: answers)
    with pytest.warns(kt.DataWarning, match=r"1 text\(s\) truncated.*length cap.*: index 1\."):
        assert export.translate(["one", "one two three"]) == ["eins", "eins zwei"]


def test_every_status_of_a_loss_has_words_of_its_own():
    remarks = {status: Reporter(5).remarks(Reply([], status)) for status in Status}
    assert remarks.pop(Status.OK) == remarks.pop(Status.EMPTY) == []
    assert len({remark for (remark,) in remarks.values()}) == len(remarks)
    assert not any("the status" in remark for (remark,) in remarks.values())
