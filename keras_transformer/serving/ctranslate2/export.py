"""Writes a model as a folder that CTranslate2 loads, once the engine has scored as the model does.

Importing this file does not import the engine.
"""

import importlib
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_transformer.decoding.replay.graph import named_inputs
from keras_transformer.errors import ExportError, InputError, check_choice
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import local_path
from keras_transformer.serving.ctranslate2.layout import Layout, Stack, check_options, read_layout
from keras_transformer.serving.ctranslate2.token_names import Vocabularies, write_text_files
from keras_transformer.serving.files import new_folder

QUANTIZATIONS = (
    *("int8", "int8_float32", "int8_float16", "int8_bfloat16"),
    *("int16", "float16", "bfloat16", "float32"),
)

_TRIAL_LENGTH = 24  # Enough for relative positions to share buckets.
_EXACT, _ROUNDED = 1e-3, 0.1  # The gap allowed, as a share of the mean log-probability.


def export_ctranslate2(
    model: keras.Model, path: str | Path, quantization: str | None = None
) -> Path:
    """Writes the model, with its tokenizers' files, for the CTranslate2 engine.

    The engine runs plain encoder-decoder stacks. A layer or option that it lacks is refused by
    name. The folder appears only once the engine's scores have matched the model's.

    Args:
        model: A `Seq2Seq`, or a plain model with `source` and `target` inputs.
        path: A folder that is new or empty.
        quantization: How the weights are stored, such as `"int8"` or `"float16"`.

    Returns:
        The folder.
    """
    check_choice("quantization", quantization, (None, *QUANTIZATIONS))
    _require_engine()
    model = model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    layout = read_layout(model)
    check_options(layout)
    folder = local_path(path)
    with new_folder(folder) as staged:
        _write(model, layout, quantization, staged)
    return folder


def _require_engine() -> None:
    try:
        importlib.import_module("ctranslate2")
    except ImportError as error:
        raise InputError(
            f"This needs CTranslate2, which cannot be imported ({error}). In a clone of this "
            'project, run `pip install ".[ctranslate2]"`.'
        ) from error


def _write(model: Seq2Seq, layout: Layout, quantization: str | None, folder: Path) -> None:
    from keras_transformer.serving.ctranslate2.weights import transformer_spec

    vocabularies = Vocabularies.of(model, layout)
    trial = _Trial(model, layout, vocabularies)
    # Float32 goes first in any case: rounding could hide a small fault in the conversion.
    for stored in dict.fromkeys(["float32", quantization or "float32"]):
        spec = transformer_spec(layout)
        vocabularies.register(spec, model)
        spec.validate()
        spec.optimize(stored)
        spec.save(str(folder))
        trial.check(folder, quantized=stored != "float32")
    write_text_files(folder, model, vocabularies)


class _Trial:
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
        import ctranslate2

        engine = ctranslate2.Translator(str(folder), "cpu", compute_type="float32", intra_threads=1)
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
    table = getattr(stack.positions, "max_length", None) or _TRIAL_LENGTH
    length = declared or min(table, _TRIAL_LENGTH)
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
    with keras.device("cpu:0"):  # A GPU's TF32 products are too coarse to compare with.
        log_probs = ops.convert_to_numpy(ops.log_softmax(ops.cast(model(inputs), "float32")))
    return np.take_along_axis(log_probs, labels[..., None], 2)[..., 0][labels != model.pad_id]
