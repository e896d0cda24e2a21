"""Running text: from files to passages, and on to packed rows."""

import gzip
import lzma
import random
import tracemalloc
import unicodedata

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.data.corpus.plain_text import split
from keras_transformer.data.packing import TextBatches

_WORDS = ["the ", "café ", "dog", ",", "\n", "\n\n", "    ", "\t", "你好", "runs "]
TEXT = "".join(random.Random(0).choices(_WORDS, k=30_000))  # Longer than a chunk of a file.


def read(tmp_path, data, name="text", **options):
    (tmp_path / name).write_bytes(data)
    return kt.read_text(tmp_path / name, **options)


@pytest.fixture(scope="module")
def tokenizer():
    return kt.Tokenizer.train([TEXT[:900], TEXT[900:1800]], 300, keeps_spaces=True)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.encode("utf-8-sig"), id="bom"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT.replace("\n", "\r").encode(), id="cr"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
        pytest.param(unicodedata.normalize("NFD", TEXT).encode(), id="nfd"),
        pytest.param(gzip.compress(TEXT.encode()), id="gzip"),
        pytest.param(lzma.compress(TEXT.encode(), preset=0), id="xz"),
    ],
)
def test_a_text_gives_the_same_passages_however_it_was_saved(tmp_path, data):
    passages = list(read(tmp_path, data))
    assert passages == list(read(tmp_path, TEXT.encode(), "plain"))
    assert "".join(passages) == TEXT and passages.index("") == len(passages) - 1


@pytest.mark.parametrize("word", ["word ", "字"])
def test_one_huge_line_is_streamed(tmp_path, word):
    text = read(tmp_path, gzip.compress(word.encode() * 2_000_000))
    tracemalloc.start()
    sizes = [len(passage) for passage in text]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == len(word) * 2_000_000 and max(sizes) <= 1000 and peak < 1_500_000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        ("one\ntwo\ncafé au lait".encode("cp1252"), "line 3: not UTF-8 text"),
        ("one\ntwo".encode("utf-16-le"), "line 1: not UTF-8 text.*utf-16-le"),
        (gzip.compress(TEXT.encode())[:-50], "truncated or damaged"),
    ],
    ids=range(5),
)
def test_what_is_not_text_is_named(tmp_path, data, message):
    with pytest.raises(kt.InputError, match=message):
        list(read(tmp_path, data))


def test_another_encoding_can_be_named(tmp_path):
    assert list(read(tmp_path, "café\n".encode("cp1252"), encoding="cp1252")) == ["café", "\n", ""]


@pytest.mark.parametrize(("offset", "first"), [(9, "ab cd\n"), (4, "ab"), (1, "a")])
def test_a_text_splits_at_a_line_or_a_word(tmp_path, offset, first):
    before, after = split(read(tmp_path, b"ab cd\nef gh ij"), offset)
    assert list(before) == [first] and first + "".join(after) == "ab cd\nef gh ij"
    assert list(after)[-1] == ""


def test_the_tokenizer_keeps_spaces_and_line_breaks(tokenizer):
    texts = ["  two  spaces \n\n\tand\u00a0more\r\n", " ", "\n"]
    assert tokenizer.decode(tokenizer.encode(texts)) == texts


@pytest.mark.parametrize("adds_start", [True, False])
def test_rows_are_full_and_an_epoch_has_each_token_once(
    tmp_path, tokenizer, adds_start, monkeypatch
):
    monkeypatch.setattr(kt.Tokenizer, "adds_start", adds_start)
    documents = [TEXT[:5000], " and another\n"]
    for name, document in zip("ab", documents, strict=True):
        (tmp_path / name).write_text(document, "utf-8")
    batches = TextBatches(kt.read_text([tmp_path / "a", tmp_path / "b"]), tokenizer, 100, 16)

    ids = [x for row in tokenizer.encode(documents) for x in (*row, tokenizer.end_id)]
    inputs, expected = [tokenizer.start_id, *ids[:-1]], []
    for at in range(0, len(ids), 16):
        first = tokenizer.start_id if adds_start else inputs[at]
        expected.append(([first, *inputs[at + 1 : at + 16]], ids[at : at + 16]))

    def rows(epoch):
        for inputs, labels in (batches.batch(epoch, at) for at in range(len(batches))):
            assert inputs.keys() == {"target"} and labels.size <= 100
            for target, row in zip(inputs["target"], labels, strict=True):
                yield target[row != 0].tolist(), row[row != 0].tolist()

    assert sorted(rows(0)) == sorted(rows(1)) == sorted(expected)
    assert list(rows(0)) != list(rows(1))


def test_make_dataset_packs_plain_text(tmp_path, tokenizer):
    dataset = kt.make_dataset(read(tmp_path, TEXT[:999].encode()), tokenizer, 64, max_length=8)
    inputs, labels = next(iter(dataset))
    np.testing.assert_array_equal(np.array(inputs["target"])[0, 1:2], np.array(labels)[0, :1])
    assert labels.shape[1] == 8
