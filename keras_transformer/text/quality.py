"""Translation quality, by sacreBLEU."""

from collections.abc import Sequence
from typing import Any


def corpus_scores(outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Cased BLEU and chrF, each with the signature that makes it comparable."""
    import sacrebleu

    scores: dict[str, Any] = {}
    for name, metric in {"bleu": sacrebleu.BLEU(force=True), "chrf": sacrebleu.CHRF()}.items():
        scores[name] = metric.corpus_score(outputs, [references]).score
        scores[f"{name}_signature"] = str(metric.get_signature())
    return scores
