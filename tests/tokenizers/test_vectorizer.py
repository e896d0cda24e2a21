"""Keras's `TextVectorization` as a tokenizer. The layer itself is the oracle."""

import base64
import json
import random
import re
import string

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.tokenizers.base import frame_sources, frame_targets
from keras_transformer.tokenizers.wrapping import as_tokenizer, as_tokenizers
from tests import support

tf = pytest.importorskip("tensorflow")
tf_text = pytest.importorskip("tensorflow_text")
Vectorization = keras.layers.TextVectorization

SOURCES = ["The cat sat.", "A dog, the END!", "Él corre"]
TARGETS = ["¿El gato?", "Un perro, ¡el fin!", "Él corre"]
MARKED = [f"[start] {text} [end]" for text in TARGETS]


def keeps_brackets(input_string):
    dropped = re.escape("¿¡" + string.punctuation.replace("[", "").replace("]", ""))
    return tf.strings.regex_replace(tf.strings.lower(input_string), f"[{dropped}]", "")


def adds_markers(texts):
    plain = tf.strings.lower(tf_text.normalize_utf8(texts, "NFKD"))
    spaced = tf.strings.regex_replace(
        tf.strings.regex_replace(plain, "[^ a-z.?]", ""), "[.?]", r" \0"
    )
    return tf.strings.join(["[START]", tf.strings.strip(spaced), "[END]"], separator=" ")


def branches(texts):
    return tf.cond(tf.size(texts) > 0, lambda: tf.strings.upper(texts), lambda: texts)


def adapted(texts, **settings):
    layer = Vectorization(**settings)
    layer.adapt(texts)
    return layer


def unpadded(rows):
    return [np.trim_zeros(np.asarray(row), "b").tolist() for row in rows]


def ids_of(layer, texts):
    return unpadded(keras.ops.convert_to_numpy(layer(texts)))


def reloaded(tokenizer, folder):
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(tokenizer)))
    copy = keras.saving.deserialize_keras_object(config)
    tokenizer.save_assets(folder)
    copy.load_assets(folder)
    return copy


def random_texts(count):
    rng = random.Random(0)
    parts = [*" ".join(SOURCES).split(), *string.punctuation, *"  \t\n\x85\u2028你"]
    return ["the " + "".join(rng.choices(parts, k=rng.randint(0, 8))) + "." for _ in range(count)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"standardize": None, "max_tokens": 9},
        {"standardize": "lower", "split": "character"},
        {"standardize": "strip_punctuation"},
        {"standardize": keeps_brackets},
        {"standardize": tf.function(adds_markers)},
        {"split": lambda texts: tf.strings.split(texts, " ")},
        {"split": lambda texts: tf.strings.unicode_split(texts, "UTF-8").to_tensor()},
    ],
)
def test_a_source_gets_the_layers_own_ids_also_after_saving(settings, tmp_path):
    texts = random_texts(100)
    layer = adapted(texts[:50], **settings)
    tokenizer = as_tokenizer(layer)
    assert unpadded(frame_sources(tokenizer, texts)) == ids_of(layer, texts)
    copy = reloaded(tokenizer, tmp_path)
    assert frame_sources(copy, texts) == frame_sources(tokenizer, texts)
    assert frame_sources(copy, ["", " "]) == [[], []] and copy.encode([]) == []
    (ids,) = tf.data.Dataset.from_tensors(texts).map(copy)
    np.testing.assert_array_equal(ids, tokenizer(texts))


@pytest.mark.parametrize(
    ("standardize", "texts"), [(keeps_brackets, MARKED), (adds_markers, TARGETS)]
)
def test_a_target_has_its_start_and_end_words_once(standardize, texts):
    layer = adapted(texts, standardize=standardize)
    writer, reader = as_tokenizers(layer)
    expected = ids_of(layer, texts)
    for given in (texts, TARGETS):
        assert [[writer.start_id, *row] for row in frame_targets(writer, given)] == expected
    assert frame_sources(reader, texts) == expected


