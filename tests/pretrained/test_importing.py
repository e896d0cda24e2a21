"""What an import accepts and refuses. `test_oracle.py` shows that its numbers are right."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import keras_transformer as kt
from keras_transformer.cli.main import main
from tests import support
from tests.pretrained import checkpoints
from tests.pretrained.checkpoints import POSITIONS, VOCAB, WIDTH

QUERY = "encoder.block.0.layer.0.SelfAttention.q.weight"


def imported(folder, family, tensors=None, **changes):
    return kt.import_pretrained(checkpoints.write(folder, family, tensors, **changes))


def layer_names(model):
    return {layer.name for layer in model.layers}


@pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")
@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        ("t5", "translate: "),
        ("marian", ">>deu<<"),
        pytest.param("bart", None, marks=pytest.mark.slow),
    ],
)
def test_the_command_writes_a_model_that_reloads_whole(tmp_path, family, prefix):
    folder = checkpoints.write(tmp_path / family, family, max_length=5, forced_bos_token_id=7)
    flags = ["--prefix", prefix] if prefix else []
    assert main(["import", str(folder), "--out", str(tmp_path / "new/m.keras"), *flags]) == 0
    model = kt.load_model(tmp_path / "new/m.keras")

    reader = model.source_tokenizer
    assert list(reader.source_start) == (reader.encode([prefix])[0] if prefix else [0])
    assert model.tokenizer.target_start == (7,)
    assert model.tokenizer.decode(model.tokenizer.encode(["Ein Hund"])) == ["Ein Hund"]
    assert model.end_id not in reader.encode(["a</s>"])[0]
    if family == "bart":
        assert model.end_id in reader.encode(["a</s>"], special_tokens=True)[0]
    else:
        with pytest.raises(kt.InputError, match="cannot read `special_tokens`"):
            model.translate(["a"], special_tokens=True)
    assert model.decoding.max_length == 4
    assert model.replay.verdict == (True, True)


def test_the_command_checks_its_output_path_first(tmp_path, capsys):
    assert main(["import", str(tmp_path), "--out", str(tmp_path / "m.h5")]) == 1
    assert "must name a `.keras` file" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_shards_are_read_exactly(tmp_path, dtype):
    tensors = {name: x.astype(dtype) for name, x in checkpoints.random_tensors("t5").items()}
    checkpoints.write(tmp_path, "t5").joinpath("model.safetensors").unlink()
    shards = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: x for n, x in tensors.items() if shards[n] == shard}, tmp_path / shard)
    checkpoints.write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shards})

    kernel = kt.import_pretrained(tmp_path).get_layer("encoder_0").self_attention.query_dense.kernel
    assert kernel.dtype == "float32"
    np.testing.assert_array_equal(kernel.numpy(), tensors[QUERY].T.astype("float32"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, f"lacks {QUERY}"),
        ({"shared.weight": None}, "lacks decoder.embed_tokens.weight"),
        ({"adapter.weight": np.ones(2, "float32")}, "no place for adapter.weight"),
        ({QUERY: np.ones((WIDTH, 3), "float32")}, rf"{QUERY} has shape \(16, 3\), not \(16, 16\)"),
        ({QUERY: np.ones((WIDTH, WIDTH), "int8")}, f"{QUERY} is I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, changes, message):
    tensors = {**checkpoints.random_tensors("t5"), **changes}
    with pytest.raises(kt.InputError, match=message):
        imported(tmp_path, "t5", {name: x for name, x in tensors.items() if x is not None})


def test_copies_of_a_table_share_a_layer_and_a_different_one_does_not(tmp_path):
    tensors = checkpoints.random_tensors("t5")
    table = tensors["shared.weight"]
    tensors |= {"encoder.embed_tokens.weight": table, "decoder.embed_tokens.weight": table}
    tied = imported(tmp_path, "t5", {**tensors, "lm_head.weight": table})
    untied = imported(tmp_path, "t5", {**tensors, "lm_head.weight": table + 1})
    assert not layer_names(tied) & {"source_embedding", "logits"}
    assert untied.count_params() - tied.count_params() == VOCAB * WIDTH


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("marian", {}),
        ("marian", {"share_encoder_decoder_embeddings": False}),
        ("bart", {}),
        ("t5", {"tie_word_embeddings": True}),
    ],
)
def test_a_stale_output_table_of_a_tied_model_is_left_out(tmp_path, family, config):
    if family == "bart":
        pytest.importorskip("keras_nlp", exc_type=ImportError)
    tensors = checkpoints.random_tensors(family)
    if "share_encoder_decoder_embeddings" in config:
        table = tensors.pop("model.shared.weight")
        tensors["model.encoder.embed_tokens.weight"] = table + 1
        tensors["model.decoder.embed_tokens.weight"] = table
    clean = imported(tmp_path, family, tensors, **config)
    tensors["lm_head.weight"] = support.floats(VOCAB, WIDTH)
    with pytest.warns(UserWarning, match="lm_head.weight is left out"):
        stale = imported(tmp_path, family, tensors, **config)
    assert layer_names(stale) == layer_names(clean)
    support.assert_same_weights(stale.get_weights(), clean.get_weights())


def test_an_untied_model_needs_its_output_table(tmp_path):
    with pytest.raises(kt.InputError, match=r"lacks lm_head\.weight"):
        imported(tmp_path, "t5", tie_word_embeddings=False)


def test_a_model_saved_without_its_output_layer_has_shorter_names(tmp_path):
    tensors = checkpoints.random_tensors("marian")
    bare = {n.removeprefix("model."): x for n, x in tensors.items() if n.startswith("model.")}
    model = imported(tmp_path, "marian", bare, architectures=["MarianModel"])
    assert model.count_params() == sum(tensor.size for tensor in bare.values())


def test_marians_stored_positions_must_be_the_fixed_table(tmp_path):
    angles = np.arange(POSITIONS)[:, None] / 10_000 ** (np.arange(0, WIDTH, 2) / WIDTH)
    table = np.hstack([np.sin(angles), np.cos(angles)]).astype("float16")
    name, tensors = "model.encoder.embed_positions.weight", checkpoints.random_tensors("marian")
    imported(tmp_path, "marian", {**tensors, name: table})
    with pytest.raises(kt.InputError, match=f"no place for {name}"):
        imported(tmp_path, "marian", {**tensors, name: table[::-1].copy()})


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("t5", "model_type", "pegasus"),
        ("t5", "model_type", json.loads("[" * 500 + "]" * 500)),
        ("t5", "feed_forward_proj", "gated-mish"),
        ("t5", "dense_act_fn", "gelu"),
        ("t5", "quantization_config", {"bits": 4}),
        ("t5", "auto_map", {"AutoModel": "custom.Model"}),
        ("bart", "architectures", ["BartForSequenceClassification"]),
        ("bart", "normalize_before", True),
        ("marian", "activation_function", "mish"),
        ("marian", "static_position_embeddings", False),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, family, name, value):
    with pytest.raises(kt.InputError, match=f"config.json sets {name}="):
        imported(tmp_path, family, **{name: value})


ADDED = {"added_tokens_decoder": {"99": {"content": "<new>", "special": True}}}
DEEP = "[" * 100_000
OUTSIDE = {"weight_map": {QUERY: "../model.safetensors"}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": "[1"}, "not a JSON object"),
        ({"config.json": '{"model_type": "t5"}'}, "has no `eos_token_id`"),
        ({"config.json": DEEP}, "config.json is nested too deeply"),
        ({"tokenizer.json": DEEP}, "tokenizer.json is nested too deeply"),
        ({"spiece.model": None}, "has no spiece.model"),
        ({"spiece.model": "text"}, "not a SentencePiece model"),
        ({"tokenizer_config.json": json.dumps(ADDED)}, "added tokens, such as '<new>'"),
        ({"added_tokens.json": '{"<extra_id_0>": 98, "word": 99}'}, "such as 'word'"),
        ({"model.safetensors": None}, "has no weights"),
        ({"model.safetensors": "cut short"}, "is damaged"),
        ({"model.safetensors": None, "pytorch_model.bin": ""}, "pip install torch"),
        (
            {"model.safetensors": None, "model.safetensors.index.json": json.dumps(OUTSIDE)},
            "beside their index",
        ),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, monkeypatch, files, message):
    checkpoints.write(tmp_path, "t5")
    for name, text in files.items():
        (tmp_path / name).unlink() if text is None else (tmp_path / name).write_text(text)
    if "pytorch_model.bin" in files:
        monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(kt.InputError, match=message):
        kt.import_pretrained(tmp_path)


def test_a_path_that_does_not_exist_is_not_sent_to_the_hub(tmp_path):
    with pytest.raises(kt.InputError, match="neither a folder nor a hub name"):
        kt.import_pretrained(str(tmp_path / "absent"))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(kt.InputError, match=r"pip install .*\[pretrained\]"):
        imported(tmp_path, "t5")


@pytest.mark.parametrize(
    ("family", "message"), [("marian", "tags: >>deu<<, >>nld<<"), ("bart", "leave the prefix out")]
)
def test_a_prefix_that_the_model_cannot_know_is_refused(tmp_path, family, message):
    with pytest.raises(kt.InputError, match=message):
        kt.import_pretrained(checkpoints.write(tmp_path, family), prefix=">>fra<<")
