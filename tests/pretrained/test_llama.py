"""Llama, on tiny random checkpoints; the slow tests compare it with transformers."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import keras_transformer as kt
from keras_transformer.cli.main import main
from tests import reference, support
from tests.pretrained.checkpoints import write_json

pytest.importorskip("tokenizers")

from tests.tokenizers import byte_pairs

VOCAB, WIDTH, HIDDEN = 402, 16, 24
CONFIG = {
    **{"model_type": "llama", "vocab_size": VOCAB, "hidden_size": WIDTH},
    **{"intermediate_size": HIDDEN, "num_hidden_layers": 2, "max_position_embeddings": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2},
}
# With each special token at the start and inside, and with blanks at both ends.
PROMPTS = [byte_pairs.TEXTS[3], "  The dog's \n", "a", "<|endoftext|>x<unused>y<|im_end|>", "1 2"]


def random_tensors():
    shapes = {"embed_tokens": (VOCAB, WIDTH), "norm": (WIDTH,)}
    block = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    block |= {f"self_attn.{x}_proj": (WIDTH // (1 + (x in "kv")), WIDTH) for x in "qkvo"}
    block |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
    block["mlp.down_proj"] = (WIDTH, HIDDEN)
    shapes |= {f"layers.{at}.{name}": x for at in range(2) for name, x in block.items()}
    rng = np.random.default_rng(0)
    return {f"model.{n}.weight": rng.normal(0, 0.7, x).astype("float32") for n, x in shapes.items()}


def write(folder, kind="smol", tensors=None, **changes):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", CONFIG | changes)
    (folder / "tokenizer.json").write_bytes(byte_pairs.definition(kind))
    save_file(tensors or random_tensors(), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Through the command and a file."""
    folder = write(tmp_path_factory.mktemp("llama"))
    assert main(["import", str(folder), "--out", str(folder / "llama.keras")]) == 0
    return kt.load_model(folder / "llama.keras")


def test_a_prompt_is_read_with_no_start_token_and_with_all_of_its_own(model):
    oracle = byte_pairs.oracle("smol")
    prompts = [oracle.encode(prompt).ids for prompt in PROMPTS]
    ids = np.zeros((len(prompts), max(map(len, prompts)) + 3), "int32")
    rows, ends = np.arange(len(prompts)), np.array(list(map(len, prompts)))
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = prompt
    for step in range(3):
        ids[rows, ends + step] = support.numpy(model({"target": ids}))[
            rows, ends + step - 1
        ].argmax(1)
    expected = [row[end : end + 3].tolist() for row, end in zip(ids, ends, strict=True)]
    assert model.translate(PROMPTS, max_length=3) == oracle.decode_batch(expected)
    assert model.generate(prompts[:3], max_length=3).tokens[:, 0].tolist() == expected[:3]
    assert "".join(model.stream(PROMPTS[0], max_length=3)) == oracle.decode(expected[0])


def test_generate_keeps_a_start_token_that_opens_a_prompt(model):
    prompt = [model.start_id, 50, 60]
    found = model.generate([prompt], max_length=1, length_penalty=0)
    logits = support.numpy(model({"target": np.array([prompt])}))
    loss = reference.cross_entropy(found.tokens[:, 0], logits[:, -1:])
    support.assert_close(found.scores, -loss)


def test_score_takes_the_first_token_as_given(model):
    texts = [*PROMPTS[:3], ""]
    per_token, _ = model.score(None, texts)
    for found, text in zip(per_token, texts, strict=True):
        ids = np.array([[*byte_pairs.oracle("smol").encode(text).ids, model.end_id]])
        logits = support.numpy(model({"target": ids}))
        losses = reference.cross_entropy(ids[:, 1:], logits[:, :-1])[0]
        support.assert_close(found, np.pad(-losses, (1, len(found) - ids.size)))


def test_a_byte_that_the_vocabulary_lacks_is_reported(model):
    with pytest.warns(kt.DataWarning, match="not wholly known to the tokenizer: index 1"):
        model.translate(["ab", "a\x04b", "c", "d", "e"], max_length=3)


