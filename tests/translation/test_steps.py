"""What a request does around the steps on text."""

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer import Status
from keras_transformer.requests.limits import Limits
from keras_transformer.requests.reading import Text
from keras_transformer.requests.request import Answer, Pipeline, Request
from keras_transformer.requests.strings import Strings, as_strings


@pytest.mark.parametrize("in_graph", [False, pytest.param(True, marks=pytest.mark.tensorflow)])
def test_bytes_that_spell_no_character_are_dropped_and_reported(in_graph):
    convert, strings = np.array, Strings()
    if in_graph:
        from tensorflow import constant as convert

        from keras_transformer.serving.graph.strings import GraphStrings

        strings = GraphStrings()
    request = Request(Text(convert(as_strings(["a", "a\ufffd", "a\udc80", "a", "a"]))))
    outputs = as_strings(["Zo\ufffd"] * 4 + ["Zoë"])[:, None]
    truncated, status = np.arange(5)[:, None] == 3, np.zeros(5, "int32")
    answer = Answer(convert(outputs), None, convert(truncated), convert(status))
    mended = Pipeline(None, (), None, strings, None).mended(answer, request)
    texts = [text.decode() for text in np.array(mended.outputs)[:, 0]]
    assert texts == ["Zo", "Zo\ufffd", "Zo\ufffd", "Zo", "Zoë"]
    assert np.array(mended.status).tolist() == [Status.UNKNOWN_TEXT, 0, 0, 0, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_neither_a_translation_nor_a_stream_holds_such_bytes(translator):
    tokenizer = translator.tokenizer
    pieces = tokenizer.pieces(range(tokenizer.vocab_size))
    banned = [at for at, piece in enumerate(pieces) if piece not in ("<0xC3>", "</s>")]
    options = {"banned_tokens": banned, "beam_size": 1, "min_length": 2, "max_length": 3}
    assert translator.translate(["one"], **options) == [""]
    assert list(translator.stream("one", **options)) == []


def test_a_sentence_runs_over_a_line_break(translator):
    request = Request(Text(as_strings(["Do not\npay it.\nGo"])), seed=np.zeros(1, int))
    options = kt.DecodingOptions(split_sentences=True)
    seen, _ = translator.translator.pipeline(Limits.for_python(64, 64)).rewritten(request, options)
    assert seen.source.strings.tolist() == [b"Do not pay it.", b"Go"]


@pytest.mark.parametrize("tag", [">>fra<<", ">>pt-BR<<", ">>cmn_Hans<<"])
def test_a_language_tag_holds_for_each_sentence(translator, tag):
    request = Request(Text(as_strings([f"{tag} One. Two.\n", "One. Two."])), seed=np.zeros(2, int))
    options = kt.DecodingOptions(split_sentences=True)
    seen, _ = translator.translator.pipeline(Limits.for_python(64, 64)).rewritten(request, options)
    assert [*map(bytes.decode, seen.source.strings)] == [
        f"{tag} One.",
        f"{tag} Two.",
        "One.",
        "Two.",
    ]
