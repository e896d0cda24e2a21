"""Score a model's translations with sacreBLEU and chrF."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from keras_transformer.cli.arguments import add_corpus, add_model, corpus, with_each_target
from keras_transformer.cli.translators import open_replies
from keras_transformer.errors import InputError
from keras_transformer.paths import local_path
from keras_transformer.text import quality
from keras_transformer.text.corpus.pairs import descriptions

_METRICS = {"bleu": "BLEU", "chrf": "chrF"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_corpus(parser)
    parser.add_argument(
        "--tokenize",
        metavar="NAME",
        help="BLEU's tokenizer: 13a, intl, char, none, zh, ja-mecab or ko-mecab "
        "(default: by the references' script)",
    )
    parser.add_argument(
        "--compare", metavar="OTHER", help="also score this model, and test the difference"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    names = () if arguments.columns else _names_of_run(arguments.model)
    corpora = [corpus(one, like=names) or () for one in with_each_target(arguments)]
    # Each has the same sources. They differ in length only by blank lines at the end.
    rows = [
        (row[0][0], *(pair[1] for pair in row)) for row in zip(*map(list, corpora), strict=False)
    ]
    if not any(source.strip() and "".join(rest).strip() for source, *rest in rows):
        raise InputError("There is nothing to score: every pair has an empty side.")
    if arguments.compare and len(rows) > quality.MOST_COMPARED:
        raise InputError(f"--compare takes at most {quality.MOST_COMPARED:,} sentences.")
    sources, *references = zip(*rows, strict=True)
    tokenize = quality.bleu_tokenizer(references[0], arguments.tokenize)
    models = [arguments.model, *filter(None, [arguments.compare])]
    translators = [
        open_replies(argparse.Namespace(**vars(arguments) | {"model": m}), warn=True)
        for m in models
    ]
    for pairs in corpora:
        print(*descriptions(pairs), sep="\n", file=sys.stderr)
    outputs, *others = ([found[0].text for found, _ in each(sources)] for each in translators)
    scores = quality.corpus_scores(outputs, *references, tokenize=tokenize)
    scores["sentences"] = len(sources)
    for other in others:
        scores["compare"] = {
            "model": arguments.compare,
            **quality.corpus_scores(other, *references, tokenize=tokenize),
            **quality.p_values(outputs, other, *references, tokenize=tokenize),
        }
    print(json.dumps(scores) if arguments.json else _report(scores))


def _names_of_run(model: str) -> Sequence[str]:
    """The columns that the model was trained on, if it is a run's folder or lies in one."""
    path = local_path(model)
    try:
        record = json.loads(
            ((path.parent if path.is_file() else path) / "config.json").read_bytes()
        )
        source, target = record["data"]["columns"]
    except (OSError, ValueError, LookupError, TypeError):
        return ()
    return str(source), str(target)


def _report(scores: dict[str, Any]) -> str:
    lines = [
        f"{_METRICS[key]} {scores[key]:6.2f}  {scores[f'{key}_signature']}" for key in _METRICS
    ]
    lines.append(f"on {scores['sentences']:,} sentences")
    if other := scores.get("compare"):
        lines.append(f"{other['model']}, with the p-value of sacreBLEU's paired bootstrap:")
        for key, name in _METRICS.items():
            gain, p = other[key] - scores[key], other[f"{key}_p_value"]
            verdict = "significant" if p < 0.05 else "may be chance"
            lines.append(f"{name} {other[key]:6.2f}  {gain:+.2f}, p = {p:.3f} ({verdict})")
    return "\n".join(lines)
