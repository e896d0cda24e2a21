"""The size, speed and agreement of a model's LiteRT exports, beside the model's own `translate`.

Each contestant translates the same sentences one at a time. The exports are searched by the
example client, whose time is included. The model needs SentencePiece tokenizers.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import positive, print_table, progress, versions

import keras_transformer as kt
from keras_transformer.serving.litert.export_litert import MODEL
from keras_transformer.translation.options import TEXT_STEPS
from keras_transformer.translation.quality import corpus_scores

CLIENT = Path(__file__).parents[1] / "examples" / "litert" / "translate.py"


def timed(translate: Callable[[str], str], texts: Sequence[str]) -> tuple[list[str], list[float]]:
    translate(texts[0])  # It may trace, or pack weights.
    outputs, seconds = [], []
    for text in texts:
        start = time.perf_counter()
        outputs.append(translate(text))
        seconds.append(time.perf_counter() - start)
    return outputs, seconds


def measure(
    model: kt.Seq2Seq, pairs: Sequence[tuple[str, str]], beam_size: int, threads: int
) -> list[dict[str, str]]:
    texts, references = zip(*pairs, strict=True)
    options = dict.fromkeys(TEXT_STEPS, False) | {"beam_size": beam_size}  # LiteRT has no steps.
    own, own_seconds = timed(lambda text: model.translate([text], **options)[0], texts)

    def row(name: str, size: int, outputs: list[str], seconds: list[float]) -> dict[str, str]:
        return {
            "": name,
            "MB": f"{size / 1e6:.1f}",
            "median ms": f"{1000 * statistics.median(seconds):.1f}",
            "same output": f"{sum(a == b for a, b in zip(outputs, own, strict=True))}/{len(own)}",
            "BLEU": f"{corpus_scores(outputs, references)['bleu']:.2f}",
        }

    def exported(stored: str) -> dict[str, str]:
        progress(f"Exporting {stored} with a beam of {beam_size}")
        with tempfile.TemporaryDirectory() as name:
            folder = kt.export_litert(model, name, stored, **options)
            client = runpy.run_path(str(CLIENT))["Translator"](folder, threads)
            found = timed(lambda text: client.translate(text)[0], texts)
            return row(f"LiteRT, {stored}", (folder / MODEL).stat().st_size, *found)

    own_row = row("model.translate", 4 * model.count_params(), own, own_seconds)
    return [own_row, exported("float32"), exported("int8")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as saved_models/en_es")
    parser.add_argument("pairs", help="a table of sources and references")
    parser.add_argument("--count", type=positive, default=300, help="pairs, spread over the file")
    parser.add_argument("--beam-sizes", type=positive, nargs="+", default=[1, 4], metavar="N")
    parser.add_argument("--threads", type=positive, default=1, help="of the interpreter")
    arguments = parser.parse_args()
    model, pairs = kt.load_model(arguments.model), list(kt.read_pairs(arguments.pairs))
    count = min(arguments.count, len(pairs))
    chosen = [pairs[at * len(pairs) // count] for at in range(count)]
    for beam_size in arguments.beam_sizes:
        print_table(f"A beam of {beam_size}", measure(model, chosen, beam_size, arguments.threads))
    print(versions("ai-edge-litert", "tensorflow"))


if __name__ == "__main__":
    main()
