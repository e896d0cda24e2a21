"""Random models of one shape on random ids: ours under JAX, and PyTorch's and transformers'.

Each imports its libraries as it is made, since a process should hold only one framework.
"""

import itertools
from typing import Any

import numpy as np

_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_FIRST_ORDINARY_ID = 4
BEAM = 4


def _ids(job: dict[str, Any], rows: int, length: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.integers(_FIRST_ORDINARY_ID, job["vocab_size"], (rows, length), "int32")


class Ours:
    def __init__(self, preset: str, vocab_size: int) -> None:
        import jax

        import keras_transformer as kt

        rng = np.random.default_rng(0)
        words = ["".join(word) for word in rng.choice(list(_LETTERS), (4 * vocab_size, 6))]
        tokenizer = kt.Tokenizer.train(words, vocab_size)
        self._config = kt.TransformerConfig.preset(preset)
        self._recipe = kt.Recipe.preset(preset, accumulation=1, algorithm="adam", weight_decay=0)
        self._model = kt.build_transformer(self._config, tokenizer)
        self._model.compile(self._recipe.optimizer())
        self._job = {
            "config": vars(self._config),
            "recipe": vars(self._recipe),
            "vocab_size": tokenizer.vocab_size,
            "device": jax.devices()[0].device_kind,
        }

    def job(self) -> dict[str, Any]:
        return self._job

    def train(self, rows: int, length: int, steps: int) -> float:
        ids = _ids(self._job, rows, length)
        batches = (({"source": ids, "target": ids}, ids) for _ in itertools.count())
        history = self._model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)
        return history.history["loss"][-1]

    def search(self, rows: int, length: int) -> None:
        ids = _ids(self._job, rows, length)
        self._model.generate(ids, beam_size=BEAM, min_length=length, max_length=length)


class Peers:
    def __init__(self, job: dict[str, Any]) -> None:
        import torch

        from contestants.torch_trainer import Trainer

        torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
        torch.set_float32_matmul_precision("high")  # TensorFloat-32, as JAX uses by default.
        self._job, self._tensor = job, torch.tensor
        self._trainer, self._bart = Trainer({**job, "batches": []}), _bart(job)

    def train(self, rows: int, length: int, steps: int) -> float:
        ids = _ids(self._job, rows, length)
        losses = [self._trainer.step(*[self._tensor(ids).long()] * 3) for _ in range(steps)]
        return losses[-1]

    def search(self, rows: int, length: int) -> None:
        ids = self._tensor(_ids(self._job, rows, length)).long()
        self._bart.generate(ids, num_beams=BEAM, min_new_tokens=length, max_new_tokens=length).cpu()


def _bart(job: dict[str, Any]) -> Any:
    import transformers

    ours = job["config"]
    sides = {
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {
            "layers": ours[f"{side}_layers"],
            "attention_heads": ours["num_heads"],
            "ffn_dim": ours["ff_dim"],
        }.items()
    }
    config = transformers.BartConfig(
        vocab_size=job["vocab_size"], d_model=ours["d_model"], activation_function="relu", **sides
    )
    return transformers.BartForConditionalGeneration(config).eval()
