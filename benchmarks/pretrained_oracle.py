"""Records what transformers makes of a text file, for `pretrained_compare.py` to compare with."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

BATCH_SIZE = 32
LOGIT_ROWS, LOGIT_COLUMNS = 8, 48
FALLBACK_MAX_LENGTH = 256  # In place of transformers' 20, where the checkpoint names none.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a name on the hub, or a folder")
    parser.add_argument("source", type=Path, help="sentences, one a line")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the record")
    parser.add_argument("--prefix", default="")
    parser.add_argument("--count", type=int, default=500, help="texts to generate from")
    parser.add_argument("--join", type=int, default=1, help="consecutive lines in each text")
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    return parser.parse_args()


def padded(tokenizer: Any, texts: list[str], limit: int) -> Any:
    return tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")


def logits(model: Any, tokenizer: Any, texts: list[str]) -> dict[str, np.ndarray]:
    """One batch with padding on both sides; each text's target is its neighbour."""
    source = padded(tokenizer, texts, 512)
    labels = padded(tokenizer, texts[1:] + texts[:1], LOGIT_COLUMNS)
    target = model.prepare_decoder_input_ids_from_labels(labels.input_ids)
    return {
        "source": source.input_ids.numpy(),
        "target": target.numpy(),
        "real": labels.attention_mask.bool().numpy(),
        "logits": model(**source, decoder_input_ids=target).logits.numpy(),
    }


def generate(model: Any, tokenizer: Any, texts: list[str], beams: int) -> list[str]:
    limit = getattr(model.config, "max_position_embeddings", 512)
    max_length = model.generation_config.max_length or FALLBACK_MAX_LENGTH
    order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
    outputs: dict[int, str] = {}
    for start in range(0, len(order), BATCH_SIZE):
        batch = order[start : start + BATCH_SIZE]
        source = padded(tokenizer, [texts[at] for at in batch], limit)
        ids = model.generate(**source, num_beams=beams, max_length=max_length)
        outputs.update(zip(batch, tokenizer.decode(ids, skip_special_tokens=True), strict=True))
    return [outputs[at] for at in range(len(texts))]


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.checkpoint)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(arguments.checkpoint).float()
    lines = [line.strip() for line in arguments.source.read_text("utf-8").strip().split("\n")]
    starts = range(0, arguments.count * arguments.join, arguments.join)
    texts = [" ".join(lines[start : start + arguments.join]) for start in starts]
    full_lines, full_texts = ([arguments.prefix + x for x in xs] for xs in (lines, texts))
    record = {
        "transformers": transformers.__version__,
        "lines": lines,
        "ids": tokenizer(full_lines).input_ids,
        "texts": texts,
        "outputs": {n: generate(model, tokenizer, full_texts, n) for n in arguments.beams},
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "record.json").write_text(json.dumps(record))
    np.savez(arguments.out / "logits.npz", **logits(model, tokenizer, full_lines[:LOGIT_ROWS]))


if __name__ == "__main__":
    main()
