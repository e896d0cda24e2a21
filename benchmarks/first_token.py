"""The wait for a language model's first token, in forward passes over the same prompts.

The model has random weights and the shape of SmolLM2-135M. A forward pass is the whole model,
compiled, with logits for every position.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from harness import bench, positive, print_table, progress, ratios, spread, versions
from keras import ops

import keras_transformer as kt
from keras_transformer.backend.loops import compile_inference
from keras_transformer.decoding.replay.replay import Replay

VOCAB, WIDTH = 49_152, 576
BLOCK: dict[str, Any] = {
    "num_heads": 9,
    "num_key_value_heads": 3,
    "ff_dim": 1536,
    "norm_first": True,
    "normalization": "rms",
    "activation": "swiglu",
    "rotary_base": 100_000.0,
    "use_bias": False,
}


def build(layers: int) -> kt.Seq2Seq:
    target, embed = (
        keras.Input((None,), dtype="int32", name="target"),
        kt.TokenEmbedding(VOCAB, WIDTH),
    )
    x = embed(target)
    for _ in range(layers):
        x = kt.DecoderBlock(**BLOCK)(x)
    return kt.Seq2Seq({"target": target}, embed(kt.RMSNormalization()(x), reverse=True))


def seconds(call: Callable[[], Any], clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=positive, default=30)
    parser.add_argument("--tokens", type=positive, default=200, help="of the longest prompt")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    model, rng = build(arguments.layers), np.random.default_rng(0)
    forward = compile_inference(lambda ids: model({"target": ids}), model)

    def row(name: str, shares: list[float], beam_size: int, rounds: int) -> dict[str, str]:
        progress(name)
        prompts = [rng.integers(4, VOCAB, int(arguments.tokens * share)) for share in shares]
        ids = ops.convert_to_tensor(keras.utils.pad_sequences(prompts, padding="post"))
        calls = [
            lambda: model.generate(prompts, beam_size=beam_size, max_length=1),
            lambda: ops.convert_to_numpy(forward(ids)[:, -1]),
        ]
        times = [[seconds(call, clock) for call in calls] for _ in range(rounds + 1)]
        first, whole = zip(*times[1:], strict=True)  # The first round traces.
        return {
            "": name,
            "first token, ms": spread([1000 * x for x in first]),
            "forward pass, ms": spread([1000 * x for x in whole]),
            "forward passes": spread(ratios(first, whole), ".2f"),
        }

    rows = [
        row("One prompt, greedy", [1], 1, arguments.rounds),
        row("One prompt, a beam of 4", [1], 4, arguments.rounds),
        row("Four prompts of unequal lengths", [1, 0.1, 0.7, 0.4], 1, arguments.rounds),
    ]
    Replay.reads_at_once = False  # type: ignore[assignment]
    rows.append(row("One prompt, token by token", [1], 1, 1))
    print_table(f"A prompt of {arguments.tokens} tokens", rows)
    print(versions("keras", keras.backend.backend()))


if __name__ == "__main__":
    with bench(None):
        main()
