"""`export --shortlist`. The oracles are a corpus whose dictionary is known, and the whole model."""

import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.translation.shortlist import learn_shortlist
from tests import support
from tests.support import SHIPPED

pytestmark = pytest.mark.tensorflow

WHO = {
    "Tom": "Tom",
    "My sister": "Mi hermana",
    "The old man": "El anciano",
    "Our teacher": "Nuestro profesor",
    "The doctor": "El médico",
    "Her son": "Su hijo",
}
WHAT = {
    "opened the window": "abrió la ventana",
    "has two dogs": "tiene dos perros",
    "bought a bicycle": "compró una bicicleta",
    "drinks coffee": "bebe café",
    "sold the house": "vendió la casa",
    "reads the newspaper": "lee el periódico",
}
PAIRS = [(f"{a} {b}.", f"{x} {y}.") for a, x in WHO.items() for b, y in WHAT.items()]
TEXTS = [source for source, _ in PAIRS]


def numbered(size, shift=0):
    """A tokenizer whose words are its ids."""
    return SimpleNamespace(
        vocab_size=size,
        encode=lambda texts: [[int(word) for word in text.split()] for text in texts],
        pieces=lambda ids: [str(token + shift) for token in ids],
        source_start=(),
        source_end=(),
        target_start=(),
        end_id=3,
        special_tokens=False,
    )


def test_a_sentences_list_holds_its_translation_and_its_own_pieces():
    from keras_transformer.serving.graph.search.shortlisted import Lexicon

    rng, words = random.Random(0), range(4, 1000)
    dictionary = dict(zip(words, rng.sample(words, len(words)), strict=True))
    rows = [rng.sample(words, 6) for _ in range(3000)]
    pairs = [[" ".join(map(str, x)) for x in (row, map(dictionary.get, row))] for row in rows]
    shortlist = learn_shortlist(pairs, [numbered(1024)] * 2, 1024, always=[0, 2, 3, 1023])
    assert shortlist.card() == {"common": 128, "own": 64, "pairs": 3000}
    assert {0, 2, 3, 1023} <= {*shortlist.common}

    sources = np.array([[*rng.sample(words, 12), 1010, 0, 0] for _ in range(50)])
    lists = Lexicon.of(shortlist).own_tokens(sources, 0, shortlist.own).numpy()
    for source, own in zip(sources, lists, strict=True):
        listed = {*own, *shortlist.common}
        assert len(listed) == 128 + 64
        assert {*map(dictionary.get, source[:12]), *source[:13]} <= listed


def test_what_cannot_have_one_is_refused(translator, tmp_path, capsys):
    model = kt.load_model(SHIPPED)
    for options, words in [
        ({"shortlist": PAIRS}, "needs 1,000 pairs.*Received: 36"),
        ({"shortlist": "train.tsv"}, "read_pairs"),
        ({"shortlist": PAIRS * 30, "stop": ["."]}, "cannot go with `stop`"),
        ({"shortlist": PAIRS * 30, "xla": True}, "Choose `xla` or `shortlist`"),
    ]:
        with pytest.raises(kt.InputError, match=words):
            kt.export(model, tmp_path, **options)
    with pytest.raises(kt.InputError, match="under 512 tokens"):
        kt.export(translator, tmp_path, shortlist=PAIRS * 30)
    export = ["export", str(SHIPPED), "--out", str(tmp_path)]
    assert main([*export, "--shortlist"]) and "--pairs" in capsys.readouterr().err
    assert main([*export, "--pairs", "x.tsv"]) and "--shortlist" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_head_that_is_no_product_is_refused(tokenizer, tmp_path):
    source, target = support.id_inputs()
    embed = kt.PositionalEmbedding(tokenizer.vocab_size, 8)
    hidden = kt.DecoderBlock(2, 8)(embed(target), embed(source))
    logits = keras.layers.Dense(tokenizer.vocab_size, "relu")(hidden)
    model = kt.Seq2Seq({"source": source, "target": target}, logits, tokenizer=tokenizer)
    with pytest.raises(kt.InputError, match="straight from a matrix product"):
        kt.export(model, tmp_path, shortlist=PAIRS * 30)


@pytest.mark.slow
def test_pairs_the_wrong_way_round_are_refused(tmp_path):
    swapped = [pair[::-1] for pair in PAIRS] * 30
    model = kt.load_model(SHIPPED)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(kt.InputError, match="holds only"):
        patch.setattr("keras_transformer.translation.shortlist._MOST_COMMON", 64)
        kt.export(model, tmp_path, shortlist=swapped)


@pytest.fixture(scope="module")
def shortlisted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shortlist")
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS * 30), "utf-8")
    flags = ["--shortlist", "--pairs", str(folder / "pairs.tsv"), "--signatures", "score"]
    assert not main(["export", str(SHIPPED), "--out", str(folder / "out"), *flags])
    return kt.ExportedModel(folder / "out")


@pytest.mark.slow
def test_it_answers_nearly_as_the_whole_vocabulary_and_alike_in_any_batch(shortlisted):
    texts = [*TEXTS, "Open the <b>window</b> at 10:45, Tom.", "Her son is called Zbigniew."]
    found, own = shortlisted(text=texts), kt.ExportedModel(SHIPPED, ["serving_default"])(text=texts)
    same = found["text"] == own["text"]
    assert same.mean() >= 0.8 and abs((found["score"] - own["score"])[same].mean()) < 0.1
    assert all(x in found["text"][-2] for x in (b"<b>ventana</b>", b"10:45", b"Tom"))
    assert b"Zbigniew" in found["text"][-1]
    for at in range(0, len(texts), 5):
        alone = shortlisted(text=texts[at : at + 1])
        assert alone["text"][0] == found["text"][at]
        assert alone["score"][0] == pytest.approx(found["score"][at], abs=1e-4)
    assert shortlisted.card["shortlist"] == {"common": 1024, "own": 256, "pairs": 1080}


@pytest.mark.slow
def test_a_word_outside_the_list_is_not_written_but_is_scored(shortlisted):
    model, pair = kt.load_model(SHIPPED), (["I like elephants."], ["Me gustan los elefantes."])
    assert model.translate(pair[0]) == pair[1] != shortlisted.translate(pair[0])
    found = shortlisted("score", text=pair[0], target=pair[1])["score"]
    support.assert_close(found, model.score(*pair).per_sentence)


@pytest.mark.slow
def test_an_export_from_it_says_that_it_has_none(shortlisted):
    from keras_transformer.serving.graph.search.servable import Search

    with pytest.warns(kt.DataWarning, match="had a shortlist"):
        assert "shortlist" not in Search(kt.load_model(shortlisted.path), {}).card()
