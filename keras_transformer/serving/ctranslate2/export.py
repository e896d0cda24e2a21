"""Writes a model as a folder that CTranslate2 loads, once the engine has scored as the model does.

Importing this file does not import the engine.
"""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer.errors import check_choice, import_extra
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import local_path
from keras_transformer.serving import other_engines
from keras_transformer.serving.ctranslate2.layout import Layout, Stack, check_options, read_layout
from keras_transformer.serving.publish import write_json

QUANTIZATIONS = (
    *("int8", "int8_float32", "int8_float16", "int8_bfloat16"),
    *("int16", "float16", "bfloat16", "float32"),
)

_TRIAL_LENGTH = 24  # Enough for relative positions to share buckets.
_UNKNOWN = ("<unk>", "[UNK]")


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
    import_extra("ctranslate2", "ctranslate2", "This export")
    model = model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    other_engines.refuse_work_on_text("CTranslate2", model.decoding)
    layout = read_layout(model)
    check_options(layout)
    folder = local_path(path)
    with other_engines.new_folder(folder) as staged:
        _write(model, layout, quantization, staged)
    return folder


def _write(model: Seq2Seq, layout: Layout, quantization: str | None, folder: Path) -> None:
    from keras_transformer.serving.ctranslate2.weights import transformer_spec

    vocabularies = _Vocabularies.of(model, layout)
    trial = _Trial(model, layout, vocabularies)
    for stored in other_engines.stored_types(quantization):
        spec = transformer_spec(layout)
        vocabularies.register(spec, model)
        spec.validate()
        spec.optimize(stored)
        spec.save(str(folder))
        trial.check(folder, quantized=stored != "float32")
    other_engines.save_tokenizers(folder, model)
    framing = {
        name: [getattr(vocabularies, name.partition("_")[0])[token] for token in ids]
        for name, ids in other_engines.framing(model).items()
    }
    settings = {**framing, "options": _options(model, vocabularies.target)}
    write_json(folder / other_engines.SETTINGS, settings)


def _options(model: Seq2Seq, tokens: list[str]) -> dict[str, Any]:
    """The model's search settings that `translate_batch` has too, under its names."""
    decoding = model.decoding.spelled_out()
    unused = range(getattr(model.tokenizer, "vocab_size", len(tokens)), len(tokens))
    banned = sorted({model.pad_id, *decoding.banned_tokens, *unused})
    cap = {"max_decoding_length": decoding.max_length} if decoding.max_length else {}
    return {
        "beam_size": decoding.beam_size,
        "length_penalty": decoding.length_penalty,
        "min_decoding_length": decoding.min_length,
        **cap,
        "max_input_length": model.translator.source_limit(decoding),
        "no_repeat_ngram_size": decoding.no_repeat_ngram_size or 0,
        "repetition_penalty": decoding.repetition_penalty,
        "suppress_sequences": [[tokens[token]] for token in banned],
    }


@dataclasses.dataclass(frozen=True)
class _Vocabularies:
    """The engine reads and writes tokens as strings. These are each side's, by their ids."""

    source: list[str]
    target: list[str]

    @classmethod
    def of(cls, model: Seq2Seq, layout: Layout) -> "_Vocabularies":
        return cls(
            other_engines.token_names(model.source_tokenizer, layout.encoder.embedding.vocab_size),
            other_engines.token_names(model.tokenizer, layout.decoder.embedding.vocab_size),
        )

    def register(self, spec: Any, model: Seq2Seq) -> None:
        spec.register_source_vocabulary(self.source)
        spec.register_target_vocabulary(self.target)
        spec.config.bos_token = spec.config.decoder_start_token = self.target[model.start_id]
        spec.config.eos_token = self.target[model.end_id]
        # The engine would give an unknown token that is not listed an id beyond the table.
        listed = (token for token in _UNKNOWN if token in self.source)
        spec.config.unk_token = next(listed, self.source[0])


class _Trial:
    """A long and a short pair of random ids, and the model's log-probabilities for them."""

    def __init__(self, model: Seq2Seq, layout: Layout, vocabularies: _Vocabularies) -> None:
        inputs = model.replay.outline.inputs
        source_pad = layout.encoder.embedding.pad_id
        source = _ids(layout.encoder, inputs["source"].shape[1], source_pad, model.end_id)
        labels = _ids(layout.decoder, inputs["target"].shape[1], model.pad_id, model.end_id)
        self._sources = [[vocabularies.source[t] for t in row if t != source_pad] for row in source]
        # The engine adds the end token itself.
        self._targets = [
            [vocabularies.target[t] for t in row if t != model.pad_id][:-1] for row in labels
        ]
        log_probs = other_engines.own_log_probs(model.replay, {"source": source}, labels)
        self._expected = log_probs[labels != model.pad_id]
        self._half = any("16" in layer.compute_dtype for layer in model.layers)

    def check(self, folder: Path, quantized: bool) -> None:
        import ctranslate2

        engine = ctranslate2.Translator(str(folder), "cpu", compute_type="float32", intra_threads=1)
        results = engine.score_batch(self._sources, self._targets)
        found = np.concatenate([result.log_probs for result in results])
        other_engines.compare("CTranslate2", found, self._expected, quantized or self._half)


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
