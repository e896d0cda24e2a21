"""The model card: what an export holds, in JSON."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import keras

from keras_transformer._version import __version__
from keras_transformer.errors import InputError
from keras_transformer.model.assets import TextAssets
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.files import FORMAT_VERSION
from keras_transformer.serving.graph.plan import Plan


def card_text(model: Seq2Seq, plan: Plan, about: Mapping[str, Any] | None) -> str:
    import tensorflow as tf

    sampling = {name: getattr(plan.sampled, name) for name in ("temperature", "top_k", "top_p")}
    card = {
        "format_version": FORMAT_VERSION,
        "about": _checked(about),
        "signatures": plan.signatures,
        "xla": plan.xla,
        "architecture": _architecture(model),
        "decoding": dataclasses.asdict(plan.default),
        "n_best": plan.ranked.n_best,
        "sampling": sampling,
        "limits": dataclasses.asdict(plan.limits),
        "versions": {
            "keras_transformer": __version__,
            "keras": keras.__version__,
            "tensorflow": tf.__version__,
            "tensorflow_text": metadata.version("tensorflow-text"),
        },
    }
    return json.dumps(card, indent=2, ensure_ascii=False, default=lambda x: x.item()) + "\n"


def _checked(about: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        text = json.dumps({**(about or {})}, allow_nan=False, ensure_ascii=False, default=float)
        return json.loads(text.encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"`about` must be a dict that JSON can hold: {error}.") from None


def _architecture(model: Seq2Seq) -> dict[str, Any]:
    layers = [x for x in model.layers if not isinstance(x, keras.layers.InputLayer | TextAssets)]
    counts = collections.Counter(json.dumps(_settings(layer)) for layer in layers)
    return {
        "parameters": model.count_params(),
        "vocab_size": model.replay.graph.vocab_size,
        **model.replay.ids._asdict(),
        "layers": [{"count": count, **json.loads(layer)} for layer, count in counts.items()],
    }


def _settings(layer: keras.Layer) -> dict[str, Any]:
    try:
        config = layer.get_config()
    except NotImplementedError:
        config = {}
    plain = {k: v for k, v in config.items() if isinstance(v, int | float | str)}
    return {"class": type(layer).__name__} | {
        name: value for name, value in plain.items() if name not in ("name", "trainable")
    }
