"""How many frames an export reads of a source of features."""

import keras
import pytest
from keras import layers

import keras_transformer as kt
from keras_transformer import Status
from tests.support import VOCAB, WIDTH, floats

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.filterwarnings("ignore::keras_transformer.DecodingWarning"),
]


def model_with(*steps, length=None):
    x = source = keras.Input((length, WIDTH), name="source")
    for step in steps:
        x = step(x)
    target, embed = (
        keras.Input((None,), dtype="int32", name="target"),
        kt.PositionalEmbedding(VOCAB, WIDTH),
    )
    logits = embed(kt.DecoderBlock(2, 8)(embed(target), x), reverse=True)
    return kt.Seq2Seq({"source": source, "target": target}, logits)


def table(rows):
    return kt.PositionEncoding("learned", rows)


@pytest.mark.parametrize(
    ("steps", "length", "frames"),
    [
        (lambda: [], None, 512),
        (lambda: [], 3000, 3000),
        (lambda: [table(40)], None, 40),
        (lambda: [table(2000)], None, 2000),
        (lambda: [kt.Subsampling(2), kt.Subsampling(2, "max")], None, 2048),
        (lambda: [table(700), kt.Subsampling(2)], None, 700),
        (lambda: [layers.Conv1D(8, 3, 2), layers.MaxPooling1D(3), table(50)], None, 300),
        (lambda: [layers.Reshape((-1, 4 * WIDTH)), table(200)], None, 800),
    ],
)
def test_the_limit_follows_the_model_unless_it_is_set(steps, length, frames):
    translator = model_with(*steps(), length=length).translator
    assert translator.source_limit(translator.options({})) == frames
    assert translator.source_limit(translator.options({"max_source_length": 512})) == min(
        frames, 512
    )


def test_a_request_is_read_up_to_the_frames_that_fill_the_table():
    model, frames = (
        model_with(layers.Masking(), kt.Subsampling(4), table(150)),
        floats(2, 601, WIDTH),
    )
    from keras_transformer.serving.graph.search.servable import Search

    frames[0, 600] = 0
    answer = Search(model, {"max_length": 2, "beam_size": 1}).own_answer({"source": frames})
    assert answer["status"].tolist() == [Status.OK, Status.SOURCE_CUT]
