"""The CTranslate2 export, against our own scores and search on tiny random models."""

import json
import sys

import keras
import numpy as np
import pytest
import sentencepiece

import keras_transformer as kt
from keras_transformer.tokenizers.base import frame_sources
from tests import support
from tests.pretrained import checkpoints
from tests.support import END, VOCAB, WIDTH

pytestmark = pytest.mark.slow

TEXTS = ["one two three", "five", "A dog runs in the park."]
LIKE_THE_ENGINE = {"length_formula": "plain", "stop_rule": "when_full", "length_penalty": 1.0}


@pytest.fixture(autouse=True)
def ctranslate2():
    return pytest.importorskip("ctranslate2")


def graph(encoder=({},), decoder=({},), embed=None, between=None, head=None, **encoder_call):
    """A user's own model, with one block for each dict of options."""
    source, target = support.id_inputs()
    embed = embed or kt.PositionalEmbedding(VOCAB, WIDTH)
    memory, hidden = embed(source), embed(target)
    arguments = {name: make(source, memory) for name, make in encoder_call.items()}
    for at, options in enumerate(encoder):
        block = kt.EncoderBlock(**{"num_heads": 2, "ff_dim": 8, **options}, name=f"encoder_{at}")
        memory = block(memory, **arguments)
    memory = between(memory) if between else memory
    for options in decoder:
        hidden = kt.DecoderBlock(**{"num_heads": 2, "ff_dim": 8, **options})(hidden, memory)
    logits = head(hidden) if head else embed(hidden, reverse=True)
    return kt.Seq2Seq({"source": source, "target": target}, logits)


def tokens(folder, side):
    (path,) = [*folder.glob("shared_vocabulary.json"), *folder.glob(f"{side}_vocabulary.json")]
    return json.loads(path.read_bytes())


def assert_same_search(ctranslate2, model, folder, sources):
    """The engine's cached beam search, with no bans, against the model's pass over its outputs."""
    reads, writes = tokens(folder, "source"), tokens(folder, "target")
    results = ctranslate2.Translator(str(folder)).translate_batch(
        [[reads[token] for token in row] for row in sources],
        beam_size=3,
        num_hypotheses=3,
        length_penalty=0,
        min_decoding_length=0,
        max_decoding_length=10,
        return_scores=True,
        return_end_token=True,
    )
    found = [
        (source, [writes.index(token) for token in output], score)
        for source, result in zip(sources, results, strict=True)
        for output, score in zip(result.hypotheses, result.scores, strict=True)
        if writes[model.pad_id] not in output
    ]
    rows, labels, scores = map(list, zip(*found, strict=True))
    assert max(map(len, labels)) > 2
    np.testing.assert_allclose(scores, model.score(rows, labels).per_sentence, atol=1e-3)


PRESETS = {
    "pre-norm": {"encoder_layers": 2, "decoder_layers": 2},
    "post-norm": {"norm_first": False, "positions": "learned", "max_length": 20, "use_bias": False},
    "rotary": {"positions": "rotary", "num_heads": 4, "num_key_value_heads": 2}
    | {"normalization": "rms", "activation": "swiglu"},
    "relative": {"positions": "relative", "activation": "geglu_tanh"},
}


@pytest.mark.parametrize("name", PRESETS)
def test_presets_answer_alike(ctranslate2, tokenizer, tmp_path, name):
    model = kt.build_transformer(support.small_config(**PRESETS[name]), tokenizer)
    folder = kt.export_ctranslate2(support.perturbed(model), tmp_path / "out")
    assert_same_search(ctranslate2, model, folder, frame_sources(tokenizer, TEXTS[:2]))


@pytest.mark.parametrize("family", ["t5", "marian", "bart"])
def test_imported_models_answer_alike(ctranslate2, tmp_path, family):
    if family == "bart":
        pytest.importorskip("keras_nlp", exc_type=ImportError)
    model = kt.import_pretrained(checkpoints.write(tmp_path / family, family))
    folder = kt.export_ctranslate2(model, tmp_path / "out")
    assert_same_search(ctranslate2, model, folder, frame_sources(model.source_tokenizer, TEXTS))
    expected = "merges.txt" if family == "bart" else "sentencepiece.model"
    assert all((folder / f"{side}_tokenizer" / expected).exists() for side in ("source", "target"))


def test_a_loaded_graph_of_a_user_answers_alike(ctranslate2, tmp_path):
    odd = {"key_dim": 5, "attention_scale": 0.7, "activation": keras.activations.tanh}
    model = graph(
        encoder=[odd, {**odd, "ff_dim": 12, "normalization": "rms"}],
        decoder=[{"num_heads": 4, "num_key_value_heads": 1, "activation": "gelu"}],
        embed=kt.TokenEmbedding(VOCAB, WIDTH, scale=False),
        between=keras.layers.LayerNormalization(epsilon=1e-5, scale=False),
        head=keras.layers.Dense(VOCAB),
    )
    model.get_layer("encoder_0").self_attention.query_dense.enable_lora(2)
    support.perturbed(model)
    folder = kt.export_ctranslate2(model, tmp_path / "lora")
    model.save(tmp_path / "model.keras")
    again = kt.export_ctranslate2(kt.load_model(tmp_path / "model.keras"), tmp_path / "loaded")
    for exported in (folder, again):
        assert_same_search(ctranslate2, model, exported, [[4, 5, 6, 7, END], [9, END]])


