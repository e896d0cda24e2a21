"""Compares an export's answers to its warm-up with its model's, before it is published."""

from typing import Any

import numpy as np

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.runner import row_seeds
from keras_transformer.errors import ExportError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.status import Status

Answers = list[tuple[Any, float]]


def own_answers(model: Seq2Seq, inputs: dict[str, np.ndarray], options: DecodingOptions) -> Answers:
    """What the model makes of a request to `serving_default`."""
    translator, source = model.translator, next(iter(inputs.values()))
    seeds = row_seeds(options.seed or 0, 1).repeat(len(source))
    given: Any = source if translator.generator.decoder_only else inputs
    if model.source_tokenizer is not None:
        given = [text.decode() for text in source]
    if model.tokenizer is not None:
        found = translator.translate(given, None, options, seeds)
        return [(best.text, best.score) for best, *_ in found]
    tokens, scores, _ = translator.runner.generate(given, None, options, seeds)
    return list(zip(_unpadded(tokens[:, 0], model), scores[:, 0].tolist(), strict=True))


def compare(
    model: Seq2Seq, own: Answers, outputs: dict[str, np.ndarray], options: DecodingOptions
) -> None:
    if (outputs["status"] == Status.NO_ANSWER).any():
        raise ExportError(
            "The model gives no output a finite score: its weights hold NaN, or the options "
            "forbid every output. Nothing was published."
        )
    if options.samples and options.seed is None:
        return  # It answered, and there is nothing to compare unseeded samples with.
    half = any("16" in layer.compute_dtype for layer in model.layers)
    for (answer, score), (own_answer, own_score) in zip(_served(outputs, model), own, strict=True):
        close = np.isclose(score, own_score, rtol=0.1 if half else 1e-3, atol=1e-3)
        # In half precision, rounding can tip a near tie between two hypotheses.
        if not close or (answer != own_answer and not half):
            raise ExportError(
                f"The export answers {answer!r} (score {score:.4f}) where the model answers "
                f"{own_answer!r} ({own_score:.4f}). Nothing was published."
            )


def _served(outputs: dict[str, np.ndarray], model: Seq2Seq) -> Answers:
    answers: list[Any]
    if "text" in outputs:
        answers = [text.decode(errors="replace") for text in outputs["text"]]
    else:
        answers = _unpadded(outputs["tokens"], model)
    return list(zip(answers, outputs["score"].tolist(), strict=True))


def _unpadded(tokens: np.ndarray, model: Seq2Seq) -> list[list[int]]:
    return [row[row != model.pad_id].tolist() for row in tokens]
