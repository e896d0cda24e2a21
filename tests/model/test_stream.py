"""`stream`, `stop` and `temperature=0`, as a user calls them."""

import io
import sys

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.decoding.replay.step import CachedStep
from keras_transformer.decoding.runner import Runner
from tests import support

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")

VERSE = "Roses: red, 3 €.\nViolets: blue, 你好.\nEnd"
GREEDY = {"temperature": 0, "max_length": 60}
STOPS = ["ets:", "Z"]


@pytest.fixture(scope="module")
def poet():
    """A language model that knows one verse, some of whose characters are spelled in bytes."""
    keras.utils.set_random_seed(0)
    known = VERSE.encode("ascii", "ignore").decode()
    tokenizer = kt.Tokenizer.train([known] * 9, 295, keeps_spaces=True)
    target, embed = support.id_inputs()[1], kt.TokenEmbedding(tokenizer.vocab_size, 32)
    hidden = kt.DecoderBlock(2, 32, 0.0, rotary_base=100.0)(embed(target))
    model = kt.Seq2Seq({"target": target}, embed(hidden, reverse=True), tokenizer=tokenizer)
    labels = np.array([[*tokenizer.encode([VERSE])[0], tokenizer.end_id]] * 100, "int32")
    model.compile(keras.optimizers.Adam(2e-2))
    model.fit({"target": support.teacher_forcing(None, labels)["target"]}, labels, 1, verbose=0)
    return model


def test_the_pieces_are_whole_characters_and_add_up_to_the_answer(poet):
    pieces = list(poet.stream("Roses:", **GREEDY))
    assert "".join(pieces) == VERSE.removeprefix("Roses:") and {"€", "你", "好"} <= set(pieces)
    assert len(poet.tokenizer.encode(["€"])[0]) == 3 and all(pieces)


def test_other_lengths_cause_no_trace_and_streams_do_not_disturb_each_other(poet, monkeypatch):
    expected = [list(poet.stream(prompt, **GREEDY)) for prompt in ("Roses:", "")]
    if keras.backend.backend() != "torch":
        monkeypatch.setattr(CachedStep, "__call__", None)
    streams = [poet.stream(prompt, **GREEDY | {"max_length": 50}) for prompt in ("Roses:", "")]
    assert list(zip(*streams, strict=False)) == list(zip(*expected, strict=False))


def test_a_step_is_taken_only_for_a_piece_that_is_asked_for(poet, monkeypatch):
    steps, search = [], Runner.search_in_steps
    monkeypatch.setattr(
        Runner, "search_in_steps", lambda *x: (steps.append(1) or step for step in search(*x))
    )
    pieces = poet.stream("", **GREEDY)
    assert not steps and VERSE.startswith(next(pieces)) and len(steps) == 1


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "seed": 1}], ids=["beam", "sampled"])
def test_every_search_streams_what_it_answers(poet, options):
    options = {"max_length": 40, "stop": STOPS, **options}
    prompts = ["", "Roses: red"]
    streamed = [list(poet.stream(prompt, **options)) for prompt in prompts]
    assert list(map("".join, streamed)) == [poet.translate([x], **options)[0] for x in prompts]
    assert len(streamed[0]) > 1


def test_a_stop_ends_the_search_and_no_part_of_it_is_shown(poet):
    options, before = {**GREEDY, "stop": STOPS}, VERSE[: VERSE.index("ets:")]
    after_it = VERSE[: VERSE.index(" blue")]  # A stop in a prompt does not count.
    found = poet.translate_n_best(["", after_it], **options)
    assert [(x.text, x.truncated) for (x,) in found] == [(before, 0), (VERSE[len(after_it) :], 0)]
    (tokens,) = poet.generate([[]], **options).tokens[0]
    whole, less = poet.tokenizer.decode([tokens, tokens[tokens != 0][:-1]])
    assert "ets:" in whole and "ets:" not in less
    assert "".join(poet.stream("", **options)) == before


def test_a_translation_streams_and_stops_also_within_its_prefix(translator):
    options = {"beam_size": 1, "stop": "i dr"}
    pieces = list(translator.stream("one two four", prefix="eins", **options))
    assert pieces == ["eins zwe", "i vier"]  # The "i" had to wait for the next word.
    assert "".join(translator.stream("two three", prefix="zwei", **options)) == "zwe"
    assert "".join(translator.stream("one", prefix="zwei drei vier", **options)) == "zwe"
    assert list(translator.stream(" ", **options)) == []


