"""Compares an export's answers with its model's, before the export is published."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.runner import row_seeds
from keras_transformer.errors import ExportError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.exported import ExportedModel

__all__: list[str] = []

_TEXTS = ("A dog runs.", "Zwölf Boxkämpfer, 12 €", "¿Qué?  你好", "")


def verify(folder: Path, model: Seq2Seq, options: DecodingOptions) -> None:
    exported = ExportedModel(folder)
    compare = _text_answers if model.source_tokenizer is not None else _array_answers
    served, own = compare(exported, model, options)
    if options.samples and options.seed is None:
        return  # It answered, and there is nothing to compare unseeded samples with.
    half = any("16" in layer.compute_dtype for layer in model.layers)
    for (answer, score), (own_answer, own_score) in zip(served, own, strict=True):
        close = np.isclose(score, own_score, rtol=0.1 if half else 1e-3, atol=1e-3)
        # In half precision, rounding can tip a near tie between two hypotheses.
        if not close or (answer != own_answer and not half):
            raise ExportError(
                f"The export answers {answer!r} (score {score:.4f}) where the model answers "
                f"{own_answer!r} ({own_score:.4f}). Nothing was published."
            )


def _text_answers(exported: ExportedModel, model: Seq2Seq, options: DecodingOptions) -> Any:
    # Padding, where it matters, is the graph's fault and has been warned of.
    together = model._translator.generator.verdict.ignores_padding
    requests = [list(_TEXTS)] if together else [[text] for text in _TEXTS]
    served, own = [], []
    for texts in requests:
        served += _pairs(exported(text=texts))
        own += _own_answers(model, texts, options, len(texts))
    return served, own


def _array_answers(exported: ExportedModel, model: Seq2Seq, options: DecodingOptions) -> Any:
    generator = model._translator.generator
    source: Any = generator.sample
    request = source
    if generator.decoder_only:
        source = np.array([[model.end_id], [model.pad_id]], "int32")
        request = {"prompt": source}
    return _pairs(exported(**request)), _own_answers(model, source, options, 2)


def _pairs(outputs: dict[str, np.ndarray]) -> list[tuple[Any, float]]:
    if "text" in outputs:
        answers = [text.decode(errors="replace") for text in outputs["text"]]
    else:
        answers = outputs["tokens"].tolist()
    return list(zip(answers, outputs["score"].tolist(), strict=True))


def _own_answers(
    model: Seq2Seq, source: Any, options: DecodingOptions, count: int
) -> list[tuple[Any, float]]:
    translator, seeds = model._translator, row_seeds(options.seed or 0, 1).repeat(count)
    if model.tokenizer is not None:
        found = translator.translate(source, None, options, seeds)
        return [(best.text, best.score) for best, *_ in found]
    tokens, scores, _ = translator.runner.generate(source, None, options, seeds)
    return list(zip(tokens[:, 0].tolist(), scores[:, 0].tolist(), strict=True))
