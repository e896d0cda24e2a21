"""keras-nlp's tokenizers as a model's tokenizer: in Python, in a file and in an export."""

import json
import sys

import keras
import pytest

import keras_transformer as kt
from keras_transformer.tokenizers.keras_nlp import import_keras_nlp
from keras_transformer.tokenizers.wrapping import as_tokenizer
from tests import support

PAIRS = [("the dog runs", "der hund rennt"), ("the cat runs", "die katze rennt")]
TEXTS = [
    "the dog runs",
    "the the  dog's 2024 runs, the end.",
    "Zwölf 你好 🙂\tthe\n\ndog",
    "the </s> dog",
]
MERGES = ["t h", "th e", "Ġ d", "o g", "Ġd og", "Ġ r", "u n", "Ġr un", "Ġ 2", "2 4", "Ã ¶"]
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "dog", "run", "##s", ",", "你", "好"]
TINY = kt.TransformerConfig(d_model=16, num_heads=2, ff_dim=16, encoder_layers=1, decoder_layers=1)


@pytest.fixture(scope="module")
def nlp():
    return pytest.importorskip("keras_nlp", exc_type=ImportError).tokenizers


def byte_vocabulary(*special):
    from tokenizers.pre_tokenizers import ByteLevel

    entries = [*special, *sorted(ByteLevel.alphabet()), *(m.replace(" ", "") for m in MERGES)]
    return {entry: at for at, entry in enumerate(entries)}


@pytest.fixture(scope="module")
def proto():
    return kt.Tokenizer.train([text for pair in PAIRS for text in pair], 300).proto


@pytest.fixture(scope="module")
def wrapped(nlp, proto):
    """One of each family, with the settings that must not reach a model."""
    vocabulary = byte_vocabulary("<s>", "<pad>", "</s>")
    return {
        "sentencepiece": as_tokenizer(
            nlp.SentencePieceTokenizer(proto, sequence_length=3, add_bos=True, add_eos=True)
        ),
        "wordpiece": as_tokenizer(nlp.BertTokenizer(WORDS, lowercase=True, sequence_length=3)),
        "byte_pair": kt.KerasNLPTokenizer(
            nlp.BartTokenizer(vocabulary, MERGES), start_id=2, source_start=[0], target_start=[0]
        ),
    }


@pytest.fixture(scope="module", params=["byte_pair", "sentencepiece", "wordpiece"])
def model(request, wrapped):
    keras.utils.set_random_seed(0)
    model = kt.build_transformer(TINY, wrapped[request.param])
    model.decoding = kt.DecodingOptions(beam_size=1, max_length=5)
    return model


def test_our_tokenizer_passes_as_it_is(proto):
    tokenizer = kt.Tokenizer(proto)
    assert as_tokenizer(tokenizer) is tokenizer


@pytest.mark.parametrize("other", ["vocab.txt", None, keras.layers.Dense(1)])
def test_anything_else_is_refused(other):
    with pytest.raises(kt.InputError, match="WordPiece or byte-pair"):
        as_tokenizer(other)


def test_sentencepiece_ids_are_the_librarys(wrapped, proto):
    tokenizer, reference = wrapped["sentencepiece"], kt.Tokenizer(proto)
    ids = tokenizer.encode([*TEXTS, ""])
    assert ids == reference.encode([*TEXTS, ""])
    assert tokenizer.decode(ids) == reference.decode(ids)
    assert tokenizer.pieces(ids[2]) == reference.pieces(ids[2])


def test_wordpiece_ids_are_keras_nlps(nlp, wrapped):
    tokenizer, reference = wrapped["wordpiece"], nlp.BertTokenizer(WORDS, lowercase=True)
    assert tokenizer.encode(TEXTS) == reference.tokenize(TEXTS)
    assert tokenizer.decode([[2, 5, 7, 8, 1, 3, 6], []]) == ["the runs", ""]
    assert tokenizer.pieces([5, 7, 8, 3]) == ["▁the", "▁run", "s", "[SEP]"]
    assert tokenizer.tokenizer.sequence_length == 3


@pytest.mark.slow
def test_byte_pair_ids_are_keras_nlps_and_leave_its_cache_alone(nlp, wrapped):
    tf = pytest.importorskip("tensorflow")
    tokenizer = wrapped["byte_pair"]
    reference = nlp.BartTokenizer(byte_vocabulary("<s>", "<pad>", "</s>"), MERGES)
    empty = int(reference.cache.id2value.size())
    expected = tf.function(reference.tokenize, autograph=False)(tf.constant(TEXTS)).to_list()
    assert tokenizer.encode(TEXTS * 70) == expected * 70
    assert int(reference.cache.id2value.size()) > empty
    assert int(tokenizer.tokenizer.cache.id2value.size()) == empty


