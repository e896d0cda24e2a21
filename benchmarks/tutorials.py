"""Times search on one model in the tutorials' layouts, beside the tutorials' own decoding loop.

The model has the size of TensorFlow's tutorial and random weights, the same in every layout. Each
sentence is 20 tokens in and 20 out. All run in one process and take turns.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import bench, positive, print_table, progress, ratios, spread

import keras_transformer as kt

VOCAB, WIDTH, HEADS, HIDDEN, LENGTH = 8000, 128, 8, 512, 20
PAD, START, END = 0, 2, 3
BATCH, ONE_BY_ONE = 64, 2  # Sentences in a round.


class Stack(keras.Layer):
    def __init__(self, kind: type, depth: int) -> None:
        super().__init__()
        self.embedding = kt.PositionalEmbedding(VOCAB, WIDTH)
        self.blocks = [kind(HEADS, HIDDEN) for _ in range(depth)]

    def call(self, x: Any, context: Any = None) -> Any:
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x) if context is None else block(x, context)
        return x


class Transformer(keras.Model):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.encoder, self.decoder = Stack(kt.EncoderBlock, depth), Stack(kt.DecoderBlock, depth)
        self.head = keras.layers.Dense(VOCAB)

    def call(self, inputs: Any) -> Any:
        context, x = inputs
        return self.head(self.decoder(x, self.encoder(context)))


def layouts(depth: int) -> dict[str, keras.Model]:
    """The same layers in each. A stack's `call`, run directly, leaves its layers in the graph."""
    whole = Transformer(depth)

    def flat() -> keras.Model:
        source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
        hidden = whole.decoder.call(target, whole.encoder.call(source))
        return keras.Model([source, target], whole.head(hidden))

    def nested(length: int | None) -> keras.Model:
        source, target = (keras.Input((length,), dtype="int64") for _ in range(2))
        memory = keras.Input((length, WIDTH))
        encoder = keras.Model(source, whole.encoder.call(source))
        logits = whole.head(whole.decoder.call(target, memory))
        decoder = keras.Model([target, memory], keras.layers.Activation("softmax")(logits))
        return keras.Model([source, target], decoder([target, encoder(source)]))

    return {
        "flat": flat(),
        "nested, softmax": nested(None),
        "nested, softmax, fixed length": nested(LENGTH),
        "subclassed": whole,
    }


def tutorial_loop(model: Callable[[Any], Any], sources: np.ndarray) -> np.ndarray:
    """Greedy, a sentence at a time, with a pass of the whole model for each token."""
    outputs = []
    for source in sources:
        target = [START]
        for _ in range(LENGTH):
            scores = model((source[None], np.array([target], "int32")))[0, -1].numpy()
            scores[[PAD, END]] = -np.inf  # As search is told below, so that the lengths are equal.
            target.append(scores.argmax())
        outputs.append(target[1:])
    return np.array(outputs)


def search(model: kt.Seq2Seq, beam_size: int, batch_size: int, sources: np.ndarray) -> np.ndarray:
    options = {"beam_size": beam_size, "max_length": LENGTH, "banned_tokens": [END]}
    batches = np.split(sources, len(sources) // batch_size)
    return np.concatenate([model.generate(batch, **options).tokens[:, 0] for batch in batches])


def compare(title: str, ways: dict[str, Any], sources: np.ndarray, rounds: int, clock: Any) -> None:
    """The first way is the baseline. The first round, which traces, only compares the outputs."""
    progress(title)
    outputs = {name: decode(sources) for name, decode in ways.items()}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, decode in ways.items():
            began = clock()
            decode(sources)
            times[name].append((clock() - began) * 1000 / len(sources))
    first = next(iter(ways))
    rows = [
        {
            "Decoder": name,
            "ms a sentence": spread(times[name], ",.1f"),
            "Time over flat": spread(ratios(times[name], times[first]), ".2f"),
            "Same output": f"{(outputs[name] == outputs[first]).all(axis=1).mean():.0%}",
        }
        for name in ways
    ]
    print_table(title, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--layers", type=positive, default=4, help="blocks in each stack")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    warnings.filterwarnings("ignore", module="keras")
    warnings.simplefilter("error", kt.DecodingWarning)
    keras.utils.set_random_seed(0)
    sources = np.random.default_rng(0).integers(4, VOCAB, (BATCH, LENGTH), "int32")
    plain = layouts(arguments.layers)
    models = {name: kt.Seq2Seq.from_model(model) for name, model in plain.items()}

    def searches(beam_size: int, batch_size: int) -> dict[str, Any]:
        return {k: functools.partial(search, x, beam_size, batch_size) for k, x in models.items()}

    pair = (tf.TensorSpec([1, None], tf.int32),) * 2
    traced = tf.function(plain["subclassed"], input_signature=[pair], autograph=False)
    loops = {
        "the tutorials' loop, eager": functools.partial(tutorial_loop, plain["subclassed"]),
        "the same, model in tf.function": functools.partial(tutorial_loop, traced),
    }
    few, rounds = sources[:ONE_BY_ONE], arguments.rounds
    compare("Greedy, one sentence at a time", searches(1, 1) | loops, few, rounds, clock)
    compare(f"Beam of 4, batches of {BATCH}", searches(4, BATCH), sources, rounds, clock)


if __name__ == "__main__":
    with bench(None):
        main()
