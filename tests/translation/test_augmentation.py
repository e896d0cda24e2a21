"""Word links, the changes that augmentation makes, and the batches that hold them."""

import collections
import io
import itertools
import random
import re

import numpy as np
import pytest
import sentencepiece

import keras_transformer as kt
from keras_transformer.translation import alignment, augmentation
from keras_transformer.translation.augmentation import Augmenter
from keras_transformer.translation.spans import Spans
from keras_transformer.translation.varied import VariedBatches
from tests import support

SPANS = Spans(("Latin",), ".,:", "", ("times",), ("1,234.5", "1.234,5"))
RNG = random.Random(0)
WORDS = {
    "".join(RNG.choices("abcdef", k=7)): "".join(RNG.choices("uvwxyz", k=7)) for _ in range(300)
}


def pair_of(words):
    """The target has the words in reverse, after one that stands for nothing."""
    return f"{' '.join(words)}.", f"se {' '.join(WORDS.get(x, x) for x in reversed(words))}."


PAIRS = [pair_of(RNG.sample(sorted(WORDS), RNG.randint(2, 6))) for _ in range(1500)]


@pytest.fixture(scope="module")
def augmenter():
    return Augmenter(PAIRS, SPANS)


def changed(augmenter, monkeypatch, name, pairs=PAIRS[:200]):
    monkeypatch.setattr(augmentation, "_CHANGES", {getattr(augmentation, name): 1.0})
    return list(augmenter(pairs, random.Random(0)))


def test_the_table_is_that_of_the_textbook():
    def model_1(givens, mades):
        table = collections.defaultdict(lambda: 1.0)
        for _ in range(5):
            counts, totals = collections.Counter(), collections.Counter()
            for given, made in zip(givens, mades, strict=True):
                for b, a in itertools.product(made, given):
                    counts[a, b] += (share := table[a, b] / sum(table[x, b] for x in given))
                    totals[a] += share
            table = {(a, b): count / totals[a] for (a, b), count in counts.items()}
        return table

    sources, targets = ([pair[side][:-1].split() for pair in PAIRS[:150]] for side in (0, 1))
    forth, back = model_1(sources, targets), model_1(targets, sources)
    expected = {(a, b): (p * back[b, a]) ** 0.5 for (a, b), p in forth.items()}
    found = {(a, b): score for a, b, score in alignment._likely(sources, targets)}
    assert found == pytest.approx({key: x for key, x in expected.items() if x >= 0.08})


@pytest.mark.parametrize("name", ["_hidden_words", "_terms"])
def test_a_placeholder_stands_for_a_word_and_its_translation(augmenter, monkeypatch, name):
    found = changed(augmenter, monkeypatch, name)
    assert sum("1" in source for source, _ in found) > 120
    for pair, (clean, _) in zip(found, PAIRS, strict=False):
        source, target = (re.findall(r"\d= [^|]+\||\w+", side) for side in pair)
        for word, made, was in zip(source, target[:0:-1], clean[:-1].split(), strict=True):
            if name == "_terms" and word != was:
                assert made == word and word[3:].startswith(WORDS[was])
            else:
                assert made == (WORDS[word] if word == was else f"{word[0]}_")


def test_tags_enclose_the_same_words_on_both_sides(augmenter, monkeypatch):
    checked = 0
    for pair in changed(augmenter, monkeypatch, "_tags"):
        source, target = (re.fullmatch(r"\D*(\d)\[ (\D+)(\d)]\D*", side) for side in pair)
        if source:
            assert pair_of(source[2].split())[1] == f"se {target[2]}."
            assert (source[1], source[3]) == (target[1], target[3])
            checked += 1
    assert checked > 50


def test_the_corpus_own_spans_become_what_a_model_is_given(augmenter, monkeypatch):
    pairs = [("<b>Pay</b> $12 or 3 to {name}", "{name}: <b>zahle</b> $12 oder drei")] * 20
    found = changed(augmenter, monkeypatch, "_own_spans", pairs)
    assert ("1[ Pay2] 3= $00| or 3 to 4_", "4_: 1[ zahle2] 3_ oder drei") in found


def test_training_reads_signs_and_numbers_as_a_request_does(augmenter, monkeypatch):
    pair = ("Add *all* 1,500.5 kg | at 3:30 for Zoë", "Um 3:30 *alle* 1.500,5 kg | für Zoë")
    (found,) = changed(augmenter, monkeypatch, "_own_spans", [pair])
    assert found == ("Add 1[ all2] 3= 0,000.0| 4_ at 3:30 for 5_", "Um 3:30 1[ alle2] 3_ 4_ für 5_")