@pytest.mark.parametrize("repeats", [100, pytest.param(20_000, marks=pytest.mark.slow)])
def test_a_very_long_word_is_merged_in_parts(wrapped, repeats):
    """Merged whole, and with its neighbours padded to its length, the longer would take hours."""
    tokenizer, word, copies = wrapped["byte_pair"], "the" * repeats, repeats // 100
    parts = tokenizer.encode([word[at : at + 256] for at in range(0, len(word), 256)])
    long, *others = tokenizer.encode([word, *TEXTS * copies])
    assert long == [token for part in parts for token in part]
    assert others == tokenizer.encode(TEXTS) * copies
    assert tokenizer.decode([long]) == [word] and len(long) < 1.025 * repeats


def test_byte_pairs_come_back_as_text(wrapped):
    tokenizer = wrapped["byte_pair"]
    assert tokenizer.decode([[0, *row] for row in tokenizer.encode(TEXTS[:3])]) == TEXTS[:3]
    (ids,) = tokenizer.encode(["the dog ö你"])
    assert tokenizer.pieces(ids) == ["the", "▁dog", "▁", "ö", "<0xE4>", "<0xBD>", "<0xA0>"]
    assert tokenizer.decode([[*ids[:1], 0, *ids[1:-1]]]) == ["the dog ö\ufffd"]


def test_blanks_and_empty_batches(wrapped):
    for tokenizer in wrapped.values():
        assert tokenizer.encode([]) == tokenizer.decode([]) == []
        assert tokenizer.encode([""]) == [[]]
        assert tokenizer.decode([[]]) == [""]


@pytest.mark.slow
def test_a_prefix_space_an_unknown_byte_and_an_opening_leave_no_trace(nlp):
    entries = ["<pad>", "<s>", "</s>", "Ġ", "a", "b", "ab"]
    vocabulary = {entry: at for at, entry in enumerate(entries)}
    inner = nlp.BytePairTokenizer(vocabulary, ["a b"], add_prefix_space=True)
    tokenizer = kt.KerasNLPTokenizer(inner, target_start=[5])
    assert tokenizer.encode(["", "a?a"]) == [[], [3, 4, 4]]
    assert tokenizer.decode([[5, 3, 4, 5], [4, 5]]) == ["ab", "ab"]


def test_a_call_inside_tf_data_pads_with_the_tokenizers_id(nlp):
    tf = pytest.importorskip("tensorflow")
    tokenizer = as_tokenizer(nlp.WordPieceTokenizer(WORDS))
    (ids,) = tf.data.Dataset.from_tensors(["the dog", "dog"]).map(tokenizer)
    assert ids.numpy().tolist() == [[5, 6], [6, 1]]


def test_special_ids_are_declared_well_known_or_given(nlp, proto):
    def ids(tokenizer):
        return tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id

    plain = nlp.WordPieceTokenizer(["[UNK]", "[END]", "[START]", "[PAD]"])
    assert ids(as_tokenizer(nlp.T5Tokenizer(proto))) == (0, 3, 3)
    assert ids(as_tokenizer(plain)) == (3, 2, 1)
    assert ids(kt.KerasNLPTokenizer(plain, start_id=0)) == (3, 0, 1)


def test_a_pad_id_that_is_really_text_is_not_trusted(nlp):
    vocabulary = byte_vocabulary()
    gpt2 = nlp.GPT2Tokenizer({**vocabulary, "<|endoftext|>": len(vocabulary)}, MERGES)
    with pytest.raises(kt.InputError, match=r"no pad token.*pad_id="):
        as_tokenizer(gpt2)


@pytest.mark.parametrize(
    ("settings", "ids", "message"),
    [
        ({"vocabulary": None}, {}, "no vocabulary"),
        ({"dtype": "string"}, {}, "int32"),
        ({"split": False}, {}, "split=True"),
        ({}, {"end_id": 12}, "`end_id` takes ids from 0 to 11"),
        ({}, {"source_start": "the"}, "`source_start` takes ids"),
    ],
)
def test_unusable_settings_are_named(nlp, settings, ids, message):
    with pytest.raises(kt.InputError, match=message):
        kt.KerasNLPTokenizer(nlp.WordPieceTokenizer(**{"vocabulary": WORDS, **settings}), **ids)


