"""Score a model's translations with sacreBLEU and chrF."""

import argparse
import json

from keras_transformer.cli.arguments import add_corpus, add_model, corpus
from keras_transformer.cli.translators import open_translator
from keras_transformer.errors import InputError
from keras_transformer.text.quality import corpus_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_corpus(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    pairs = list(corpus(arguments) or ())
    if not any(source.strip() and reference.strip() for source, reference in pairs):
        raise InputError("There is nothing to score: every pair has an empty side.")
    sources, references = zip(*pairs, strict=True)
    outputs = [best.text for best, *_ in open_translator(arguments)(sources)]
    scores = {**corpus_scores(outputs, references), "sentences": len(pairs)}
    if arguments.json:
        print(json.dumps(scores))
        return
    print(f"BLEU {scores['bleu']:6.2f}  {scores['bleu_signature']}")
    print(f"chrF {scores['chrf']:6.2f}  {scores['chrf_signature']}")
    print(f"on {len(pairs):,} sentences")
