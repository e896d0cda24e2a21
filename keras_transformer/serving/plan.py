"""What an export is to hold: its signatures, their options and limits, and its card."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_transformer.errors import InputError
from keras_transformer.model.assets import TextAssets
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.requests.limits import Limits
from keras_transformer.serving.files import DEFAULT, SIGNATURES
from keras_transformer.speech.recordings import MOST_BYTES

_NO_SAMPLING = {"temperature": None, "top_k": None, "top_p": None}
# A model trained with label smoothing spreads a tenth of its probability over the whole vocabulary.
_SAMPLING = {"top_k": 10}


@dataclasses.dataclass(frozen=True)
class Plan:
    signatures: tuple[str, ...]
    default: DecodingOptions  # of `serving_default` and `tokens`
    ranked: DecodingOptions  # of `n_best` and `with_options`
    sampled: DecodingOptions  # of `sample`
    limits: Limits
    merges: bool  # Whether a server may run the rows of different requests together.
    xla: bool  # Whether the default search has a compiled form for single sentences.

    @classmethod
    def of(
        cls,
        model: Seq2Seq,
        options: dict[str, Any],
        signatures: Sequence[str] | None,
        sampling: Mapping[str, Any] | None,
        xla: bool,
        work_budget: float,
    ) -> "Plan":
        translator = model.translator
        asked = translator.options(options)
        default = asked.replace(n_best=1, max_source_length=translator.source_limit(asked))
        n_best = options.get("n_best", asked.n_best if asked.n_best > 1 else asked.beam_size)
        reads_text = model.source_tokenizer is not None
        can_compile = translator.engine.trims_sources and model.replay.verdict.cacheable
        if xla and not (reads_text and can_compile):
            raise InputError(
                "An XLA export needs an encoder-decoder model that reads text, masks its padding "
                "and decodes with a cache."
            )
        return cls(
            signatures=_names(signatures, reads_text),
            default=default,
            ranked=default.replace(n_best=n_best, **_NO_SAMPLING),
            sampled=_sampled(default, sampling),
            limits=translator.server_limits(default, work_budget),
            # A server fails all the rows that it merges if their arrays differ in shape.
            merges=model.replay.verdict.ignores_padding and reads_text,
            xla=xla,
        )

    def options_of(self, signature: str) -> DecodingOptions:
        others = {"n_best": self.ranked, "with_options": self.ranked, "sample": self.sampled}
        return others.get(signature, self.default)

    def card(self, model: Seq2Seq) -> dict[str, Any]:
        return {
            "signatures": self.signatures,
            "xla": self.xla,
            "architecture": _architecture(model),
            "decoding": dataclasses.asdict(self.default),
            "n_best": self.ranked.n_best,
            "sampling": {name: getattr(self.sampled, name) for name in _NO_SAMPLING},
            "limits": dataclasses.asdict(self.limits),
            **_audio(model, self.default),
        }


def _audio(model: Seq2Seq, options: DecodingOptions) -> dict[str, Any]:
    if (layer := model.replay.source.front_end) is None:
        return {}
    seconds = model.translator.seconds_limit(options)
    return {"audio": {"sample_rate": layer.sample_rate, "seconds": seconds, "bytes": MOST_BYTES}}


def _names(signatures: Sequence[str] | None, reads_text: bool) -> tuple[str, ...]:
    offered = [name for name in SIGNATURES if name != "tokens" or reads_text]
    if signatures is None:
        return tuple(offered)
    if isinstance(signatures, str) or set(signatures) - set(offered):
        raise InputError(f"`signatures` must be a list among {offered}. Received: {signatures!r}")
    return tuple(name for name in offered if name == DEFAULT or name in signatures)


def _sampled(default: DecodingOptions, sampling: Mapping[str, Any] | None) -> DecodingOptions:
    if not sampling:
        return default if default.samples else default.replace(**_SAMPLING)
    if sampling.keys() - _NO_SAMPLING.keys() or all(value is None for value in sampling.values()):
        raise InputError(f"`sampling` sets {list(_NO_SAMPLING)}. Received: {sampling!r}")
    return default.replace(**{**_NO_SAMPLING, **sampling}).spelled_out()


def _architecture(model: Seq2Seq) -> dict[str, Any]:
    return {
        "parameters": model.count_params(),
        "vocab_size": model.replay.graph.vocab_size,
        **model.replay.ids._asdict(),
        "layers": layer_counts(model),
    }


def layer_counts(model: keras.Model) -> list[dict[str, Any]]:
    """For a card: each distinct layer's plain settings, and how many there are of it."""
    layers = [x for x in model.layers if not isinstance(x, keras.layers.InputLayer | TextAssets)]
    counts = collections.Counter(json.dumps(_settings(layer)) for layer in layers)
    return [{"count": count, **json.loads(layer)} for layer, count in counts.items()]


def _settings(layer: keras.Layer) -> dict[str, Any]:
    try:
        config = layer.get_config()
    except NotImplementedError:
        config = {}
    plain = {k: v for k, v in config.items() if isinstance(v, int | float | str)}
    return {"class": type(layer).__name__} | {
        name: value for name, value in plain.items() if name not in ("name", "trainable")
    }
