"""Case, spans and terms, around a model that is played by a function on text."""

import random
import re

import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer import Status
from keras_transformer.requests.strings import Strings, as_strings
from keras_transformer.serving.other_engines import refuse_work_on_text
from keras_transformer.translation.plain import Plain

ALL = {"protect_spans": True, "match_case": True, "source_scripts": ("Latin",)}
ALL |= {"source_signs": "(),-./;?!'’:&¿", "source_letters": "öß"}
_SPANS = """
7 1,249.50 $1,249.50 10:45 2027-03-14 50% AB-1234X 3rd +49 v2.1.0 ٣٤
https://example.org/help?id=7 www.example.org/a_(b) desk.one+x@example.co.uk
example.org report.pdf /usr/bin/env @handle #tag --force user_id
{name} {0} {{user}} ${HOME} %s %d %1$d %(count)s %.2f $name § &amp; <!--x-->
🎉 👍🏽 ❤️ 🇪🇸 👩‍🚀 ™ Москва 東京タワー नमस्ते
François Łukasz Dvořák O'Néill ÉMILE #niño @józef josé.o'neil@exámple.es résumé.pdf año_fiscal
https://example.org/a?x[]=1&y=2 https://example.org/it's example.org/a?x=1 ssh://a.b/Москва
1️⃣ #️⃣ ‼️ '%s' "{name}" ‘report.pdf’ 20°C
"""
_OTHERS = "<b> </b> <br/> 1_ 2[ | = ** [ ” the LIFT Lift ice cream ß İ ς É é ’ . ¿ - x"
SPANS = [*_SPANS.split(), "добрый день", "`a + b`", "<!DOCTYPE html>", "<!-- a <b> c -->"]
SPANS += ["5 km", "60 km/h", "2.5\u00a0mL", "20 °C", "16 GB", "3 m²", "50 %", "9:30 pm"]
BITS = [*SPANS, *_OTHERS.split()]
FORMATS = ("1,234.5", "1.234,5")
TERMS = {"lift": "ascensor", "ice cream": "helado", "cream": "nata", "x-7": "R2|D2", "IT": "TI"}


def answered(texts, model=str, prefixes=None, strings=None, most_tokens=512, **options):
    """What the model reads, the final texts, and their statuses."""
    strings, options = strings or Strings(), kt.DecodingOptions(**{**ALL, **options})
    convert = np.array if type(strings) is Strings else pytest.importorskip("tensorflow").constant
    texts, prefixes = (x and convert(as_strings(x)) for x in (texts, prefixes))
    plain = Plain(texts, prefixes, options, most_tokens, strings)
    read = [text.decode() for text in np.array(plain.sources)]
    outputs = as_strings(model(text) if text else "" for text in read)[:, None]
    status = np.array([0 if text else Status.EMPTY for text in read], "int32")
    outputs, status = plain.restored(convert(outputs), convert(status))
    if prefixes is not None:
        read = [text.decode() for text in np.array(plain.prefixes)]
    return read, [text.decode() for text in np.array(outputs)[:, 0]], np.array(status).tolist()


def random_texts(count):
    rng = random.Random(0)
    pieces = (rng.choices(BITS, k=rng.randint(1, 14)) for _ in range(count))
    return ["".join(bit + rng.choice(("", " ", " ")) for bit in bits).strip() for bits in pieces]


@pytest.mark.parametrize("span", SPANS)
def test_a_span_is_one_placeholder(span):
    (read,), texts, status = answered([f"See ({span}), or {span}."])
    assert re.fullmatch(r"See \(1(_|= \S+\|)\), or 2\1\.", read)
    assert (texts, status) == ([f"See ({span}), or {span}."], [0])


def test_ordinary_words_are_no_spans():
    texts = ["Don't go, e.g. to the U.S.A. and/or Köln, à Zoe; it's well-known: 'a (b)' & so on..."]
    assert answered(texts)[0] == texts


def test_values_follow_their_placeholders_and_tags_keep_their_spacing():
    text = 'Press <a href="x y">Save</a> at 10:45 <b> now </b>.'
    read, texts, status = answered([text], lambda _: "A las 3_, 4[ ya5] pulsa 1[ Guardar2].")
    assert read == ["Press 1[ Save2] at 3= 00:00| 4[ now5]."]
    assert texts == ['A las 10:45, <b> ya </b> pulsa <a href="x y">Guardar</a>.'] and status == [0]


def test_signs_that_the_model_never_saw_are_kept_around_their_words():
    texts = ["A **very** “big,” one — yes", "Go", "* and*"]
    read, found, _ = answered(texts, lambda text: text.replace("very", "muy"))
    assert read == ["A 1[ very2] 3[ big,4] one 5_ yes", "Go", "1_ and2]"]
    assert found == ["A **muy** “big,” one — yes", *texts[1:]]


