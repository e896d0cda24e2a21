"""Stop strings, against a search of the decoded text."""

import dataclasses
import itertools

import keras
import numpy as np
import pytest
from keras import ops

import keras_transformer as kt
from keras_transformer.backend.tensors import INDEX
from keras_transformer.requests.stops import stop_finder, with_stops_kept, written
from keras_transformer.requests.strings import Strings
from keras_transformer.tokenizers.spelling import Spellings, spellings_of
from keras_transformer.tokenizers.wrapping import as_tokenizers
from tests.decoding import chain

TEXTS = ["a ab aab.\nba é b.\n\n ab"] * 20


def vectorizer():
    layer = keras.layers.TextVectorization(standardize=None, vocabulary=["<", ">", "a", "ab", "b."])
    return as_tokenizers(layer, None, start_token="<", end_token=">")[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda: kt.Tokenizer.train(TEXTS, 280),
        lambda: kt.Tokenizer.train(TEXTS, 280, keeps_spaces=True),
        pytest.param(vectorizer, marks=pytest.mark.tensorflow),
    ],
    ids=["ours", "with spaces", "words"],
)
def test_a_stop_is_found_at_the_token_that_completes_it(build):
    tokenizer, rng = build(), np.random.default_rng(0)
    spellings = spellings_of(tokenizer, tokenizer.vocab_size)
    runs = tokenizer.encode(["a", "ab", "b.", " ", "\n", "€", "aab", "a ab", "é"])  # "€" is bytes.
    runs += [[token] for token in sorted({*itertools.chain(*runs)})]
    rows = [sum((runs[at] for at in rng.choice(len(runs), 30)), [])[:8] for _ in range(200)]
    for stops in (["\n"], [" a"], ["a a", "ab."], ["aab"], ["€"], ["b. a", "é a"]):
        finder, states = stop_finder(stops, spellings).as_tensors(), ops.zeros(len(rows), INDEX)
        for at, tokens in enumerate(np.array(rows, "int32").T, 1):
            states = finder.after(states, ops.convert_to_tensor(tokens))
            texts = tokenizer.decode([row[:at] for row in rows])
            expected = [any(stop in text for stop in stops) for text in texts]
            assert ops.convert_to_numpy(finder.found(states)).tolist() == expected, stops


class Stripping(kt.Tokenizer):
    def decode(self, rows):
        return [text.strip() for text in super().decode(rows)]


def test_a_stop_is_cut_off_whole_by_a_tokenizer_that_strips():
    tokenizer = Stripping(kt.Tokenizer.train(TEXTS, 280, keeps_spaces=True).proto)
    rows = [*tokenizer.encode(["ab.\n", "ab"]), [*tokenizer.encode(["b."])[0], 3], []]
    tokens = keras.utils.pad_sequences(rows, padding="post")[:, None]
    kept = with_stops_kept(tokens, np.array([[False], [True], [False], [False]]), tokenizer)
    assert written(kept, tokenizer, Strings(), [".\n"]).tolist() == [
        [b"ab"],
        [b"ab"],
        [b"b."],
        [b""],
    ]


def test_a_wide_beam_with_stops_equals_exhaustive_search(monkeypatch):
    letters, stops, make_task = [b"", b"a", b"ba", b"", b"c"], ["ab", "cc"], chain.make_task
    finder = stop_finder(stops, Spellings(letters, letters)).as_tensors()
    monkeypatch.setattr(
        chain, "make_task", lambda *x, **k: dataclasses.replace(make_task(*x, **k), stops=finder)
    )
    model, options = chain.Chain(1, end_bias=-2.0), kt.DecodingOptions()
    found = model.search([4, 4], beam_size=108, n_best=6)

    def stopped(tokens):
        return any(stop.encode() in b"".join(letters[t] for t in tokens) for stop in stops)

    outputs = [
        tokens
        for length in range(1, 5)
        for tokens in itertools.product(range(1, chain.VOCAB), repeat=length)
        if 3 not in (tokens[0], *tokens[:-1]) and not stopped(tokens[:-1])
        if length == 4 or tokens[-1] == 3 or stopped(tokens)
    ]
    for sentence in range(2):
        best = sorted(outputs, key=lambda x: -model.score(sentence, x, 0, options))[:6]
        assert list(map(chain.unpadded, found.tokens[sentence])) == best
        assert found.truncated[sentence].tolist() == [not (x[-1] == 3 or stopped(x)) for x in best]
        assert any(map(stopped, best))


@pytest.mark.parametrize(
    ("stop", "words"),
    [([""], "none empty"), ([3], "list of strings"), (["\ud800"], "Unicode"), ("é" * 129, "258")],
)
def test_a_bad_stop_is_named(stop, words):
    with pytest.raises(kt.InputError, match=words):
        kt.DecodingOptions(stop=stop)
