"""A run that is small enough to repeat many times."""

import csv
import json

import keras

import keras_transformer as kt
from tests import support

PAIRS, DEV_PAIRS = support.number_pairs(120), support.number_pairs(10, seed=1)
MODEL = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 16, "num_heads": 2, "ff_dim": 16}
MODEL |= {"dropout": 0.2, "use_bias": False, "normalization": "rms"}
RECIPE = {"steps": 30, "vocab_size": 400, "batch_tokens": 48, "warmup_steps": 5}
RECIPE |= {"learning_rate": 0.02, "eval_steps": 10, "checkpoint_steps": 4}
RECIPE |= {"accumulation": 2, "ema_momentum": 0.5, "clip_norm": 1.0}


def train(folder, pairs=PAIRS, model=None, recipe=None, **arguments):
    config = kt.TransformerConfig.preset("tiny", **{**MODEL, **(model or {})})
    return kt.train(pairs, folder, config, kt.Recipe(**RECIPE).replace(**recipe or {}), **arguments)


def command(folder, *flags):
    """The same run for `python -m`, with its files in `folder`."""
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS), "utf-8")
    (folder / "config.json").write_text(json.dumps({"model": MODEL, "recipe": RECIPE}))
    files = ["--pairs", folder / "pairs.tsv", "--config", folder / "config.json"]
    return ["-m", "keras_transformer_command", "train", *files, *flags]


def at_batch(number, action):
    """A callback that calls `action(model)` before that batch of the process's run."""

    class Once(keras.callbacks.Callback):
        seen = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.seen += 1
            if self.seen == number:
                action(self.model)

    return Once()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights(folder):
    return kt.load_model(folder).get_weights()


def log(folder):
    with (folder / "log.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def checkpoint_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.npz"))
