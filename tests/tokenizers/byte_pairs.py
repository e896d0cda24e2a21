"""Small byte-level vocabularies, which Hugging Face's `tokenizers` trains and is the oracle for."""

import functools

import tokenizers
from tokenizers import pre_tokenizers, processors

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unused>"]
TEXTS = [
    "The dog's owner said: we'll walk   12345 miles, WON'T we?\n\nYes.\n",
    "def f(x):\n    if x:\n\t\treturn  1 + x  # ====\r\n\r\n  ",
    "Zwölf Boxkämpfer,\u00a0 ² ½ 你好，世界 🙂🙂 aaaaaaa",
    "<|im_start|>user\nHi <|im_end|>\n<|im_start|>assistant\n",
]
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def oracle(kind):
    return tokenizers.Tokenizer.from_str(definition(kind).decode())


@functools.cache
def definition(kind):
    """`"smol"` lacks the bytes that SmolLM2 lacks. `"llama3"` opens a text with id 1."""
    letters = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama3"))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "llama3")]
    if kind == "smol":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
        letters = [x for x in letters if x not in "ĄÀÁ" and not "õ" <= x <= "ÿ"]
    if kind == "llama3":
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(_LLAMA_3), "isolated"))
        opening = processors.TemplateProcessing(
            f"{SPECIAL[1]} $A", special_tokens=[(SPECIAL[1], 1)]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), opening])
    # Learned from unsplit text, so that a cut in the wrong place changes the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=letters, show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS[:3], *_pairs_of_characters()], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(["<a.b>", "<a.b>c"])
    return tokenizer.to_str().encode()


def _pairs_of_characters():
    return [a + b for a in " \n\t1a.'s" for b in " \n\t1a.'s"] * 3
