"""The same model from PyTorch's nn.Transformer, with fused Adam and no metrics."""

from typing import Any

import torch
from harness import THREADS
from torch import nn

_POSITIONS = 512


class Model(nn.Module):
    def __init__(self, config: dict[str, Any], vocab_size: int) -> None:
        super().__init__()
        width = config["d_model"]
        self.table = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.table.weight, std=width**-0.5)
        angles = torch.arange(_POSITIONS)[:, None] * 1e4 ** (-torch.arange(0, width, 2) / width)
        self.positions = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        self.dropout = nn.Dropout(config["dropout"])
        self.stacks = _stacks(config)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        padding = source == 0
        # Padding ends a target, so the causal mask hides it, and the fast kernel stays in use.
        hidden = self.stacks(
            self._embed(source),
            self._embed(target),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1]),
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return nn.functional.linear(hidden, self.table.weight)

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        vectors = self.table(ids) * self.table.embedding_dim**0.5
        return self.dropout(vectors + self.positions[: ids.shape[1]])


def _stacks(config: dict[str, Any]) -> nn.Transformer:
    names = ("d_model", "num_heads", "encoder_layers", "decoder_layers", "ff_dim", "dropout")
    stacks = nn.Transformer(
        *(config[name] for name in names), batch_first=True, norm_first=config["norm_first"]
    )
    if not config["norm_first"]:
        stacks.encoder.norm = stacks.decoder.norm = None
    # Its one rate also drops attention weights and hidden units, which our presets do not.
    for layer in (*stacks.encoder.layers, *stacks.decoder.layers):
        layer.dropout = nn.Identity()
    for module in stacks.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    return stacks


class Trainer:
    def __init__(self, job: dict[str, Any]) -> None:
        torch.set_num_threads(THREADS)
        recipe = job["recipe"]
        self._model = Model(job["config"], job["vocab_size"])
        rate = recipe["learning_rate"] / recipe["warmup_steps"]
        self._adam = torch.optim.Adam(self._model.parameters(), rate, (0.9, 0.98), 1e-9, fused=True)
        self._loss = nn.CrossEntropyLoss(ignore_index=0, label_smoothing=recipe["label_smoothing"])
        self._batches = [
            [torch.tensor(ids).long() for ids in (inputs["source"], inputs["target"], labels)]
            for inputs, labels in job["batches"]
        ]

    def first_step(self) -> float:
        return self.step(*self._batches[0])

    def train(self, passes: int) -> float:
        losses = [self.step(*batch) for batch in self._batches * passes]
        return sum(losses) / len(losses)

    def step(self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> float:
        loss = self._loss(self._model(source, target).flatten(0, 1), labels.flatten())
        loss.backward()
        self._adam.step()
        self._adam.zero_grad()
        return loss.item()
