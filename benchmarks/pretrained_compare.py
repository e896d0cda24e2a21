"""Compares an imported model, and its export, with a record from `pretrained_oracle.py`."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import sacrebleu

import keras_transformer as kt
from keras_transformer.tokenizers.base import frame_sources

SHOWN = 10


def report(what: str, inputs: list[str], ours: list, theirs: list) -> None:
    different = [at for at in range(len(inputs)) if ours[at] != theirs[at]]
    print(f"{what}: {len(inputs) - len(different)} of {len(inputs)} equal", flush=True)
    for at in different[:SHOWN]:
        print(f"  {at + 1}: {inputs[at]!r:.200}\n    ours   {ours[at]}\n    theirs {theirs[at]}")


def compare_ids(model: kt.Seq2Seq, lines: list[str], theirs: list[list[int]]) -> None:
    tokenizer = model.source_tokenizer
    report("token ids in Python", lines, frame_sources(tokenizer, lines), theirs)
    rows = tokenizer.to_graph().encode(lines).to_list()
    framed = [[*tokenizer.source_start, *row, tokenizer.end_id] for row in rows]
    report("token ids in the graph", lines, framed, theirs)


def compare_logits(model: kt.Seq2Seq, batch: dict[str, np.ndarray]) -> None:
    ours = np.asarray(model({name: batch[name].astype("int32") for name in ("source", "target")}))
    gap = np.abs(ours - batch["logits"])[batch["real"]].max()
    print(f"logits of a padded batch: largest difference {gap:.1e}", flush=True)


def served(model: kt.Seq2Seq, texts: list[str], beam_size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        version = kt.export(model, folder, signatures=[], beam_size=beam_size)
        return kt.ExportedModel(version).translate(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the imported .keras file")
    parser.add_argument("record", type=Path, help="the folder that pretrained_oracle.py wrote")
    parser.add_argument("--references", type=Path, help="the source's translations, for BLEU")
    arguments = parser.parse_args()
    model = kt.load_model(arguments.model)
    record = json.loads((arguments.record / "record.json").read_text())
    compare_ids(model, record["lines"], record["ids"])
    compare_logits(model, dict(np.load(arguments.record / "logits.npz")))
    for beam_size, theirs in record["outputs"].items():
        ours = served(model, record["texts"], int(beam_size))
        report(f"the export's text at beam {beam_size}", record["texts"], ours, theirs)
        if arguments.references:
            references = arguments.references.read_text("utf-8").split("\n")[: len(ours)]
            for name, outputs in {"ours": ours, "theirs": theirs}.items():
                print(f"  BLEU, {name}: {sacrebleu.corpus_bleu(outputs, [references]).score:.2f}")


if __name__ == "__main__":
    main()
