import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_transformer as kt
from keras_transformer.model.saving import save_through_disk
from tests import support
from tests.support import assert_close, assert_same_weights, padded_ids, perturbed

INPUTS = {"source": padded_ids([5, 2]), "target": padded_ids([3, 4], seed=1)}


@pytest.fixture(scope="module")
def model(tokenizer):
    letters = kt.Tokenizer.train(["abc def"], 300, kind="char")
    config = support.small_config(positions="relative", decoder_layers=2)
    model = perturbed(kt.build_transformer(config, tokenizer, letters))
    model.decoding = kt.DecodingOptions(beam_size=2, banned_tokens=(7, 8))
    return model


def assert_same_model(other, model):
    assert isinstance(other, kt.Seq2Seq)
    assert_same_weights(other.get_weights(), model.get_weights())
    assert_close(other(INPUTS), model(INPUTS), 1e-6)
    assert other.tokenizer.proto == model.tokenizer.proto
    assert other.source_tokenizer.proto == model.source_tokenizer.proto
    assert other.decoding == model.decoding
    assert len(other.layers) == len(model.layers)


def test_one_file_holds_every_weight_the_tokenizers_and_the_defaults(model, tmp_path):
    model.save(tmp_path / "m.keras")
    assert_same_model(keras.saving.load_model(tmp_path / "m.keras"), model)


def test_a_clone_keeps_the_tokenizers(model):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    assert_same_model(clone, model)


@pytest.mark.parametrize(
    "make",
    [keras.optimizers.Adam, kt.Recipe.preset("tiny", warmup_steps=1).optimizer],
    ids=["adam", "tiny"],
)
def test_tied_stays_tied_and_training_goes_on_where_it_was(tmp_path, make):
    model, labels = support.small_model(), INPUTS["target"]
    model.compile(make(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.train_on_batch(INPUTS, labels)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert sum(weight.name == "embeddings" for weight in loaded.weights) == 1
    assert_close(
        np.array(loaded.train_on_batch(INPUTS, labels)),
        np.array(model.train_on_batch(INPUTS, labels)),
    )
    assert_same_weights(loaded.get_weights(), model.get_weights(), 1e-3)
    assert int(loaded.optimizer.iterations) == 2


@pytest.mark.slow
def test_a_fresh_process_loads_after_only_an_import(translator, tmp_path):
    translator.save(tmp_path / "m.keras")
    code = (
        "import keras_transformer, keras;"
        "print(keras.saving.load_model('m.keras').translate(['two one'])[0])"
    )
    assert support.python("-c", code, cwd=tmp_path).stdout == "zwei eins\n"


def test_loading_runs_no_code_from_the_file(tmp_path):
    source, target = support.id_inputs()
    logits = keras.layers.Lambda(lambda x: x)(kt.PositionalEmbedding(11, 11)(source + target) * 1)
    kt.Seq2Seq({"source": source, "target": target}, logits).save(tmp_path / "m.keras")
    with pytest.raises(kt.InputError, match="Lambda"):
        kt.load_model(tmp_path / "m.keras")


def test_a_damaged_file_gets_a_plain_error(model, tmp_path):
    path = tmp_path / "m.keras"
    model.save(path)
    data = path.read_bytes()
    for damaged in (data[:5000], data[:30_000] + bytes(5000) + data[35_000:]):
        path.write_bytes(damaged)
        with pytest.raises(kt.InputError, match="m.keras"):
            kt.load_model(path)


def test_saving_through_disk_to_a_relative_path_keeps_the_tokenizers(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_through_disk(model, Path("m.keras"))
    assert_same_model(kt.load_model("m.keras"), model)


def test_a_relative_folder_holds_the_whole_model(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("folder", zipped=False)
    assert_same_model(kt.load_model("folder"), model)
    shutil.rmtree("folder/assets")
    with pytest.raises(kt.InputError, match="no `assets` folder with the vocabulary"):
        kt.load_model("folder")


@pytest.mark.parametrize(
    ("config", "words"),
    [("[" * 200_000, "nested too deeply"), ('{"class', "JSON is damaged"), ("{}", "Cannot load")],
    ids=["deep", "cut", "empty"],
)
def test_a_damaged_config_is_named(model, tmp_path, config, words):
    model.save(tmp_path, zipped=False)
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(kt.InputError, match=words):
        kt.load_model(tmp_path)
