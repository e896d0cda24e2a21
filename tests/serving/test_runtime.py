"""Opening, calling and verifying an export that is old, damaged or from a later release."""

import contextlib
import functools
import io
import json
import operator
import shutil
import subprocess
import sys
import warnings

import pytest

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.paths import CARD
from keras_transformer.serving.files import BATCHING, GRAPH
from keras_transformer.serving.runtime.exported import read_card
from tests.serving.files import replace_graph
from tests.test_formats import unpacked

pytestmark = pytest.mark.tensorflow

GONE = object()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    names = {1: "format-1", 2: "format-2"}
    return {
        n: unpacked(name, tmp_path_factory.mktemp(name)) / "export/1" for n, name in names.items()
    }


@pytest.fixture
def old(stored, tmp_path):
    """An export of format 2, whose batching file turns padding on."""
    return shutil.copytree(stored[2], tmp_path / "1")


@pytest.fixture
def refusals(monkeypatch, capsys):
    """What each way of opening an export says. A raw exception fails the test."""

    def refusals(folder):
        said = []
        for opening in (kt.ExportedModel, kt.verify_export):
            with pytest.raises(kt.InputError) as raised:
                opening(folder)
            said.append(str(raised.value))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\n")))
        for command, *flags in (["verify"], ["translate"], ["translate", "--max-length", "2"]):
            assert main([command, str(folder), *flags]) == 1
            said.append(capsys.readouterr().err)
        return said

    return refusals


def change_card(folder, name, value):
    card, (*parents, key) = json.loads((folder / CARD).read_bytes()), name.split(".")
    holder = functools.reduce(operator.getitem, parents, card)
    holder.pop(key) if value is GONE else holder.update({key: value})
    (folder / CARD).write_text(json.dumps(card))


@pytest.mark.parametrize("value", [GONE, None, "2", True, {}])
@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "format_version"),
        (1, "decoding"),
        (1, "decoding.max_source_length"),
        (2, "decoding.length_penalty"),
        (2, "signatures"),
        (2, "n_best"),
        (2, "limits"),
        (2, "limits.output_tokens"),
    ],
)
def test_a_card_entry_that_is_missing_or_odd_is_named(
    stored, tmp_path, refusals, version, name, value
):
    folder = shutil.copytree(stored[version], tmp_path / "1")
    assert read_card(folder)["format_version"] == version
    change_card(folder, name, value)
    assert all("damaged" in words and f"`{name}" in words for words in refusals(folder))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("[]", "no `format_version`"),
        ('{"format_version": Infinity}', "must be int, not float"),
        ('{"format_version": 3}', "upgrade"),
        ("{", "line 1"),
    ],
)
def test_a_card_that_cannot_be_read_says_why(old, refusals, text, cause):
    (old / CARD).write_text(text)
    assert all(cause in words for words in refusals(old))


@pytest.mark.parametrize("name", ["variables.index", "variables.data-", "model_card.json"])
def test_a_missing_file_is_named(old, refusals, name):
    next(old.rglob(f"{name}*")).unlink()
    assert all(name in words for words in refusals(old))


def test_a_graph_whose_names_are_not_text_is_damaged(old, refusals):
    (old / GRAPH).write_bytes((old / GRAPH).read_bytes().replace(b"MatMul", b"Mat\xfful"))
    assert all("saved_model.pb is unreadable" in words for words in refusals(old))


def test_a_signature_that_numpy_cannot_hold_is_named(old, refusals):
    import tensorflow as tf

    replace_graph(old, lambda text: {"score": tf.zeros(tf.shape(text), tf.bfloat16)})
    assert all("`serving_default`" in x and "cannot be called" in x for x in refusals(old))


def test_a_graph_that_fails_on_a_request_names_the_cause(old):
    import tensorflow as tf

    replace_graph(old, lambda text: {"text": text, "status": tf.strings.to_number(text, tf.int32)})
    with pytest.raises(kt.ExportError, match="could not correctly convert string: one"):
        kt.ExportedModel(old).translate(["one"])


def test_no_status_is_silent_not_even_one_of_a_later_release(old):
    import tensorflow as tf

    replace_graph(old, lambda text: {"text": text, "status": tf.strings.to_number(text, tf.int32)})
    exported = kt.ExportedModel(old)
    known, unknown = (answer["status"] for answer in exported.answers(["2", "99"]))
    assert known is kt.Status.SOURCE_CUT and unknown == 99
    with pytest.warns(kt.DataWarning) as said:
        assert exported.translate(["0", "99", "1", "2", "99"]) == ["0", "99", "1", "2", "99"]
    assert [str(warning.message) for warning in said] == [
        "2 text(s) given the status 99: index 1, 4.",
        "1 text(s) cut to 512 tokens (`max_source_length`): index 3.",
    ]
    with pytest.raises(kt.InputError, match="a list of strings"):
        exported.translate([1])


