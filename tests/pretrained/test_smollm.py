"""The real SmolLM2, from the hub."""

import numpy as np
import pytest

import keras_transformer as kt
from tests import support

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = [CHAT, "def add(a, b):\n    ", "Steps:\n\n1. Boil 250 ml of water (½ pot) and"]


def test_it_agrees_with_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(NAME)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = kt.import_pretrained(NAME)
    assert model.tokenizer.encode(PROMPTS, special_tokens=True) == tokenizer(PROMPTS).input_ids

    ids = tokenizer("".join(PROMPTS), return_tensors="pt").input_ids
    logits = support.numpy(model({"target": ids.int().numpy()}))
    np.testing.assert_allclose(logits, theirs(ids).logits.detach().numpy(), rtol=0, atol=1e-3)

    def continuation(prompt):
        given = tokenizer(prompt, return_tensors="pt")
        found = theirs.generate(
            given.input_ids, attention_mask=given.attention_mask, max_new_tokens=9
        )
        return tokenizer.decode(found[0, given.input_ids.shape[1] :], skip_special_tokens=True)

    found = model.translate(PROMPTS, max_length=9, special_tokens=True)
    assert found == list(map(continuation, PROMPTS))

    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    assert model.chat(question, max_length=9) == continuation(prompt)