def test_a_plain_model_with_alibi_in_its_decoder_answers_alike(ctranslate2, tmp_path):
    source, target = (keras.Input((None,), name=name) for name in ("english", "spanish"))
    memory = kt.EncoderBlock(2, 8)(kt.PositionalEmbedding(VOCAB + 2, WIDTH)(source))
    embed = kt.TokenEmbedding(VOCAB, WIDTH)
    vectors = embed(target)
    hidden = kt.DecoderBlock(4, 8)(vectors, memory=memory, attention_bias=kt.AlibiBias(4)(vectors))
    plain = support.perturbed(keras.Model([target, source], keras.layers.Dense(VOCAB)(hidden)))
    folder = kt.export_ctranslate2(plain, tmp_path / "out")
    assert_same_search(ctranslate2, kt.Seq2Seq.from_model(plain), folder, [[12, 5, END], [9, END]])


@pytest.mark.parametrize("apart", [False, True])
def test_a_head_that_gives_probabilities_answers_alike(ctranslate2, tmp_path, apart):
    last = keras.layers.Activation("softmax") if apart else keras.layers.Identity()
    project = dense(VOCAB, activation=None if apart else "softmax")
    model = support.perturbed(graph(head=lambda hidden: last(project(hidden))))
    folder = kt.export_ctranslate2(model, tmp_path / "out")
    assert_same_search(ctranslate2, model, folder, [[4, 5, 6, 7, END], [9, END]])


def translate(ctranslate2, folder, texts):
    """As a program without this package does."""
    settings = json.loads((folder / "translation.json").read_bytes())
    reader, writer = (
        sentencepiece.SentencePieceProcessor(str(folder / f"{side}_tokenizer/sentencepiece.model"))
        for side in ("source", "target")
    )
    rows = reader.encode(texts, out_type=str)
    framed = [settings["source_start"] + row + settings["source_end"] for row in rows]
    results = ctranslate2.Translator(str(folder)).translate_batch(framed, **settings["options"])
    return [writer.decode(result.hypotheses[0]) for result in results]


def test_the_engine_is_told_to_cut_no_long_source_or_output(ctranslate2, tokenizer, tmp_path):
    model = kt.build_transformer(support.small_config(), tokenizer)
    folder = kt.export_ctranslate2(model, tmp_path)
    options = json.loads((folder / "translation.json").read_bytes())["options"]
    assert options["max_input_length"] == 0 and options["max_decoding_length"] >= 2 * 512 + 10


def test_the_folder_alone_translates_and_int8_is_smaller(ctranslate2, tokenizer, tmp_path):
    model = support.perturbed(kt.build_transformer(support.small_config(d_model=64), tokenizer))
    model.decoding = kt.DecodingOptions(**LIKE_THE_ENGINE, max_length=6, min_length=0)
    weights = model.get_weights()
    whole = kt.export_ctranslate2(model, tmp_path / "whole")
    small = kt.export_ctranslate2(model, tmp_path / "small", "int8")
    assert translate(ctranslate2, whole, TEXTS) == model.translate(TEXTS)
    assert ctranslate2.Translator(str(small)).compute_type.startswith("int8")
    saved = (whole / "model.bin").stat().st_size - (small / "model.bin").stat().st_size
    assert saved > 2 * model.count_params()
    support.assert_same_weights(weights, model.get_weights())


class Doubled(kt.EncoderBlock):
    def call(self, inputs, mask=None):
        return 2 * super().call(inputs, mask=mask)


def tokens_alone():
    return kt.TokenEmbedding(VOCAB, WIDTH)


def dense(units, **options):
    return keras.layers.Dense(units, name="odd", **options)


def norm(**options):
    return keras.layers.LayerNormalization(name="odd", **options)


