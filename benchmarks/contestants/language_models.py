"""A language model's greedy continuation of one prompt at a time, text to text, in each engine."""

import shutil
from pathlib import Path
from typing import Any

from harness import THREADS


def _tokenizer(name: str) -> Any:
    import transformers

    # As tokenizer.json has it. transformers 5's GPT2Tokenizer leaves out the splitting of digits.
    return transformers.PreTrainedTokenizerFast.from_pretrained(name)


class Converter:
    def __init__(self, name: str) -> None:
        self._name = name

    def make(self, form: str, path: Path, *settings: Any) -> None:
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        getattr(self, form)(partial, *settings)
        partial.rename(path)

    def export(self, folder: Path, tokens: int, quantization: str | None) -> None:
        import keras_transformer as kt

        model = kt.import_pretrained(self._name, special_tokens=True)  # Prompts spell out turns.
        kt.export(model, folder, signatures=[], max_length=tokens, quantization=quantization)

    def ctranslate2(self, folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(self._name).convert(str(folder), quantization="float32")


class Export:
    def __init__(self, path: Path) -> None:
        import keras_transformer as kt

        self._exported = kt.ExportedModel(path)

    def write(self, prompts: list[str]) -> list[str]:
        return [self._exported(text=[prompt])["text"][0].decode() for prompt in prompts]


class Transformers:
    def __init__(self, name: str, tokens: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        self._tokenizer, self._tokens = _tokenizer(name), tokens
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def write(self, prompts: list[str]) -> list[str]:
        return [self._write(self._tokenizer(prompt, return_tensors="pt")) for prompt in prompts]

    def _write(self, prompt: Any) -> str:
        ids, mask = prompt.input_ids, prompt.attention_mask
        found = self._model.generate(
            ids, attention_mask=mask, max_new_tokens=self._tokens, do_sample=False
        )
        return self._tokenizer.decode(found[0, ids.shape[1] :], skip_special_tokens=True)


class CTranslate2:
    def __init__(self, name: str, tokens: int, folder: Path, kind: str) -> None:
        import ctranslate2

        self._tokenizer, self._tokens = _tokenizer(name), tokens
        self._engine = ctranslate2.Generator(str(folder), compute_type=kind, intra_threads=THREADS)

    def write(self, prompts: list[str]) -> list[str]:
        return [self._write(prompt) for prompt in prompts]

    def _write(self, prompt: str) -> str:
        tokens = self._tokenizer.convert_ids_to_tokens(self._tokenizer.encode(prompt))
        (found,) = self._engine.generate_batch(
            [tokens], max_length=self._tokens, include_prompt_in_result=False
        )
        return self._tokenizer.decode(found.sequences_ids[0], skip_special_tokens=True)
