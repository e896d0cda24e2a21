import keras_transformer as kt
from keras_transformer.data.corpus.flaws import Flaws, selected

SOUND = [
    ("A dog runs.", "Ein Hund rennt."),
    ("No.", "Auf keinen Fall."),
    ("A dog runs.", "Er rennt."),
]
FLAWED = [
    ("the  CAT sleeps.", "Die Katze schläft."),
    ("Hello there", "hello there"),
    ("Yes.", "Ja, und dann ging er nach Hause und legte sich schlafen."),
    ("A dog runs.", "Ein Hund rennt."),
]


def test_each_flaw_is_counted_located_and_dropped():
    flaws = Flaws(SOUND + FLAWED, [("The cat sleeps.", "Sie schläft.")])
    assert flaws.report() == (
        "Of 7 training pairs: 1 with a dev sentence as the source (pair 4); 1 with the source "
        "copied as the target (pair 5); 1 with an absurd ratio of lengths (pair 6); 1 repeating an "
        "earlier pair (pair 7)."
    )
    assert list(selected(SOUND + FLAWED, flaws.sound)) == SOUND


def test_a_ratio_is_absurd_only_beside_the_corpus_own():
    pairs = [(f"A very long sentence, in a wordy language, number {n}", f"短{n}") for n in range(9)]
    assert Flaws(pairs).report() == Flaws([]).report() == ""


def test_a_weight_is_no_repetition(tmp_path):
    for name, pairs in {"a.tsv": SOUND[:2], "b.tsv": SOUND[1:]}.items():
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    corpus = kt.read_pairs([tmp_path / "a.tsv", tmp_path / "b.tsv"], weights=[1, 2])
    assert list(selected(corpus, Flaws(corpus).sound)) == [*SOUND, SOUND[2]]
