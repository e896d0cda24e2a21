import numpy as np
import pytest

import keras_transformer as kt
from tests import support
from tests.decoding import graphs


def test_it_learned_and_keeps_the_order_blank_for_blank(translator):
    pairs = [*support.number_pairs(70, seed=9), ("", ""), ("  ", ""), ("one", "eins")]
    sources, targets = zip(*pairs, strict=True)
    assert translator.translate(sources) == list(targets)
    assert translator.translate([]) == []


def test_n_best_is_ranked_and_scored_by_the_formula(translator):
    (found,) = translator.translate_n_best(["two five"], n_best=3)
    assert found[0].text == "zwei fünf" and len({t.text for t in found}) == 3
    assert [t.score for t in found] == sorted((t.score for t in found), reverse=True)
    scores = translator.score(["two five"], ["zwei fünf"])
    length = scores.per_token.shape[1]
    assert found[0].score == pytest.approx(scores.per_sentence[0] / ((5 + length) / 6) ** 0.6, 1e-3)


def test_a_prefix_of_text_opens_the_output(translator):
    forced, free = translator.translate(["one two", "three"], prefixes=["vier", ""])
    assert forced.startswith("vier") and free == "drei"


def test_a_long_source_is_cut_and_reported_while_others_are_translated(translator):
    with pytest.warns(kt.DataWarning, match="1 text.* cut to 3 tokens.*index 1"):
        outputs = translator.translate(["one", "two four " * 500], max_source_length=3)
    assert outputs == ["eins", "zwei vier"]


def test_an_output_that_meets_its_default_cap_is_reported(translator):
    with pytest.warns(kt.DataWarning, match="length cap"):
        translator.translate(["one"], banned_tokens=[translator.end_id])


def test_a_bare_string_is_refused(translator):
    with pytest.raises(kt.InputError, match="list of strings"):
        translator.translate("one")


def test_a_graph_that_loses_its_mask_is_given_no_padding(tokenizer):
    def graph(source, target):  # It also has more logits than the tokenizer has entries.
        embed = kt.PositionalEmbedding(2000, 8)
        return embed(kt.DecoderBlock(2, 8)(embed(target), embed(source) * 1), reverse=True)

    model, texts = graphs.model_of(graph, tokenizer=tokenizer), ["one", "two three four"]
    with pytest.warns(kt.DecodingWarning, match="padding"):
        together = model.translate_n_best(texts, max_length=3)
    apart = [model.translate_n_best([text], max_length=3)[0] for text in texts]
    np.testing.assert_allclose([t[0].score for t in together], [t[0].score for t in apart], 1e-5)
