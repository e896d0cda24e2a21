"""Our draws of other pieces, against SentencePiece's own and against enumeration."""

import collections
import io
import random

import numpy as np
import pytest
import sentencepiece

import keras_transformer as kt
from tests import support

TEXTS = [text for pair in support.number_pairs(200) for text in pair]
DRAWS = 20_000


def shares(rows):
    return {cut: count / len(rows) for cut, count in collections.Counter(map(tuple, rows)).items()}


def distance(first, second):
    return sum(abs(first.get(cut, 0) - second.get(cut, 0)) for cut in {*first, *second}) / 2


def drawn(tokenizer, text, dropout, count=DRAWS):
    return tokenizer.sampling(dropout, random.Random(0)).encode([text] * count)


@pytest.mark.parametrize(("text", "dropout"), [("three", 0.3), ("zwei one", 0.05)])
def test_bpe_skips_merges_as_sentencepiece_does(tokenizer, text, dropout):
    processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
    theirs = processor.encode([text] * DRAWS, enable_sampling=True, alpha=dropout, num_threads=1)
    assert len(shares(theirs)) > 5
    assert distance(shares(drawn(tokenizer, text, dropout)), shares(theirs)) < 0.035


def test_unigram_draws_each_cut_by_its_probability():
    words = ["".join(random.Random(seed).choices("ab", k=4)) for seed in range(300)]
    tokenizer = kt.Tokenizer.train(
        [word[: 2 + at % 3] for at, word in enumerate(words)], 290, kind="unigram"
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
    cuts = processor.nbest_encode("abab ba", nbest_size=512)
    odds = np.exp([0.3 * sum(map(processor.get_score, cut)) for cut in cuts])
    expected = dict(zip(map(tuple, cuts), odds / odds.sum(), strict=True))
    assert 5 < len(expected) < 512
    assert distance(shares(drawn(tokenizer, "abab ba", 0.3)), expected) < 0.035


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_bytes_special_tokens_and_text_without_spaces_come_through(kind):
    model, ids = io.BytesIO(), {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3}
    options = {"byte_fallback": True, "hard_vocab_limit": False, "user_defined_symbols": ["three"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        model_type=kind,
        minloglevel=2,
        **ids,
        **options,
    )
    tokenizer, text = kt.Tokenizer(model.getvalue()), "one three 犬 " + "zweifive" * 100
    rows = drawn(tokenizer, text, 0.5, count=5)
    assert tokenizer.decode(rows) == [text] * 5 and drawn(tokenizer, "", 0.5, count=1) == [[]]
    assert all("three" in tokenizer.pieces(row) for row in rows)
