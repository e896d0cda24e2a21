"""What a run on plain text does otherwise than one on pairs, and the score of its model."""

import math
from typing import Any

from keras_transformer.data.corpus.plain_text import END, PlainText, split
from keras_transformer.data.dataset import by_epoch
from keras_transformer.data.packing import TextBatches
from keras_transformer.errors import InputError, check_positive
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.requests.options import LONGEST, PROMPT_ALLOWANCE
from keras_transformer.tokenizers.sentencepiece import Tokenizer
from keras_transformer.training.preparation import held_to_its_text
from keras_transformer.training.recipe import AUTO, CHOICES, Recipe

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200_000  # Of the characters.
_SHORTEST_TEXT = 200
_VOCABULARY_PASSAGES = 20_000
_SCORED_TOKENS = 1024  # In a batch. Each has a logit for every entry of the vocabulary.


def recipe_for_text(recipe: Recipe) -> Recipe:
    """Smoothed labels would raise the perplexity, and there is no BLEU to pick a model by."""
    fixed = {"label_smoothing": 0.0, "metric": "loss"}
    fixed |= {"separate_vocabularies": False, "source_vocab_kind": None}
    fixed |= {"subword_dropout": 0.0, "clean": False, **dict.fromkeys(CHOICES, False)}
    for name, value in fixed.items():
        if getattr(recipe, name) not in (value, getattr(Recipe, name), AUTO):
            raise InputError(f"`{name}` is a setting for pairs. Leave it out to train on text.")
    return recipe.replace(**fixed)


def recorded_texts(
    text: PlainText, dev_text: PlainText | None
) -> tuple[PlainText, PlainText, dict[str, Any]]:
    """The training and held-out text, and the record of both. By default the end is held out."""
    data: dict[str, Any] = {"dev": None}
    text, data["train"] = _recorded(text, "training files")
    if dev_text is not None:
        dev_text, data["dev"] = _recorded(dev_text, "dev files")
        return text, dev_text, data
    if (size := data["train"]["characters"]) < _SHORTEST_TEXT:
        raise InputError(
            f"The text has {size} characters, too few to hold some out. Give at least "
            f"{_SHORTEST_TEXT}, or --dev-text."
        )
    return *split(text, size - min(int(size * _HELD_OUT_SHARE), _MOST_HELD_OUT)), data


def _recorded(text: PlainText, name: str) -> tuple[PlainText, dict[str, Any]]:
    read, record = held_to_its_text(
        text,
        name,
        "characters",
        lambda passage: ("\0" if passage == END else passage, len(passage)),
    )
    return PlainText(read, name), record


def learn_vocabulary(text: PlainText, recipe: Recipe) -> Tokenizer:
    return Tokenizer.train(
        text,
        recipe.vocab_size,
        kind=recipe.vocab_kind,
        sample_size=_VOCABULARY_PASSAGES,
        seed=recipe.seed,
        keeps_spaces=True,
    )


def row_length(model: Seq2Seq, asked: int) -> int:
    """No longer than a learned position table."""
    check_positive(max_length=asked)
    if asked > LONGEST:
        raise InputError(f"A row has at most {LONGEST:,} tokens. Received: max_length={asked}")
    return min(asked, model.replay.max_target_length or asked)


def decoding_for_rows(length: int) -> DecodingOptions:
    """Greedy, with a prompt that leaves room for its continuation among the trained positions."""
    prompt = max(length - PROMPT_ALLOWANCE, math.ceil(length / 2))
    return DecodingOptions(beam_size=1, max_source_length=prompt)


def perplexity(model: Seq2Seq, text: PlainText, length: int) -> dict[str, float]:
    """As a run measures it on held-out text, in rows of `length` tokens. Compiles the model."""
    if not model.replay.decoder_only or model.tokenizer is None:
        raise InputError("--text scores a language model. For a translator, give pairs.")
    length = row_length(model, length)
    batches = TextBatches(text, model.tokenizer, _SCORED_TOKENS, length)
    model.compile(None)
    scores = model.evaluate(by_epoch(batches, shuffle=False), verbose=0, return_dict=True)
    store = batches.store
    return {
        "perplexity": scores["perplexity"],
        "bits_per_byte": math.log2(scores["perplexity"]) * store.tokens / store.text_bytes,
        "tokens": store.tokens,
        "row_length": length,
    }