@pytest.mark.parametrize(
    ("split", "text", "pieces"),
    [("whitespace", "ab c", ["▁ab", "▁c"]), ("character", "ab c", ["a", "b", "▁", "c"])],
)
def test_ids_come_back_as_text(split, text, pieces):
    vocabulary = ["^", "$", "ab", "a", "b", "c", " "]
    layer = Vectorization(standardize=None, split=split, vocabulary=vocabulary)
    tokenizer = kt.VectorizerTokenizer.from_layer(layer, "^", "$")
    (ids,) = tokenizer.encode([text])
    assert tokenizer.pieces([2, *ids]) == ["^", *pieces]
    assert tokenizer.decode([[2, *ids, 3, 4, 0], [1], []]) == [text, "[UNK]", ""]
    served = tokenizer.to_graph().decode(tf.ragged.constant([[2, *ids], [1], []]))
    assert served.numpy().tolist() == [text.encode(), b"[UNK]", b""]


def test_a_marker_that_becomes_an_ordinary_word_is_warned_of():
    layer = adapted(MARKED)
    with pytest.warns(kt.DataWarning, match=r"turns '\[\w+\]' into '(start|end)'"):
        writer, _ = as_tokenizers(layer, start_token="[start]", end_token="[end]")
    assert [[writer.start_id, writer.end_id]] == ids_of(layer, ["[start] [end]"])
    with pytest.raises(kt.InputError, match="'el end fin' holds the word that ends a target"):
        frame_targets(writer, ["[start] el gato [end]", "el end fin"])


class Subclass(Vectorization):
    pass


@pytest.mark.parametrize(
    ("settings", "tokens", "message"),
    [
        ({"output_mode": "multi_hot"}, {}, "output_mode='multi_hot'"),
        ({"ngrams": 2}, {}, "ngrams=2"),
        ({"split": None}, {}, "split=None"),
        ({"encoding": "latin-1"}, {}, "encoding='latin-1'"),
        ({"vocabulary": None}, {}, "call its `adapt`"),
        ({"vocabulary": ["a"]}, {}, r"no start word '\[start\]'. Pass `start_token=`"),
        ({}, {"end_token": "stop"}, "no end word 'stop'"),
        ({}, {"end_token": "[UNK]"}, "no end word"),
        ({"standardize": adds_markers}, {"start_token": "a"}, r"puts '\[START\]' at the start"),
        ({"standardize": np.char.lower}, {}, "`standardize` must work on a batch of strings"),
        ({"split": lambda x: tf.strings.bytes_split(tf.strings.split(x))}, {}, "`split` must"),
        ({"standardize": branches}, {}, "StatelessIf.*register_keras_serializable"),
    ],
)
def test_what_cannot_work_is_named(settings, tokens, message):
    layer = Vectorization(**{"vocabulary": ["[start]", "[end]", "a"], **settings})
    with pytest.raises(kt.InputError, match=message):
        as_tokenizers(layer, **tokens)


def test_misplaced_arguments_are_named(tokenizer):
    with pytest.raises(kt.InputError, match="a subclass may read text"):
        as_tokenizer(Subclass(vocabulary=["a"]))
    with pytest.raises(kt.InputError, match="go with a `TextVectorization`"):
        as_tokenizers(tokenizer, start_token="[start]")
    with pytest.raises(kt.InputError, match="needs an end token"):
        kt.make_dataset([("a", "a")], as_tokenizer(Vectorization(vocabulary=["a"])))


