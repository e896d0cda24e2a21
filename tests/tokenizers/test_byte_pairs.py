import json
import random

import keras
import pytest

import keras_transformer as kt

pytest.importorskip("tokenizers")

from tests.tokenizers.byte_pairs import SPECIAL, TEXTS, definition, oracle

PARTS = [
    *"   \n\n\t\r\v\x1c\x85\u00a0\u2028\u200b\ufeff\uffff\0\x04111aaa..''sS²é🙂你",
    "'ll",
    "<a.b>",
]
PARTS += ["<a.b>c", "<axb>", "<|im_", SPECIAL[2], " the"]


def ours(kind, **changes):
    return kt.BytePairTokenizer(definition(kind), **{"start_id": 1, "end_id": 2, **changes})


def random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PARTS, k=rng.randint(0, 14))) for _ in range(count)]


@pytest.mark.parametrize("kind", ["gpt2", "smol", "llama3"])
def test_ids_and_text_are_those_of_the_tokenizers_library(kind):
    tokenizer, theirs = ours(kind), oracle(kind)
    texts = [*TEXTS, "", "a" * 700, "Zwölf" * 99, *random_texts(3000)]
    expected = [found.ids for found in theirs.encode_batch(texts, add_special_tokens=False)]
    assert tokenizer.encode(texts) == expected
    theirs.encode_special_tokens = True
    expected = [found.ids for found in theirs.encode_batch(texts, add_special_tokens=False)]
    assert tokenizer.encode(texts, special_tokens=False) == expected
    assert tokenizer.encode([]) == [] and tokenizer.encode([""]) == [[]]

    rng = random.Random(1)
    ids = sorted(set(range(tokenizer.vocab_size)) - {tokenizer.pad_id, tokenizer.end_id})
    rows = [rng.choices(ids, k=rng.randint(0, 6)) for _ in range(500)]
    assert tokenizer.decode(rows) == theirs.decode_batch(rows) == in_the_graph(tokenizer, rows)


def in_the_graph(tokenizer, rows):
    import tensorflow as tf

    texts = tokenizer.to_graph().decode(tf.ragged.constant(rows, tf.int32, ragged_rank=1))
    return [text.decode() for text in texts.numpy()]


def test_a_very_long_word_is_merged_in_parts():
    tokenizer, word = ours("gpt2"), "x" * 1022 + "Zwölf"
    (ids,) = tokenizer.encode([word])
    parts = [oracle("gpt2").encode(part).ids for part in (word[:1024], word[1024:])]
    assert ids == parts[0] + parts[1] and tokenizer.decode([ids]) == [word]


def test_without_spaces_a_text_gets_one_and_an_output_loses_its_own():
    tokenizer = ours("gpt2", keeps_spaces=False)
    rows = tokenizer.encode(["we walk", ""])
    assert rows == [oracle("gpt2").encode(" we walk").ids, []]
    assert tokenizer.decode(rows) == in_the_graph(tokenizer, rows) == ["we walk", ""]


def test_padding_takes_an_id_that_text_does_not_need():
    assert ours("gpt2", pad_id=2).pad_id == oracle("gpt2").token_to_id("ÿ")
    assert ours("smol").pad_id == ours("smol").id_of("<unused>") == 3
    assert ours("smol", pad_id=0).pad_id == 0
    assert (ours("smol").unknown_bytes, ours("gpt2").unknown_bytes) == (b"\x04", b"")


def test_a_config_holds_no_vocabulary():
    tokenizer = ours("smol", adds_start=False)
    bare = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(tokenizer))
    assert (bare.pad_id, bare.adds_start, bare.keeps_spaces) == (3, False, True)
    with pytest.raises(kt.InputError, match="has no vocabulary"):
        bare.decode([[5]])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["normalizer"], {"type": "NFC"}, "normalizer="),
        (["pre_tokenizer"], {"type": "Metaspace"}, "pre_tokenizer='Metaspace'"),
        (["pre_tokenizer", "pretokenizers", 0, "pattern"], {"Regex": "(a+)+"}, "pattern="),
        (["pre_tokenizer", "pretokenizers", 1, "add_prefix_space"], True, "add_prefix_space="),
        (["model", "byte_fallback"], True, "byte_fallback=True"),
        (["model", "type"], "Unigram", "type='Unigram'"),
        (["model", "merges"], [["no", "such"]], "not a whole tokenizer.json"),
        (["added_tokens", 0, "lstrip"], True, "lstrip=True"),
        (["added_tokens", 0, "id"], 10**9, "no gaps"),
    ],
)
def test_what_would_give_other_ids_is_refused_by_name(path, value, message):
    saved = part = json.loads(definition("llama3"))
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    with pytest.raises(kt.InputError, match=message):
        kt.BytePairTokenizer(json.dumps(saved).encode(), start_id=1, end_id=2)
