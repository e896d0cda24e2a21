"""`export`, and for a `Seq2Seq`: its signatures, their warm-up, and a check of their answers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer.backend.tensors import require_tensorflow
from keras_transformer.errors import ExportError, InputError, cause
from keras_transformer.model.blueprint import write_blueprint
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.requests.limits import MERGED_ROWS, WORK_BUDGET
from keras_transformer.requests.strings import as_strings
from keras_transformer.serving.classifier import export_classifier
from keras_transformer.serving.divergence import divergence
from keras_transformer.serving.files import DEFAULT
from keras_transformer.serving.plan import Plan
from keras_transformer.serving.publish import Int8, Servable, publish
from keras_transformer.serving.quantization import check_quantization, stored_weights
from keras_transformer.serving.runtime.verify import Verification
from keras_transformer.serving.warm_up import WarmUp
from keras_transformer.speech.recordings import hum
from keras_transformer.status import Status

_TEXTS = ("A dog runs.", "Zwölf Boxkämpfer, 12 €", "¿Qué?  你好", "")
_SHORT = 8  # Tokens to write in a warm-up, where a signature lets the request say.

Arrays = dict[str, np.ndarray]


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
    xla: bool = False,
    quantization: str | None = None,
    work_budget: float = WORK_BUDGET,
    **options: Any,
) -> Path:
    """Publishes the model, with its tokenizer and search, as `path/N` for the next free N.

    The export must first pass `verify_export` and answer as the model does. Only then does it
    get its number.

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
            `with_options`, `sample`, `score` and `tokens`. Fewer export and load sooner.
        sampling: The `temperature`, `top_k` and `top_p` of `sample`. By default those of
            `options`, or else `top_k=10`.
        about: Facts for the model card, such as the data's credit and licence, and a score.
        xla: Also compile the search for requests of one short sentence. That pays for small
            models, and the server must then be started with `--xla_cpu_compilation_enabled=true`.
        quantization: `"int8"` stores the large weights in int8, and multiplies by them in int8.
            Such an export runs only on x86, and does not load back as a Keras model.
        work_budget: How many times the cost of ordinary sentences of its size a row may ask for.
            The search of a row that asks for more is cut short, with `Status.OVER_BUDGET`.
        **options: See `DecodingOptions`. They are fixed in the export. `n_best` is the length of
            that signature's lists, and by default the beam's size.

    Returns:
        The new version's folder.
    """
    require_tensorflow("Exporting", "Save the model, and export it with KERAS_BACKEND=tensorflow.")
    check_quantization(model, quantization, xla)
    if tokenizer is not None and not isinstance(model, Seq2Seq):
        given = {
            "signatures": set(signatures or ()) - {DEFAULT},
            "sampling": sampling,
            "xla": xla,
            "work_budget": work_budget != WORK_BUDGET,
        }
        options |= {name: value for name, value in given.items() if value}
        return export_classifier(
            model, path, tokenizer, labels, multi_label, about, quantization, **options
        )
    if any(setting is not None for setting in (tokenizer, labels, multi_label)):
        raise InputError(
            "`labels` and `multi_label` need `tokenizer`. None of the three goes with a `Seq2Seq`, "
            "which holds its own tokenizer."
        )
    model = _as_seq2seq(model)
    plan = Plan.of(model, options, signatures, sampling, xla, work_budget)
    return publish(
        path,
        lambda folder: _servable(model, plan, quantization, folder),
        lambda servable, verified: _compare(model, plan, servable, verified),
        about,
    )


def _as_seq2seq(model: keras.Model) -> Seq2Seq:
    try:
        return model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    except InputError as error:
        raise InputError(f"{error} A classifier, tagger or encoder needs `tokenizer`.") from None


def _servable(model: Seq2Seq, plan: Plan, quantization: str | None, folder: Path) -> Servable:
    from keras_transformer.serving.graph.signatures import trace_signatures

    inputs = _sample_source(model, plan)
    answers = _own_answers(model, plan, inputs) if quantization else None
    with stored_weights(model, quantization) as weights:
        signatures, tokenizers = trace_signatures(model.translator, plan)
        return Servable(
            signatures=signatures,
            weights=weights if quantization else [*weights, *_blueprint(model, folder)],
            modules=tokenizers,
            warm_up=_warm_up(model, plan, signatures),
            card=plan.card(model),
            merged_rows=MERGED_ROWS if plan.merges else 1,
            request_rows=plan.limits.request_rows,
            int8=_int8(model, plan, inputs, answers) if answers else None,
        )


def _int8(model: Seq2Seq, plan: Plan, inputs: Arrays, answers: Arrays) -> Int8:
    _check_answered(answers)
    measures = divergence(model, plan.default, inputs, answers)
    return Int8(None if _by_chance(plan) else answers, measures)


def _blueprint(model: Seq2Seq, folder: Path) -> list[np.ndarray]:
    try:
        return write_blueprint(model, folder)
    except (NotImplementedError, TypeError, ValueError) as error:
        warnings.warn(
            f"This export will not load back as a Keras model, since Keras cannot save the model: "
            f"{cause(error)}",
            stacklevel=6,
        )
        return []


def _warm_up(model: Seq2Seq, plan: Plan, signatures: dict[str, Any]) -> list[WarmUp]:
    """A request for each signature, the default's first, and for each shape that XLA compiles."""
    source = _sample_source(model, plan)
    count = len(next(iter(source.values())))
    ids = np.full((count, 1), model.end_id, "int32")
    source_ids = np.full((count, 1), (model.source_tokenizer or model).end_id)
    values = {
        "source": source_ids,
        "prompt": source_ids,
        "length": np.ones(count),
        "prefix": as_strings([""] * count) if model.tokenizer else np.full_like(ids, model.pad_id),
        "target": as_strings(["A"] * count) if model.tokenizer else ids,
        "max_length": np.full(count, min(_SHORT, plan.limits.output_tokens)),
        "length_penalty": np.full(count, plan.default.length_penalty),
        "seed": np.arange(count),
        **source,
    }
    specs = {name: function.structured_input_signature[1] for name, function in signatures.items()}
    requests = [
        WarmUp(name, {key: values[key].astype(x.dtype.as_numpy_dtype) for key, x in own.items()})
        for name, own in specs.items()
    ]
    return requests + _compilations(model, plan) if plan.xla else requests


