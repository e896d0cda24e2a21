"""`export`: it finds the kind of `Servable` that a model is, and has that published."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_transformer.backend.tensors import require_tensorflow
from keras_transformer.errors import InputError, check_choice
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.publish import publish
from keras_transformer.serving.servable import Servable
from keras_transformer.serving.weights import check_int8, without_cudnn


def export(
    model: keras.Model,
    path: str | Path,
    *,
    tokenizer: Any = None,
    labels: Sequence[str] | None = None,
    multi_label: bool | None = None,
    signatures: Sequence[str] | None = None,
    sampling: Mapping[str, Any] | None = None,
    about: Mapping[str, Any] | None = None,
    xla: bool | None = None,
    quantization: str | None = None,
    work_budget: float | None = None,
    **options: Any,
) -> Path:
    """Publishes the model, with its tokenizer and search, as `path/N` for the next free N.

    The export must first pass `verify_export` and answer as the model does. Only then does it
    get its number.

    A model that `load_model` took from an export starts from that export's settings, options and
    `about`. Once its weights have changed, only the data's credit is left of that `about`.

    Args:
        model: A `Seq2Seq`, or a plain model with `source` and `target` inputs. With `tokenizer`,
            any Keras model that reads ids: a classifier, a tagger or an encoder.
        path: The folder of versions, such as `saved_models/en_de`.
        tokenizer: What gave such a model its ids in training: one of ours, a `TextVectorization`
            or keras-nlp's. Of the arguments for a `Seq2Seq` below, `about`, `quantization` and the
            option `max_source_length` then apply.
        labels: The names of its classes or tags, in the order of its outputs; two for a single
            unit. Without them, the export returns the model's own outputs.
        multi_label: Whether a text may have several labels. By default it may if the model ends
            in several sigmoid units, or gives logits and is compiled with a binary loss.
        signatures: Those to write beside `serving_default`. By default all: `n_best`,
            `with_options`, `sample`, `score`, `tokens` and, for a chat model, `chat`. Fewer export
            and load sooner.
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
        **options: See `DecodingOptions`. They are fixed in the export. `n_best` is the length of
            that signature's lists, and by default the beam's size.

    Returns:
        The new version's folder.
    """
    require_tensorflow("Exporting", "Save the model, and export it with KERAS_BACKEND=tensorflow.")
    from keras_transformer.serving.graph.one_pass.servable import OnePass
    from keras_transformer.serving.graph.search.servable import Search

    check_choice("quantization", quantization, (None, "int8"))
    if quantization:
        if xla:
            raise InputError("XLA cannot compile the int8 product. Choose `xla` or `quantization`.")
        check_int8(model)
        xla = False
    given = {"signatures": signatures, "sampling": sampling, "xla": xla, "work_budget": work_budget}
    options |= {name: value for name, value in given.items() if value is not None}
    with without_cudnn(model):
        servable: Servable
        if tokenizer is not None and not isinstance(model, Seq2Seq):
            servable = OnePass(model, tokenizer, labels, multi_label, **options)
        elif tokenizer is labels is multi_label is None:
            servable = Search(_as_seq2seq(model), options)
        else:
            raise InputError(
                "`labels` and `multi_label` need `tokenizer`. None of the three goes with a "
                "`Seq2Seq`, which holds its own tokenizer."
            )
        return publish(servable, path, _about(servable.model, about), int8=bool(quantization))


def _as_seq2seq(model: keras.Model) -> Seq2Seq:
    try:
        return model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    except InputError as error:
        raise InputError(f"{error} A classifier, tagger or encoder needs `tokenizer`.") from None


def _about(model: keras.Model, given: Mapping[str, Any] | None) -> dict[str, Any]:
    held = model.translator.assets.heritage.about_for(model) if isinstance(model, Seq2Seq) else {}
    try:
        text = json.dumps({**(given or {})}, allow_nan=False, ensure_ascii=False, default=float)
        own = json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`about` must be a dict that JSON can hold: {error}.") from None
    return {name: x for name, x in (held | own).items() if x is not None or not held.get(name)}