class Started(Exception):
    """The verifying process would start here, with the environment that this holds."""


@pytest.fixture
def child_environment(monkeypatch):
    """Verifies as far as the start of the process that loads the export."""

    def start(command, env, **_):
        raise Started(env)

    def child_environment(folder):
        with monkeypatch.context() as patch, pytest.raises(Started) as started:
            patch.setattr(subprocess, "run", start)
            kt.verify_export(folder)
        return started.value.args[0]

    return child_environment


@pytest.mark.parametrize(
    ("line", "is_on"),
    [
        ("pad_variable_length_inputs: true", True),
        ("num_batch_threads { value: 2 } pad_variable_length_inputs:1 # ids", True),
        ("pad_variable_length_inputs :\n  True", True),
        ("pad_variable_length_inputs: false", False),
        ("# pad_variable_length_inputs: true", False),
        ("", False),
    ],
)
def test_verify_warns_exactly_when_the_server_would_pad(old, child_environment, line, is_on):
    (old / BATCHING).write_text(f"# Batching.\nmax_batch_size {{ value: 8 }}\n{line}\n")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        child_environment(old)
    assert any("aborts TF Serving" in str(warning.message) for warning in said) == is_on


@pytest.mark.filterwarnings("ignore:Set `pad_variable_length_inputs")
def test_the_verifying_process_is_shown_no_gpu(old, child_environment, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert child_environment(old)["CUDA_VISIBLE_DEVICES"] == "-1"


@pytest.mark.filterwarnings("ignore:Set `pad_variable_length_inputs")
@pytest.mark.parametrize(
    ("function", "arguments", "refused"),
    [
        ("case_fold_utf8", [], "CaseFoldUTF8"),
        ("normalize_utf8", [], "NormalizeUTF8 NFKC"),
        ("normalize_utf8", ["nfkd"], "NormalizeUTF8 NFKD"),
        ("normalize_utf8_with_offsets_map", ["NFKC"], "NormalizeUTF8WithOffsetsMap NFKC"),
        ("normalize_utf8", ["NFC"], None),
        ("normalize_utf8", ["nfd"], None),
    ],
)
def test_verify_knows_which_unicode_tables_the_server_lacks(
    old, child_environment, function, arguments, refused
):
    import tensorflow as tf
    import tensorflow_text

    def serve(text):  # In a branch that the warm-up does not take.
        def cleaned():
            return tf.nest.flatten(getattr(tensorflow_text, function)(text, *arguments))[0]

        return {"text": tf.cond(tf.size(text) > 99, cleaned, lambda: text)}

    replace_graph(old, serve)
    said = pytest.raises(kt.ExportError, match=f"fail on {refused}, since")
    with said if refused else contextlib.nullcontext():
        child_environment(old)


@pytest.mark.slow
def test_an_older_export_verifies_and_its_owner_is_told_to_turn_padding_off(old, capsys):
    assert main(["verify", str(old.parent), "--repeats", "1"]) == 0
    out, err = capsys.readouterr()
    _, _, *table, last = out.splitlines()
    assert len(table) == 6 and all(line.endswith(" ms") for line in table)
    assert table[0].startswith("serving_default") and last.startswith("OK")
    assert f"warning: Set `pad_variable_length_inputs: false` in {old / BATCHING}" in err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Set `pad_variable_length_inputs")
@pytest.mark.parametrize(
    "fault", ["lacks these ops: OwnKernelsOp", "would fail", "shape", "finite"]
)
def test_verify_finds_what_would_fail_in_the_server(old, fault):
    import tensorflow as tf

    def serve(text):
        sizes = tf.cast(tf.strings.length(text), tf.float32)
        if fault == "would fail":
            return {"score": tf.strings.to_number(text)}
        return {"score": tf.reduce_sum(sizes) if fault == "shape" else tf.math.log(sizes)}

    replace_graph(old, serve)
    if "ops" in fault:  # A name of the same length keeps the file readable.
        (old / GRAPH).write_bytes(
            (old / GRAPH).read_bytes().replace(b"StringLength", b"OwnKernelsOp")
        )
    with pytest.raises(kt.ExportError, match=fault):
        kt.verify_export(old)
