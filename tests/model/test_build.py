import keras
import pytest

import keras_transformer as kt
from tests import support
from tests.decoding import graphs


@pytest.mark.parametrize(
    ("name", "layers", "width", "heads", "ff_dim", "final_norms"),
    [("tiny", 4, 128, 4, 256, 2), ("base", 6, 512, 8, 2048, 0), ("big", 6, 1024, 16, 4096, 0)],
)
def test_presets_have_the_parameters_of_the_formula(
    tokenizer, name, layers, width, heads, ff_dim, final_norms
):
    with keras.StatelessScope(initialize_variables=False):  # Counts `big` without filling it.
        model = kt.build_transformer(name, tokenizer)
    attention, norm = 4 * (width * width + width), 2 * width
    feed_forward = 2 * width * ff_dim + ff_dim + width
    blocks = (attention + feed_forward + 2 * norm) + (2 * attention + feed_forward + 3 * norm)
    assert (
        model.count_params() == tokenizer.vocab_size * width + layers * blocks + final_norms * norm
    )
    assert model.get_layer("decoder_0").num_heads == heads


@pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")
@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary", "alibi", "relative"])
def test_every_kind_of_position_tells_word_orders_apart(tokenizer, positions):
    model = kt.build_transformer(support.small_config(positions=positions), tokenizer)
    support.perturbed(model)
    scores = model.score([[5, 6, 7, 3], [6, 5, 7, 3]], [[8, 9, 3]] * 2).per_sentence
    assert abs(scores[0] - scores[1]) > 1e-4


def test_separate_vocabularies_get_separate_tables(tokenizer):
    letters = kt.Tokenizer.train(["abc def"], 300, kind="char")
    model = kt.build_transformer(support.small_config(), tokenizer, letters)
    assert model.get_layer("source_embedding").vocab_size == letters.vocab_size
    assert (model.tokenizer, model.source_tokenizer) == (tokenizer, letters)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda t: kt.TransformerConfig(d_model=100), "num_heads=8 does not divide d_model=100"),
        (lambda t: kt.build_transformer("huge", t), "'big'. Received: 'huge'"),
        (lambda t: graphs.model_of(graphs.around(), tokenizer=t), "only 11 logits"),
        (
            lambda t: graphs.model_of(graphs.around(), pad_id=1),
            "masks id 0, but the padding is id 1",
        ),
        (lambda t: graphs.model_of(graphs.around(), end_id=11), "end_id=11 is out of range"),
        (lambda t: kt.Seq2Seq(x := keras.Input((3, 4), name="x"), x), "Received: 'x' of shape"),
    ],
)
def test_errors_quote_the_values(tokenizer, mistake, words):
    with pytest.raises(kt.InputError, match=words):
        mistake(tokenizer)
