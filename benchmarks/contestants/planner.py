"""Chooses what all trainers get: a preset's shape and recipe, and a few real batches."""

import dataclasses
import itertools
import pickle
from pathlib import Path

import keras_transformer as kt


class Planner:
    def __init__(self, files: list[Path]) -> None:
        self._pairs = kt.read_pairs(*files)

    def plan(self, path: Path, preset: str, batch_tokens: int, count: int) -> None:
        # The peers have plain Adam.
        recipe = kt.Recipe.preset(preset, accumulation=1, algorithm="adam", weight_decay=0)
        texts = itertools.chain.from_iterable(self._pairs)
        tokenizer = kt.Tokenizer.train(texts, recipe.vocab_size)
        dataset = kt.make_dataset(self._pairs, tokenizer, batch_tokens)
        epoch = sorted(dataset.as_numpy_iterator(), key=lambda batch: batch[1].shape[1])
        job = {
            "config": dataclasses.asdict(kt.TransformerConfig.preset(preset)),
            "recipe": dataclasses.asdict(recipe),
            "vocabulary": tokenizer.proto,
            "vocab_size": tokenizer.vocab_size,
            "batches": [epoch[(2 * at + 1) * len(epoch) // (2 * count)] for at in range(count)],
        }
        (partial := path.with_suffix(".partial")).write_bytes(pickle.dumps(job))
        partial.rename(path)