REFUSED = {
    r"'odd' \(Dense\).*EncoderBlock": lambda: graph(between=dense(WIDTH)),
    r"'odd' \(Doubled\)": lambda: graph(between=Doubled(2, 8, name="odd")),
    r"\(Multiply\)": lambda: graph(between=lambda x: x * 2),
    r"'odd'.*`activation`": lambda: graph(head=dense(VOCAB, activation="tanh")),
    r"'odd'.*12 logits": lambda: graph(head=dense(VOCAB + 1)),
    r"'odd'.*epsilon.*0\.001": lambda: graph(between=norm()),
    r"'encoder_0'.*activation='elu'": lambda: graph([{"activation": "elu"}]),
    r"'encoder_0'.*value_dim=3": lambda: graph([{"value_dim": 3}]),
    r"'encoder_1'.*norm_first=True": lambda: graph([{}, {"norm_first": True}]),
    r"'encoder_0'.*`rotary_base`": lambda: graph([{"rotary_base": 100.0}]),
    r"'encoder_0'.*`attention_mask`": lambda: graph(
        attention_mask=lambda ids, _: ids[:, :, None] >= ids[:, None, :]
    ),
    r"'encoder_0'.*`mask` hides": lambda: graph(mask=lambda ids, _: keras.ops.not_equal(ids, 7)),
    r"\(AlibiBias\).*encoder": lambda: graph(
        embed=tokens_alone(), attention_bias=lambda _, x: kt.AlibiBias(2)(x)
    ),
    r"bidirectional=True": lambda: graph(
        embed=tokens_alone(),
        attention_bias=lambda _, x: kt.RelativePositionBias(2, bidirectional=False)(x),
    ),
    r"pad_id=None": lambda: graph(embed=kt.PositionalEmbedding(VOCAB, WIDTH, pad_id=None)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_the_engine_lacks_is_refused_by_name(tmp_path, message):
    model = REFUSED[message]()
    with pytest.raises(kt.InputError, match=message):
        kt.export_ctranslate2(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_dropout_that_is_called_for_training_is_left_out_as_in_predict(ctranslate2, tmp_path):
    model = support.perturbed(graph(between=lambda x: keras.layers.Dropout(0.5)(x, training=True)))
    batch = {"source": support.padded_ids([5, 3]), "target": support.padded_ids([4, 4])}
    np.testing.assert_array_equal(*(model.predict(batch, verbose=0) for _ in range(2)))
    folder = kt.export_ctranslate2(model, tmp_path / "out")
    assert_same_search(ctranslate2, model, folder, [[4, 5, 6, 3], [7, 3]])


def test_mixed_precision_gives_the_float32_weights(tmp_path):
    mixed = support.perturbed(support.small_model(dtype="mixed_bfloat16"))
    plain = support.small_model()
    plain.set_weights(mixed.get_weights())
    one, other = (kt.export_ctranslate2(m, tmp_path / m.name) for m in (mixed, plain))
    assert (one / "model.bin").read_bytes() == (other / "model.bin").read_bytes()


def test_a_layer_that_keras_quantized_is_refused(tmp_path):
    model = graph(head=dense(VOCAB))
    model.get_layer("odd").quantize("int8")
    with pytest.raises(kt.InputError, match="'odd'.*already quantized"):
        kt.export_ctranslate2(model, tmp_path / "out")


def test_a_model_without_a_source_is_refused(tmp_path):
    _, target = support.id_inputs()
    embed = kt.PositionalEmbedding(VOCAB, WIDTH)
    model = kt.Seq2Seq({"target": target}, embed(kt.DecoderBlock(2, 8)(embed(target)), True))
    with pytest.raises(kt.InputError, match="encoder-decoder"):
        kt.export_ctranslate2(model, tmp_path / "out")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_difference_that_the_graph_does_not_show_publishes_nothing(tmp_path, quantization):
    model = support.perturbed(graph())
    dense = model.get_layer("encoder_0").feed_forward.output_dense
    dense.as_function = lambda: lambda rows: keras.ops.tanh(dense(rows))
    with pytest.raises(kt.ExportError, match="Nothing was published"):
        kt.export_ctranslate2(model, tmp_path / "out", quantization)
    assert not list(tmp_path.iterdir())


@pytest.mark.tensorflow
def test_the_model_is_compared_on_the_cpu_whatever_the_default_device(tmp_path, monkeypatch):
    import tensorflow as tf

    model, devices, softmax = graph(), [], keras.ops.log_softmax
    monkeypatch.setattr(keras.ops, "log_softmax", lambda x: devices.append(x.device) or softmax(x))
    with tf.device("CPU:1"):  # It stands in for a GPU.
        kt.export_ctranslate2(model, tmp_path / "out")
    assert devices[-1].endswith("CPU:0")


def test_only_a_new_or_empty_folder_is_written(tmp_path):
    model = graph()
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(kt.InputError, match="already exists"):
            kt.export_ctranslate2(model, taken)
    (tmp_path / "empty").mkdir()
    assert (kt.export_ctranslate2(model, tmp_path / "empty") / "model.bin").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("quantization", ["int16", "float16", "int8_float16", "bfloat16"])
def test_other_quantizations_load(ctranslate2, tmp_path, quantization):
    if quantization == "bfloat16":
        pytest.importorskip("torch")
    whole = kt.export_ctranslate2(model := graph(), tmp_path / "whole")
    small = kt.export_ctranslate2(model, tmp_path / "small", quantization)
    assert (small / "model.bin").stat().st_size < (whole / "model.bin").stat().st_size


def test_bad_settings_say_what_to_do(tmp_path, monkeypatch):
    model = graph()
    with pytest.raises(kt.InputError, match="'int8'.*Received: 'int4'"):
        kt.export_ctranslate2(model, tmp_path / "out", "int4")
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(kt.InputError, match=r"pip install .*\[ctranslate2\]"):
        kt.export_ctranslate2(model, tmp_path / "out")