def _sample_source(model: Seq2Seq, plan: Plan) -> Arrays:
    """A few rows that `serving_default` takes; one, if padding would change the answers."""
    replay = model.replay
    if model.source_tokenizer is not None:
        return {"text": as_strings(_TEXTS if plan.merges else _TEXTS[:1])}
    if (front_end := replay.source.front_end) is not None:
        return {"audio": np.array([hum(front_end.sample_rate)], object)}
    if not replay.source.inputs:
        return {"prompt": np.array([[model.end_id], [model.pad_id]], "int32")}
    limit = plan.limits.source_tokens
    return replay.sample | {name: replay.sample[name][:, :limit] for name in replay.source.timed}


def _compilations(model: Seq2Seq, plan: Plan) -> list[WarmUp]:
    """For each compiled length, the shortest sentence that is padded to it."""
    from keras_transformer.serving.graph.compiled import compiled_lengths

    lengths = compiled_lengths(model.replay)
    texts = ["a " * count for count in range(1, lengths[-1])]
    sizes = [len(ids) for ids, _ in model.translator.source_ids(texts, plan.default)]
    buckets, firsts = np.unique(np.searchsorted(lengths, sizes), return_index=True)
    wanted = firsts[buckets < len(lengths)]
    return [WarmUp(DEFAULT, {"text": as_strings([texts[at]])}) for at in wanted]


def _own_answers(model: Seq2Seq, plan: Plan, inputs: Arrays) -> Arrays:
    from keras_transformer.serving.graph.signatures import serve

    with keras.device("cpu:0"):  # A GPU's TF32 products would round otherwise than the server's.
        return serve(DEFAULT, inputs, model.translator.pipeline(plan.limits), plan)


def _by_chance(plan: Plan) -> bool:
    """There is nothing to compare unseeded samples with."""
    return plan.default.samples and plan.default.seed is None


def _check_answered(outputs: Arrays) -> None:
    if (outputs["status"] == Status.NO_ANSWER).any():
        raise ExportError(
            "The model gives no output a finite score: its weights hold NaN, or the options "
            "forbid every output. Nothing was published."
        )


def _compare(
    model: Seq2Seq, plan: Plan, servable: Servable, verified: Callable[[], Verification]
) -> None:
    """The server's loader must answer the default's warm-up as the model does.

    In int8 it need only come close, which `verify_export` sees to.
    """
    own = None if servable.int8 else _own_answers(model, plan, servable.warm_up[0].inputs)
    served = verified().outputs[DEFAULT]
    _check_answered(served)
    if own is None or _by_chance(plan):
        return
    half = any("16" in layer.compute_dtype for layer in model.layers)
    pairs = zip(_answers(served, model), _answers(own, model), strict=True)
    for (answer, score), (own_answer, own_score) in pairs:
        close = np.isclose(score, own_score, rtol=0.1 if half else 1e-3, atol=1e-3)
        # In half precision, rounding can tip a near tie between two hypotheses.
        if not close or (answer != own_answer and not half):
            raise ExportError(
                f"The export answers {answer!r} (score {score:.4f}) where the model answers "
                f"{own_answer!r} ({own_score:.4f}). Nothing was published."
            )


def _answers(outputs: Arrays, model: Seq2Seq) -> list[tuple[Any, float]]:
    if "text" in outputs:
        answers = [text.decode(errors="replace") for text in outputs["text"]]
    else:
        answers = [row[row != model.pad_id].tolist() for row in np.asarray(outputs["tokens"])]
    return list(zip(answers, outputs["score"].tolist(), strict=True))