def test_a_function_of_more_than_plain_ops_is_found_by_its_registered_name(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(keras.saving.get_custom_objects(), "mine>branches", branches)
        tokenizer = as_tokenizer(Vectorization(standardize=branches, vocabulary=["A"]))
        assert reloaded(tokenizer, tmp_path).encode(["a b"]) == [[2, 1]]
    with pytest.raises(kt.InputError, match="'mine>branches'.*import the module"):
        kt.VectorizerTokenizer.from_config(tokenizer.get_config())


def test_a_stored_function_that_would_reach_a_file_is_refused():
    config = as_tokenizer(adapted(SOURCES, standardize=keeps_brackets)).get_config()
    graph = tf.compat.v1.GraphDef.FromString(base64.b64decode(config["standardize"]["ops"]))
    graph.node[1].op = "ReadFile"
    for ops, message in [(graph.SerializeToString(), "uses ReadFile"), (b"junk", "damaged")]:
        config["standardize"]["ops"] = base64.b64encode(ops).decode()
        with pytest.raises(kt.InputError, match=message):
            kt.VectorizerTokenizer.from_config(config)


@pytest.fixture(scope="module")
def layers():
    """As the keras.io example has them: the target's is one wider, and its texts are marked."""
    return (
        adapted(SOURCES, output_sequence_length=6),
        adapted(MARKED, standardize=keeps_brackets, output_sequence_length=7),
    )


def test_a_dataset_holds_what_the_users_own_pipeline_gives(layers):
    english, spanish = layers
    pairs = list(zip(SOURCES, MARKED, strict=True))
    ((inputs, labels),) = kt.make_dataset(pairs, spanish, source_tokenizer=english, shuffle=False)
    np.testing.assert_array_equal(inputs["source"], english(SOURCES))
    np.testing.assert_array_equal(labels, spanish(MARKED)[:, 1:])
    real = np.asarray(labels) != 0
    np.testing.assert_array_equal(inputs["target"], real * np.asarray(spanish(MARKED))[:, :-1])


def test_a_dataset_reports_unknown_words_and_what_the_layers_would_cut(layers):
    pairs = [("cat " * 6, "el " * 5), ("cat " * 7, "el"), ("cat", "el " * 6), ("a cow", "el")]
    words = r"2 longer than 6 tokens \(pair 2, 3\), and kept 1 with words outside .*\(pair 4\)"
    with pytest.warns(kt.DataWarning, match=words):
        kt.make_dataset(pairs, layers[1], source_tokenizer=layers[0])


@pytest.fixture(scope="module")
def model(layers):
    """Its encoder has no mask, so any other source ids or width give other scores."""
    english, spanish = layers
    source, target = support.id_inputs()
    memory = keras.layers.Embedding(english.vocabulary_size(), 16)(source)
    embed = kt.PositionalEmbedding(spanish.vocabulary_size(), 16)
    logits = embed(kt.DecoderBlock(2, 16)(embed(target), memory), reverse=True)
    options = kt.DecodingOptions(beam_size=1, max_length=4, length_penalty=0)
    text = {"tokenizer": spanish, "source_tokenizer": english}
    return support.perturbed(kt.Seq2Seq([source, target], logits, decoding=options, **text), 0.5)


REQUEST = ["The cat sat.", "dog", "the cat sat a dog the cat sat", "a cow"]


@pytest.fixture(scope="module")
def expected(model, layers):
    """Each text's best output and score, from the layer's own ids."""
    found = model.generate(keras.ops.convert_to_numpy(layers[0](REQUEST)))
    return model.tokenizer.decode(found.tokens[:, 0]), pytest.approx(found.scores[:, 0], abs=1e-4)


@pytest.mark.filterwarnings("ignore::keras_transformer.DecodingWarning")
def test_search_gives_the_encoder_what_the_users_pipeline_did(model, expected):
    best = [found[0] for found in model.translate_n_best(REQUEST[:2])]
    best += [model.translate_n_best([text])[0][0] for text in REQUEST[2:]]
    assert ([x.text for x in best], [x.score for x in best]) == expected
    assert [x.source_cut for x in best] == [False, False, True, False]
    with pytest.warns(kt.DataWarning, match="not wholly known"):
        model.translate(["a cow"])


FRESH_PROCESS = """
import json, sys
import keras_transformer as kt
model = kt.load_model(sys.argv[1])
print(json.dumps([model.translate(sys.argv[2:]), model.tokenizer.encode(["¿EL gato?"])]))
"""


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.filterwarnings("ignore::keras_transformer.DecodingWarning")
def test_a_fresh_process_and_an_export_need_nothing_of_the_users(model, layers, expected, tmp_path):
    model.save(tmp_path / "m.keras")
    printed = support.python("-c", FRESH_PROCESS, tmp_path / "m.keras", *REQUEST).stdout
    assert json.loads(printed) == [expected[0], ids_of(layers[1], ["el gato"])]

    answers = kt.ExportedModel(kt.export(model, tmp_path / "export")).answers(REQUEST)
    assert ([x["text"] for x in answers], [x["score"] for x in answers]) == expected
    statuses = [answer["status"] for answer in answers]
    assert statuses == [0, 0, kt.Status.SOURCE_CUT, kt.Status.UNKNOWN_TEXT]
