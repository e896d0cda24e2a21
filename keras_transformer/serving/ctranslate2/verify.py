"""Compares the engine's scores with the model's, before the folder is published."""

from pathlib import Path

import ctranslate2
import numpy as np
from keras import ops

from keras_transformer.decoding.replay.graph import named_inputs
from keras_transformer.errors import ExportError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.ctranslate2.layout import Layout, Stack
from keras_transformer.serving.ctranslate2.vocabularies import Vocabularies

_LENGTH = 24  # Enough for relative positions to share buckets.
_EXACT, _ROUNDED = 1e-3, 0.1  # Of the mean size of a log-probability.


class Trial:
    """A long and a short pair of random ids, and the model's log-probabilities for them."""

    def __init__(self, model: Seq2Seq, layout: Layout, vocabularies: Vocabularies) -> None:
        inputs = named_inputs(model.input)
        source_pad = layout.encoder.embedding.pad_id
        source = _ids(layout.encoder, inputs["source"].shape[1], source_pad, model.end_id)
        labels = _ids(layout.decoder, inputs["target"].shape[1], model.pad_id, model.end_id)
        self._sources = [[vocabularies.source[t] for t in row if t != source_pad] for row in source]
        # The engine adds the end token itself.
        self._targets = [
            [vocabularies.target[t] for t in row if t != model.pad_id][:-1] for row in labels
        ]
        self._expected = _log_probs(model, source, labels)
        self._half = any("16" in layer.compute_dtype for layer in model.layers)

    def check(self, folder: Path, quantized: bool) -> None:
        engine = ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=1)
        results = engine.score_batch(self._sources, self._targets)
        gaps = np.abs(np.concatenate([result.log_probs for result in results]) - self._expected)
        size = max(np.abs(self._expected).mean(), 1.0)
        gap, allowed = (gaps.mean(), _ROUNDED) if quantized or self._half else (gaps.max(), _EXACT)
        if not gap <= allowed * size:
            raise ExportError(
                f"CTranslate2's log-probabilities differ from the model's by {gap:.3g}"
                f"{' once quantized' if quantized else ''}. Nothing was published."
            )


def _ids(stack: Stack, declared: int | None, pad_id: int | None, end_id: int) -> np.ndarray:
    """`[2, time]`: a full row and a padded one, each with the end token last."""
    size = stack.embedding.vocab_size
    length = declared or min(_LENGTH, getattr(stack.positions, "max_length", None) or _LENGTH)
    ids = np.random.default_rng(0).choice(
        np.setdiff1d(np.arange(size), [pad_id or 0, end_id]), (2, length)
    )
    short = max(length // 4, min(length, 2))
    if end_id < size and end_id != pad_id:
        ids[0, -1] = ids[1, short - 1] = end_id
    ids[1, short:] = pad_id
    return ids.astype("int32")


def _log_probs(model: Seq2Seq, source: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of the real labels, row after row. One eager pass is quicker than compiling `score`."""
    target = np.pad(labels, [(0, 0), (1, 0)], constant_values=model.start_id)[:, :-1]
    named = {"source": source, "target": target}
    inputs = named if isinstance(model.input, dict) else [named[x.name] for x in model.inputs]
    log_probs = ops.convert_to_numpy(ops.log_softmax(ops.cast(model(inputs), "float32")))
    return np.take_along_axis(log_probs, labels[..., None], 2)[..., 0][labels != model.pad_id]