def test_temperature_zero_is_greedy_whatever_else_is_set():
    model, source = support.perturbed(support.small_model()), support.padded_ids([7, 2, 4])
    greedy = model.generate(source, beam_size=1, max_length=6)
    model.decoding = model.decoding.replace(top_k=5, top_p=0.9, beam_size=3)
    cold = model.generate(source, temperature=0, max_length=6)
    np.testing.assert_array_equal(cold.tokens, greedy.tokens)
    with pytest.raises(kt.InputError, match="greedy .*n_best=2"):
        model.generate(source, temperature=0, n_best=2)
    with pytest.raises(kt.InputError, match="`stop` .*no tokenizer"):
        model.generate(source, stop=["a"])


def test_a_stream_reports_as_translate_does(poet):
    with pytest.raises(kt.InputError, match="one string"):
        poet.stream(["Roses"])
    with pytest.warns(kt.DataWarning, match="cut to 2 tokens"):
        poet.stream(VERSE, max_source_length=2)
    with pytest.warns(kt.DataWarning, match="length cap"):
        list(poet.stream("", temperature=0, min_length=0, banned_tokens=[poet.end_id]))


class Terminal(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.screens = []

    def isatty(self):
        return True

    def flush(self):
        self.screens.append(self.getvalue().decode())


def test_the_command_prints_on_a_terminal_as_the_text_is_made(poet, monkeypatch, tmp_path):
    (path := tmp_path / "poet.keras").touch()
    monkeypatch.setattr("keras_transformer.load_model", lambda path: poet)
    outputs = Terminal(), io.BytesIO()
    flags = ["--temperature", "0", "--max-length", "60", "--stop", "ets:", "--stop", "Z"]
    for output in (streams := list(map(io.TextIOWrapper, outputs))):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Roses:\n\n")))
        monkeypatch.setattr(sys, "stdout", output)
        assert main(["translate", str(path), *flags]) == 0
    shown, piped = (stream.buffer.getvalue().decode() for stream in streams)
    assert shown == piped == " red, 3 €. Viol\nRoses: red, 3 €. Viol\n"
    assert " red, 3 €" in outputs[0].screens


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_export_reads_in_one_pass_and_stops(poet, tmp_path, monkeypatch, capsys):
    reads, read = [], CachedStep.read
    assert poet.replay.reads_at_once
    monkeypatch.setattr(CachedStep, "read", lambda *x, **k: reads.append(k) or read(*x, **k))
    options = {**GREEDY, "stop": [".\n", "(你"]}
    poet.translate([""], **options)  # So that the export's own check traces nothing.
    reads.clear()
    version = kt.export(
        poet, tmp_path, signatures=["sample"], sampling={"temperature": 0}, **options
    )
    assert reads == [{"scored": False}]
    exported, prompts = kt.ExportedModel(version), ["Roses:", "", VERSE[: VERSE.index(" blue")]]
    expected = [" red, 3 €", "Roses: red, 3 €", " blue, 你好"]
    assert exported.translate(prompts) == expected
    sampled = exported("sample", text=prompts, max_length=[0] * 3, seed=[1, 2, 3])
    assert [text.decode() for text in sampled["text"]] == expected
    assert not sampled["truncated"].any() and not sampled["status"].any()

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Roses:\n")))
    flags = ["--temperature", "0", "--stop", r".\n", "--stop", "(你"]
    assert main(["translate", str(version), *flags]) == 0
    assert capsys.readouterr().out == " red, 3 €\n"


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("export", "package"),
    [("export_ctranslate2", "ctranslate2"), ("export_litert", "ai_edge_litert")],
)
def test_other_engines_say_what_they_cannot_do(translator, tmp_path, monkeypatch, export, package):
    pytest.importorskip(package)
    monkeypatch.setattr(translator, "decoding", translator.decoding.replace(stop=["."]))
    with pytest.raises(kt.InputError, match="cannot end an output at `stop`"):
        getattr(kt, export)(translator, tmp_path / "out")
    translator.decoding = translator.decoding.replace(stop=(), split_sentences=True)
    with pytest.warns(kt.DataWarning, match="lacks the model's split_sentences"):
        getattr(kt, export)(translator, tmp_path / "out")
