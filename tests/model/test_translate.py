import keras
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


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_new_model_learns_what_the_stored_one_did(tokenizer):
    sources, targets = zip(*support.number_pairs(70, seed=9), strict=True)
    assert support.learn_numbers(tokenizer).translate(sources) == list(targets)


def test_score_cuts_a_long_source_as_translate_does(translator):
    model = kt.Seq2Seq.from_model(translator, decoding=kt.DecodingOptions(max_source_length=3))
    with pytest.warns(kt.DataWarning, match="1 text.* cut to 3 tokens.*index 0"):
        cut, short, blank = model.score(["two four " * 500, "two four", ""], ["zwei vier"] * 3)[1]
    assert cut == pytest.approx(short, abs=1e-5) and blank < short < 0


def test_a_long_prompt_loses_its_start(tokenizer):
    target, embed = support.id_inputs()[1], kt.PositionalEmbedding(tokenizer.vocab_size, 8)
    logits = embed(kt.DecoderBlock(2, 8)(embed(target)), reverse=True)
    model = support.perturbed(kt.Seq2Seq({"target": target}, logits, tokenizer=tokenizer))
    prompts = ["one " * 99 + "two three", "two three", "one one"]
    long, end, start = model.translate_n_best(prompts, max_source_length=2, max_length=3)
    assert (long[0].source_cut, end[0].source_cut) == (True, False)
    assert long[0].score == pytest.approx(end[0].score, abs=1e-5) != start[0].score


def test_what_opens_every_target_also_opens_those_of_a_model_that_reads_no_text(tokenizer):
    opening = kt.Tokenizer(tokenizer.proto, target_start=tokenizer.encode(["vier"])[0])
    source, target = keras.Input((None, 3), name="source"), support.id_inputs()[1]
    embed, memory = kt.PositionalEmbedding(opening.vocab_size, 8), keras.layers.Masking()(source)
    logits = embed(kt.DecoderBlock(2, 8)(embed(target), memory), reverse=True)
    model = kt.Seq2Seq({"source": source, "target": target}, logits, tokenizer=opening)
    frames = support.floats(2, 4, 3)
    expected = opening.decode(
        model.generate(frames, prefix=[opening.target_start] * 2, max_length=3).tokens[:, 0]
    )
    assert model.translate(frames, max_length=3) == support.whole(expected)
    frames[1, 2, 0] = np.nan
    with pytest.raises(kt.InputError, match="Row 1 .* not finite"):
        model.translate(frames, max_length=3)


def test_a_cut_source_is_reported_whatever_its_target_holds(translator):
    model = kt.Seq2Seq.from_model(translator, decoding=kt.DecodingOptions(max_source_length=3))
    with pytest.warns(kt.DataWarning, match="cut to 3 tokens"):
        model.score(["two four " * 5], ["zwei\0vier"])