@pytest.mark.parametrize("word", ["más", "miles", "l'eau", "am Tag"])
def test_a_word_that_begins_like_a_unit_is_none(word):
    assert answered([f"Go 5 {word}"])[0] == [f"Go 1= 0| {word}"]


def test_a_number_gets_the_targets_separators_in_place_of_its_own():
    changed = {
        "pay $1,249.50 or 3,000": "pay $1.249,50 or 3.000",
        "About 2.5 kg, 9.4%, 3.5mm or 1,000-2,000": "About 2,5 kg, 9,4%, 3,5mm or 1.000-2.000",
        "Add 2.5 cups": "Add 2,5 cups",
    }
    same = "12500 1.2.3 10.0.0.1 3,4 v2.1 10:45 2.30 pm Python 3.11, section 2.1 or a.org/1.5"
    texts = changed | {same: same}
    assert answered(list(texts), number_format=FORMATS)[1] == list(texts.values())
    assert answered(["à 12 500,5"], number_format=("1 234,5", "1,234.5"))[1] == ["à 12,500.5"]
    with pytest.raises(kt.InputError, match="as the source writes it"):
        kt.DecodingOptions(number_format="1.234,5")


def test_the_model_reads_the_kinds_that_are_left_to_it():
    text, left = "Run 5 km at 3:30 pm🎉 to '%s'", ("times", "units", "quotes")
    found = answered([text], lambda x: x.replace("3:30 pm", "15:30"), left_to_model=left)
    assert found == (["Run 1= 0| km at 3:30 pm2_ to '3_'"], ["Run 5 km at 15:30🎉 to '%s'"], [0])


def test_a_model_that_copies_gives_any_text_back():
    texts = random_texts(1500)
    _, found, status = answered(texts, match_case=False)
    assert found == texts and Status.SPAN_MISPLACED not in status


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("a 2[ b3]", "a <i>b</i> 12"),  # Left out.
        ("1_ 1_ 2[ b3]", "12  <i>b</i>"),  # Repeated.
        ("1_ 2[ b3] 4_", "12 <i>b</i> "),  # Made up.
        ("1_ b3] 2[ c", "12 b</i> <i>c"),  # Crossed.
        ("1_0 2[ b3]", "120 <i>b</i>"),  # Lengthened.
    ],
)
def test_what_the_model_gets_wrong_is_kept_and_reported(output, text):
    assert answered(["12 <i>x</i>"], lambda _: output)[1:] == ([text], [Status.SPAN_MISPLACED])


def test_a_sentence_without_words_is_not_given_to_the_model():
    texts = ["https://example.org 🎉", "Привет, мир", "Lift"]
    read, found, status = answered(texts, glossary=TERMS)
    assert read == [""] * 3 and found == [*texts[:2], "Ascensor"]
    assert status == [0, Status.UNKNOWN_TEXT, 0]


def test_too_many_pieces_are_reported_as_a_cut():
    assert answered(["a 1" * 50, "a 1"], most_tokens=4)[2] == [Status.SOURCE_CUT, 0]


@pytest.mark.parametrize(
    ("text", "read", "answer"),
    [
        ("WHERE IS %s?", "Where is 1_?", "¿DÓNDE ESTÁ LA STRASSE %s, O'NEIL?"),
        ("Where's The %s Street?", "Where's the 1_ street?", "¿Dónde Está La Straße %s, O'Neil?"),
        ("Where'S The %s Street?", "Where's the 1_ street?", "¿Dónde Está La Straße %s, O'Neil?"),
        ("Is Tom Canadian %s", "Is Tom Canadian 1_", "¿Dónde está la straße %s, O'Neil?"),
        ("Ask Tom %s", "Ask Tom 1_", "¿Dónde está la straße %s, O'Neil?"),
        ("Is the BBC %s", "Is the BBC 1_", "¿Dónde está la straße %s, O'Neil?"),
    ],
)
def test_capitals_are_folded_and_given_back(text, read, answer):
    assert answered([text], lambda _: "¿Dónde está la straße 1_, O'Neil?")[:2] == ([read], [answer])


def test_a_prefix_is_rewritten_as_its_sentence_is():
    texts, prefixes = ["I HAVE 3 OF 12.", "I HAVE 3 OF 12.", "7"], ["TENGO 12 5", "tengo", "Son"]
    read, found, _ = answered(texts, lambda x: f"tengo {x}", prefixes)
    assert read == ["Tengo 2_ 5", "tengo", "Son"]
    assert found == ["TENGO I HAVE 3 OF 12.", "tengo I have 3 of 12.", "tengo 7"]


