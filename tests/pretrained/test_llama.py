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
TYPED = {"max_length": 3, "special_tokens": True}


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


def as_text(kind, text):
    oracle = byte_pairs.oracle(kind)
    oracle.encode_special_tokens = True
    return oracle.encode(text, add_special_tokens=False).ids


def read(model, text, **options):
    """The ids of a prompt, less any start token that the search puts before it."""
    translator = model.translator
    ((ids, _),) = translator.source_ids([text], translator.options(options))
    return ids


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
    assert model.translate(PROMPTS, **TYPED) == support.whole(oracle.decode_batch(expected))
    assert model.generate(prompts[:3], max_length=3).tokens[:, 0].tolist() == expected[:3]
    assert ["".join(model.stream(PROMPTS[0], **TYPED))] == support.whole(
        [oracle.decode(expected[0])]
    )


def test_a_typed_special_token_is_text_unless_the_caller_says_otherwise(model):
    for prompt in PROMPTS:
        assert read(model, prompt) == as_text("smol", prompt)
        typed = byte_pairs.oracle("smol").encode(prompt).ids
        assert read(model, prompt, special_tokens=True) == typed
    assert model.tokenizer.encode(PROMPTS) == [as_text("smol", prompt) for prompt in PROMPTS]


def test_the_command_takes_special_tokens_too(tmp_path, capsys):
    (tmp_path / "in.txt").write_text(prompt := PROMPTS[3])
    file, flag = str(tmp_path / "m.keras"), ["--special-tokens"]
    assert main(["import", str(write(tmp_path)), "--out", file, *flag]) == 0
    model = kt.load_model(file)
    assert read(model, prompt) == byte_pairs.oracle("smol").encode(prompt).ids
    capsys.readouterr()
    command = ["translate", file, "--input", str(tmp_path / "in.txt"), "--max-length=3", "--jsonl"]
    assert main([*command, "--no-special-tokens"]) == 0
    ((expected,),) = model.translate_n_best([prompt], max_length=3, special_tokens=False)
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(expected.score, abs=1e-3)


def test_a_prompt_that_opens_with_the_start_token_gets_only_one(tmp_path):
    model = kt.import_pretrained(write(tmp_path, "llama3"))
    assert read(model, "<|im_start|>a dog", special_tokens=True) == as_text("llama3", "a dog")


def test_a_training_text_can_spell_out_turns(model, tmp_path):
    (tmp_path / "chat.txt").write_text("a<|im_start|>b")
    _, labels = next(iter(kt.make_dataset(kt.read_text(tmp_path / "chat.txt"), model.tokenizer)))
    assert model.tokenizer.id_of("<|im_start|>") in support.numpy(labels)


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
        ids = np.array([[*as_text("smol", text), model.end_id]])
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
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
    other = kt.import_pretrained(folder)
    assert (other.end_id, other.decoding.end_tokens, other.decoding.max_length) == (2, (0,), 7)
    assert other.pad_id not in (0, 1, 2)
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
    exported = kt.ExportedModel(kt.export(model, tmp_path, signatures=["score"], **TYPED))
    assert exported.translate(PROMPTS) == model.translate(PROMPTS, **TYPED)
    scored = exported("score", target=["a", " a"])["score"]
    support.assert_close(scored, model.score(None, ["a", " a"]).per_sentence)
    assert exported(text=["a\x04b", "", " "])["status"].tolist() == [kt.Status.UNKNOWN_TEXT, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "beams", "changes"),
    [
        ("smol", 1, {}),
        (
            "llama3",
            3,
            {"tie_word_embeddings": False, "head_dim": 8, "hidden_act": "gelu_pytorch_tanh"}
            | {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
        ),
    ],
)
def test_it_agrees_with_transformers(tmp_path, kind, beams, changes):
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

    def continuation(prompt, **options):
        ids = torch.tensor([oracle.encode(prompt).ids])
        options |= {"attention_mask": torch.ones_like(ids), "suppress_tokens": [model.pad_id]}
        return theirs.generate(ids, max_new_tokens=8, **options)[0, ids.shape[1] :].tolist()

    greedy = list(map(continuation, PROMPTS))
    typed = TYPED | {"max_length": 8}
    assert model.translate(PROMPTS, **typed) == support.whole(oracle.decode_batch(greedy))

    # Prompts of the model's favourite tokens, so that the penalty matters from the first step.
    prompts = [prompt + oracle.decode(ids) for prompt, ids in zip(PROMPTS, greedy, strict=True)]
    prompts = [x for x in prompts + PROMPTS if model.pad_id not in oracle.encode(x).ids]
    ends = [2, greedy[0][3], greedy[2][1]]
    settings = {"repetition_penalty": 1.3, "eos_token_id": ends, "num_beams": beams}
    write_json(tmp_path / "generation_config.json", settings)
    model = kt.import_pretrained(tmp_path)
    found = model.generate([oracle.encode(x).ids for x in prompts], max_length=8).tokens
    expected = [continuation(prompt, **settings) for prompt in prompts]
    assert [row[row != model.pad_id].tolist() for row in found[:, 0]] == expected
    assert any(row[-1] in ends[1:] for row in expected)