def test_the_special_ids_and_defaults(model, tmp_path):
    assert (model.pad_id, model.start_id, model.end_id) == (3, 1, 2)
    assert not model.tokenizer.adds_start
    options = model.decoding
    assert (options.beam_size, options.min_length, options.max_source_length) == (1, 0, 128)

    folder = write(tmp_path, "llama3", pad_token_id=0)
    settings = {"eos_token_id": [0, 2], "max_length": 99, "max_new_tokens": 7}
    write_json(folder / "generation_config.json", settings)
    with pytest.raises(kt.InputError, match=r"eos_token_id=\[0, 2\]"):
        kt.import_pretrained(folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
    with pytest.warns(UserWarning, match=r"only <\|im_end\|> ends"):
        other = kt.import_pretrained(folder)
    assert (other.pad_id, other.end_id, other.decoding.max_length) == (0, 2, 7)
    assert other.tokenizer.adds_start


def test_shards_of_bfloat16_with_an_untied_head(tmp_path):
    tensors = random_tensors() | {"lm_head.weight": support.floats(VOCAB, WIDTH)}
    write(tmp_path, tie_word_embeddings=False)
    with pytest.raises(kt.InputError, match=r"lacks lm_head\.weight"):
        kt.import_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    halves = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    shards = {name: f"{at % 2}.safetensors" for at, name in enumerate(halves)}
    for file in set(shards.values()):
        save_file({n: x for n, x in halves.items() if shards[n] == file}, tmp_path / file)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shards})
    head = kt.import_pretrained(tmp_path).get_layer("logits")
    np.testing.assert_array_equal(
        head.get_weights()[0], halves["lm_head.weight"].astype("float32").T
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.*rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.*rope_type='yarn'"),
        ({"rope_scaling": "linear"}, "rope_scaling='linear'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"attention_bias": True}, "mlp_bias=False"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ({"eos_token_id": None}, "has no `eos_token_id`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_weights_are_read(tmp_path, changes, message):
    (write(tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(kt.InputError, match=message):
        kt.import_pretrained(tmp_path)


def test_a_token_that_only_the_tokenizers_config_adds_is_refused(tmp_path):
    added = {"added_tokens_decoder": {"500": {"content": "<new>"}}}
    (write(tmp_path) / "tokenizer_config.json").write_text(json.dumps(added))
    with pytest.raises(kt.InputError, match="adds the token '<new>'"):
        kt.import_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_its_export_answers_as_the_model_does(model, tmp_path):
    exported = kt.ExportedModel(kt.export(model, tmp_path, signatures=["score"], max_length=3))
    assert exported.translate(PROMPTS) == model.translate(PROMPTS, max_length=3)
    scored = exported("score", target=["a", " a"])["score"]
    support.assert_close(scored, model.score(None, ["a", " a"]).per_sentence)
    assert exported(text=["a\x04b", "", " "])["status"].tolist() == [kt.Status.UNKNOWN_TEXT, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("smol", {}),
        (
            "llama3",
            {"tie_word_embeddings": False, "head_dim": 8, "hidden_act": "gelu_pytorch_tanh"}
            | {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
        ),
    ],
)
def test_it_agrees_with_transformers(tmp_path, kind, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG | changes)).eval()
    torch.manual_seed(0)
    for name, tensor in theirs.state_dict().items():
        tensor.normal_(1 if "norm.weight" in name else 0, 0.4)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "tokenizer.json").write_bytes(byte_pairs.definition(kind))
    model, oracle = kt.import_pretrained(tmp_path), byte_pairs.oracle(kind)

    ids = np.random.default_rng(0).integers(0, VOCAB, (2, 100))
    expected = theirs(torch.tensor(ids)).logits.detach().numpy()
    support.assert_close(model({"target": ids}), expected)

    def continuation(prompt):
        ids = torch.tensor([oracle.encode(prompt).ids])
        options = {"attention_mask": torch.ones_like(ids), "suppress_tokens": [model.pad_id]}
        found = theirs.generate(ids, max_new_tokens=8, **options)
        return oracle.decode(found[0, ids.shape[1] :].tolist())

    assert model.translate(PROMPTS, max_length=8) == list(map(continuation, PROMPTS))