def test_terms_are_found_as_whole_words_outside_spans():
    texts = {
        "The Lift, lifts, uplift, www.lift.org": "The ascensor, lifts, uplift, www.lift.org",
        "Ice  cream or cream? it is IT, x-7": "Helado or nata? it is TI, R2|D2",
        "TAKE THE LIFT 7a": "TAKE THE ASCENSOR 7a",
        "<b>Lift</b> it": "<b>Ascensor</b> it",
    }
    read, found, status = answered(list(texts), glossary=TERMS)
    assert found == list(texts.values()) and status == [0] * 4
    assert read[0] == "The 1= ascensor|, lifts, uplift, 2_"
    both = {"apple": "manzana", "Apple": "Apple Inc."}
    assert answered(["an apple, APPLE, Apple"], glossary=both)[1] == [
        "an manzana, manzana, Apple Inc."
    ]


def test_a_term_is_no_part_of_a_contraction_and_may_be_a_unit():
    terms = {"can": "lata", "we": "nos", "clock": "reloj", "eau": "agua", "GB": "Go"}
    texts = ["I can't, we’ll go at 1 o'clock", "the can's l'eau is 5 GB"]
    assert answered(texts, glossary=terms)[1] == [texts[0], "the lata's l'agua is 5 Go"]


@pytest.mark.parametrize(
    ("output", "status"),
    [("Es 1= Acme SA|.", 0), ("Es 1= Acme| |.", 0), ("Es 1= Acme S.A.", Status.SPAN_MISPLACED)],
)
def test_a_term_comes_once_however_the_model_spells_it(output, status):
    read, (text,), found = answered(["Is Acme."], lambda _: output, glossary={"acme": "Acme S.A."})
    assert (read, text.removesuffix(" ."), found) == (["Is 1= Acme SA|."], "Es Acme S.A.", [status])


def test_the_earliest_and_longest_term_wins_as_in_a_scan_from_the_left():
    rng = random.Random(1)
    for _ in range(40):
        terms = {" ".join(rng.choices("abcd", k=rng.randint(1, 3))): f"t{n}" for n in range(5)}
        texts = [" ".join(rng.choices("abcde", k=rng.randint(1, 12))) for _ in range(20)]
        scan = "|".join(sorted(terms, key=len, reverse=True))
        expected = [re.sub(scan, lambda x, terms=terms: terms[x[0]], text) for text in texts]
        assert answered(texts, glossary=terms)[1] == expected


@pytest.mark.tensorflow
@pytest.mark.parametrize("glossary", [None, TERMS])
def test_a_graph_does_the_same(glossary, capfd):
    from keras_transformer.serving.graph.strings import GraphStrings

    texts = [*random_texts(500), *map(str.upper, random_texts(150)), "A Title Of Words", ""]

    def model(text):  # It drops, repeats and moves words.
        rng = random.Random(text)
        return text if rng.random() < 0.5 else " ".join(rng.choices(text.split(), k=6))

    learned = {"number_format": FORMATS, "left_to_model": ("times", "emoji", "currency")}
    for prefixes, more in (None, learned), ([text[: len(text) // 2] for text in texts], {}):
        ours, graphs = (
            answered(texts, model, prefixes, strings, glossary=glossary, **more)
            for strings in (Strings(), GraphStrings())
        )
        assert ours == graphs

    import tensorflow as tf

    @tf.function(autograph=False)  # Unlike eager ops, a graph's constants could lose a NUL.
    def read(texts):
        options = kt.DecodingOptions(**ALL, glossary=glossary)
        return Plain(texts, None, options, 512, GraphStrings()).sources

    texts += ["ice ", "cream", "ice x ice  cream"]
    found = read(tf.constant(texts)).numpy()
    assert [text.decode() for text in found] == answered(texts, glossary=glossary)[0]
    assert "DFA out of memory" not in capfd.readouterr().err  # A pattern has grown too large.


@pytest.mark.parametrize(
    ("glossary", "words"),
    [
        ("terms.tsv", "must be a dict"),
        ({"a": 1}, "pairs of strings"),
        ({"a": " "}, "nothing beside it"),
        ([("a", "b"), ("a", "c")], "as 'b' and as 'c'"),
        ({"a " * 13: "b"}, "too long"),
        ({"a": "b\0"}, "control character"),
        (((f"t{n}", "b") for n in range(10**9)), "50,000 terms"),
    ],
)
def test_a_bad_glossary_is_refused(glossary, words):
    with pytest.raises(kt.InputError, match=words):
        kt.DecodingOptions(protect_spans=True, glossary=glossary)


def test_a_glossary_needs_a_model_that_knows_placeholders(translator):
    with pytest.raises(kt.InputError, match="train --augment"):
        translator.translate(["one"], glossary={"one": "ein"})


def test_engines_that_see_only_ids_say_what_they_leave_out():
    options = kt.DecodingOptions(**ALL)
    with pytest.warns(kt.DataWarning, match="lacks the model's match_case, protect_spans"):
        refuse_work_on_text("LiteRT", options)
    with pytest.raises(kt.InputError, match="cannot do `match_case`"):
        refuse_work_on_text("LiteRT", options, asked=["match_case"])