def test_a_users_graph_takes_a_bare_tokenizer_and_keeps_it(nlp, tmp_path):
    inner = nlp.WordPieceTokenizer([*WORDS, "##好"], split_on_cjk=False)
    source, target = (keras.Input((None,), dtype="int32", name=n) for n in ("source", "target"))
    embed = kt.PositionalEmbedding(13, 16, pad_id=1)
    logits = embed(kt.DecoderBlock(2, 16)(embed(target), embed(source)), reverse=True)
    opened = kt.KerasNLPTokenizer(inner, source_start=[5, 6])
    model = kt.Seq2Seq([source, target], logits, tokenizer=inner, source_tokenizer=opened)
    model.save(tmp_path / "m.keras")
    for copy in (kt.load_model(tmp_path / "m.keras"), keras.models.clone_model(model)):
        assert copy.tokenizer.encode(["你好"]) == [[10, 12]]
        assert copy.source_tokenizer.encode(["你好"]) == [[10, 12]]
        assert copy.source_tokenizer.source_start == (5, 6)


def test_a_dataset_is_framed_with_the_tokenizers_ids(wrapped):
    dataset = kt.make_dataset([("the dog", "runs")], wrapped["wordpiece"])
    inputs, labels = next(iter(dataset))
    rows = [list(map(int, part[0][:3])) for part in (inputs["source"], inputs["target"], labels)]
    assert rows == [[5, 6, 3], [2, 7, 8], [7, 8, 3]]


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_export_answers_as_its_model_and_keeps_no_words(model, tmp_path):
    from keras_transformer.serving.runtime.saved_graph import reachable_ops

    version = kt.export(model, tmp_path, signatures=[])
    assert kt.ExportedModel(version).translate([*TEXTS, " "]) == model.translate([*TEXTS, " "])
    assert not [op for op in reachable_ops(version) if "Mutable" in op or "Insert" in op]
    assert not list(version.glob("assets/*"))
    assert kt.load_model(version).tokenizer.encode(TEXTS) == model.tokenizer.encode(TEXTS)


@pytest.mark.parametrize("fault", [ModuleNotFoundError("no keras_hub"), AttributeError("a\nb")])
def test_a_failed_import_gives_the_install_command(fault, monkeypatch):
    class Broken:
        def find_spec(self, *_):
            raise fault

    monkeypatch.delitem(sys.modules, "keras_hub", raising=False)
    with monkeypatch.context() as patch, pytest.raises(kt.InputError) as caught:
        patch.setattr(sys, "meta_path", [Broken()])
        import_keras_nlp()
    assert 'pip install ".[nlp]"' in str(caught.value)
    assert "Keras < 3.16" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_loading_without_keras_nlp_gives_the_install_command(wrapped, tmp_path, monkeypatch):
    kt.build_transformer(TINY, wrapped["wordpiece"]).save(tmp_path / "m.keras")
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(kt.InputError, match=r'pip install "\.\[nlp\]"'):
        kt.load_model(tmp_path / "m.keras")


FRESH_PROCESS = """
import json, sys
import keras, keras_transformer
assert "keras_hub" not in sys.modules
models = [keras.saving.load_model(path) for path in sys.argv[2:]]
print(json.dumps([model.translate(json.loads(sys.argv[1]), max_length=5) for model in models]))
"""


@pytest.mark.slow
def test_a_fresh_process_needs_only_the_file(nlp, proto, tmp_path):
    files = {
        "spm": proto,
        "words": "\n".join(WORDS).encode(),
        "bytes": json.dumps(byte_vocabulary("<s>", "<pad>", "</s>")).encode(),
        "merges": "\n".join(MERGES).encode(),
    }
    spm, words, letters, merges = paths = [str(tmp_path / name) for name in files]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    tokenizers = nlp.T5Tokenizer(spm), nlp.BertTokenizer(words), nlp.BartTokenizer(letters, merges)
    models = [kt.build_transformer(TINY, tokenizer) for tokenizer in tokenizers]
    for name in files:
        (tmp_path / name).unlink()
    saved = [f"{path}.keras" for path in paths[:3]]
    for model, path in zip(models, saved, strict=True):
        model.save(path)
    printed = support.python("-c", FRESH_PROCESS, json.dumps(TEXTS), *saved).stdout
    assert json.loads(printed) == [model.translate(TEXTS, max_length=5) for model in models]
