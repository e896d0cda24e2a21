"""`export`: it finds the kind of `Servable` that a model is, and has that published."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_transformer.backend.tensors import require_tensorflow
from keras_transformer.errors import InputError, check_choice
from keras_transformer.model.assets import TextAssets
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.publish import publish
from keras_transformer.serving.weights import check_int8, without_cudnn


def export(
    model: keras.Model,
    path: str | Path,
    *,
    tokenizer: Any = None,
    labels: Sequence[str] | None = None,
    multi_label: bool | None = None,
    max_words: int | None = None,
    signatures: Sequence[str] | None = None,
    sampling: Mapping[str, Any] | None = None,
    about: Mapping[str, Any] | None = None,
    xla: bool | None = None,
    quantization: str | None = None,
    work_budget: float | None = None,
    shortlist: Any = None,
    **options: Any,
) -> Any:
    """Publishes the model, with its tokenizer and search, as `path/N` for the next free N.

    The export must first pass `verify_export` and answer as the model does. Only then does it
    get its number.

    A model that `load_model` took from an export starts from that export's settings, options and
    `about`. Once its weights have changed, only the data's credit is left of that `about`.

    Args:
        model: A `Seq2Seq`, or a plain model with `source` and `target` inputs, is served with its
            search. Any other Keras model is run once for each row: on text if it holds a tokenizer
            or is given one, and else on its own inputs. Of the arguments below, `sampling`, `xla`,
            `work_budget`, `shortlist` and all options but `max_source_length` are then refused.
        path: The folder of versions, such as `saved_models/en_de`.
        tokenizer: What gave a model its ids in training: one of ours, a `TextVectorization` or
            keras-nlp's.
        labels: The names of its classes or tags, in the order of its outputs; two for a single
            unit. Without them, the export returns the model's own outputs. An imported encoder
            brings its own.
        multi_label: Whether a text may have several labels. By default it may if the model ends
            in several sigmoid units, or gives logits and is compiled with a binary loss.
        max_words: The most words of a text that a tagger answers for, by default 2,048.
        signatures: Those to write beside `serving_default`. By default all: `n_best`,
            `with_options`, `sample`, `score`, `tokens`, and `chat` or `with_languages`; or for a
            model that reads two texts, `pairs`. Fewer export and load sooner.
        sampling: The `temperature`, `top_k` and `top_p` of `sample`. By default those of
            `options`, or else `top_k=10`.
        about: Facts for the model card, such as the data's credit and licence, and a score. Each
            replaces the entry of that name that the model came with, and None removes it.
        xla: Also compile the search for requests of one short sentence. That pays for small
            models, and the server must then be started with `--xla_cpu_compilation_enabled=true`.
        quantization: `"int8"` stores the large weights in int8, and multiplies by them in int8.
            Such an export runs only on x86, and does not load back as a Keras model.
        work_budget: How many times the cost of ordinary sentences of its size a row may ask for,
            by default 30. The search of a row that asks for more ends with `Status.OVER_BUDGET`.
        shortlist: Sentence pairs, best the model's training text. From them a translator learns
            which tokens to score for each sentence, in `serving_default` and `tokens`. That is
            faster, and changes some answers.
        **options: See `DecodingOptions`. They are fixed in the export. `n_best` is the length of
            that signature's lists, and by default the beam's size.

    Returns:
        The new version's folder, as a `Path`; or in a store, its URL.
    """
    require_tensorflow("Exporting", "Save the model, and export it with KERAS_BACKEND=tensorflow.")
    from keras_transformer.serving.graph.one_pass.choosing import in_one_pass
    from keras_transformer.serving.graph.search.servable import Search

    check_choice("quantization", quantization, (None, "int8"))
    if quantization:
        if xla:
            raise InputError("XLA cannot compile the int8 product. Choose `xla` or `quantization`.")
        check_int8(model)
        xla = False
    given = {"signatures": signatures, "sampling": sampling, "xla": xla, "work_budget": work_budget}
    given["shortlist"] = shortlist
    options |= {name: value for name, value in given.items() if value is not None}
    ours = {
        "tokenizer": tokenizer,
        "labels": labels,
        "multi_label": multi_label,
        "max_words": max_words,
    }
    ours = {name: value for name, value in ours.items() if value is not None}
    if ours and isinstance(model, Seq2Seq):
        raise InputError(f"`{min(ours)}` is not for a `Seq2Seq`, which holds its own tokenizer.")
    with without_cudnn(model):
        if ours or not _writes_tokens(model):
            servable = in_one_pass(model, **ours, **options)
        else:
            searched = model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
            servable = Search(searched, options)
        return publish(servable, path, _about(servable.model, about), int8=bool(quantization))


def _writes_tokens(model: keras.Model) -> bool:
    """Whether it holds a `Seq2Seq`'s graph, or has a target of ids and logits for each."""
    if any(isinstance(layer, TextAssets) for layer in model.layers):
        return True
    if not getattr(model, "inputs", None):
        shapes = (model.get_build_config() or {}).get("input_shape")
        is_a_key = isinstance(shapes, dict) and len(shapes.get("target", ())) == 2
        return is_a_key or "target" in inspect.signature(model.call).parameters
    named = model.input if isinstance(model.input, dict) else {x.name: x for x in model.inputs}
    has_logits = any(len(output.shape) == 3 for output in model.outputs)
    return has_logits and "target" in named and len(named["target"].shape) == 2


def _about(model: keras.Model, given: Mapping[str, Any] | None) -> dict[str, Any]:
    held = model.translator.assets.heritage.about_for(model) if isinstance(model, Seq2Seq) else {}
    try:
        text = json.dumps({**(given or {})}, allow_nan=False, ensure_ascii=False, default=float)
        own = json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`about` must be a dict that JSON can hold: {error}.") from None
    return {name: x for name, x in (held | own).items() if x is not None or not held.get(name)}