def test_names_are_replaced_alike_and_typos_spare_the_target(augmenter, monkeypatch):
    named = [pair_of(["Mary", *source[:-1].split()]) for source, _ in PAIRS[:50]]
    found = changed(augmenter, monkeypatch, "_names", named)
    names = [[re.findall(r"[A-Z]\w*", side) for side in pair] for pair in found]
    assert all(a == b != ["Mary"] for a, b in names) and len({a[0] for a, _ in names}) > 40
    sources, targets = zip(*changed(augmenter, monkeypatch, "_typos"), strict=True)
    assert targets == tuple(target for _, target in PAIRS[:200])
    assert len(set(sources) - {source for source, _ in PAIRS}) > 150


def test_all_changes_together_keep_the_placeholders_of_both_sides_equal(augmenter):
    odd = [
        ("", "a"),
        ("1", "1"),
        (".", "."),
        ("a\U0010f001", "b"),
        ("你好。", "Hi."),
        ("a" * 2000, "b"),
    ]
    pairs = PAIRS * 2 + odd * 100
    found = list(augmenter(pairs, random.Random(1)))
    assert found == list(augmenter(pairs, random.Random(1)))
    assert 0.3 < np.mean([a != b for a, b in zip(found, PAIRS, strict=False)]) < 0.6
    for pair, clean in zip(found, pairs, strict=True):
        source, target = (sorted(re.findall(r"[1-9](?=[_=\[\]])", side)) for side in pair)
        assert source == target and list(map(bool, pair)) == list(map(bool, clean))


@pytest.fixture(scope="module")
def vocabulary():
    return kt.Tokenizer.train(itertools.chain(*PAIRS), 900)


def texts_in(batches, epoch, tokenizer):
    labels = (batches.batch(epoch, index)[1] for index in range(len(batches)))
    return [tuple(row[row != 0]) for rows in labels for row in rows if row.any()]


@pytest.mark.parametrize("how", [{"augment": SPANS}, {"subword_dropout": 0.1}])
def test_a_batch_follows_from_the_seed_and_its_position_alone(vocabulary, how):
    first, second, other = (
        VariedBatches(iter(PAIRS[:300]), vocabulary, None, 256, 200, seed, **how)
        for seed in (1, 1, 2)
    )
    positions = range(0, 4 * len(first), 7)
    forth, back = [first.at(at) for at in positions], [second.at(at) for at in positions[::-1]]
    np.testing.assert_equal(forth, back[::-1])
    epochs = [set(texts_in(*x, vocabulary)) for x in ((first, 0), (first, 1), (other, 0))]
    assert all(len(a - b) > 60 for a, b in itertools.combinations(epochs, 2))


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sampled_pieces_spell_the_same_text(kind):
    tokenizer = kt.Tokenizer.train(itertools.chain(*PAIRS[:300]), 600, kind=kind)
    batches = VariedBatches(PAIRS[:300], tokenizer, None, 256, 200, subword_dropout=0.2)
    rows, targets = texts_in(batches, 0, tokenizer), [target for _, target in PAIRS[:300]]
    assert sorted(tokenizer.decode(rows)) == sorted(targets)
    assert sum(len(row) - 1 for row in rows) > sum(map(len, tokenizer.encode(targets)))


def test_targets_that_lose_their_line_breaks_are_reported(vocabulary):
    with pytest.warns(kt.DataWarning, match=r"made 1 targets of several lines into one \(pair 2\)"):
        kt.make_dataset([("a\nb", "c\n"), ("a", "b\nc")], vocabulary)


@pytest.fixture(scope="module")
def without_bytes():
    """As T5's is: what it has not seen, it does not know."""
    model, texts = io.BytesIO(), itertools.chain(*PAIRS[:50])
    special = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, vocab_size=50, **special
    )
    return kt.Tokenizer(model.getvalue())


def test_characters_that_a_tokenizer_lacks_are_reported(without_bytes):
    with pytest.warns(kt.DataWarning, match=r"outside the vocabulary \(pair 2\)"):
        kt.make_dataset([("abc", "xyz"), ("abc", "xñz")], without_bytes)
    model = kt.build_transformer(support.small_config(), without_bytes)
    found = model.translator.source_ids(["abc", "a€c"], model.decoding)
    assert [status for _, status in found] == [0, kt.Status.UNKNOWN_TEXT]
    with pytest.raises(kt.InputError, match="cannot spell placeholders"):
        VariedBatches(PAIRS, without_bytes, None, 256, 200, augment=SPANS)
