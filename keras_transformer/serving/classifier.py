"""Exports a model that reads ids and answers in one pass: a classifier, a tagger or an encoder."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_transformer.errors import ExportError, InputError, check_choice, check_positive
from keras_transformer.requests.limits import MERGED_ROWS
from keras_transformer.requests.options import LONGEST
from keras_transformer.requests.strings import as_strings
from keras_transformer.serving.files import DEFAULT
from keras_transformer.serving.plan import layer_counts
from keras_transformer.serving.publish import Int8, Servable, publish
from keras_transformer.serving.quantization import stored_weights
from keras_transformer.serving.runtime.verify import Verification
from keras_transformer.serving.warm_up import WarmUp
from keras_transformer.status import Status
from keras_transformer.tokenizers.base import BaseTokenizer
from keras_transformer.tokenizers.framing import Framing

if TYPE_CHECKING:
    from keras_transformer.serving.graph.classifier.signature import Classifier


def export_classifier(
    model: keras.Model,
    path: str | Path,
    tokenizer: Any,
    labels: Iterable[str] | None,
    multi_label: bool | None,
    about: Mapping[str, Any] | None,
    quantization: str | None,
    max_source_length: int | None = None,
    **others: Any,
) -> Path:
    """See `export`."""
    from keras_transformer.serving.graph.classifier.signature import Classifier

    names = None if labels is None else _checked_labels(labels)
    _check_settings(names, multi_label, max_source_length, others)
    framing = Framing.of(_as_the_model_reads(model, tokenizer))
    classifier = Classifier(model, framing, names, multi_label, max_source_length)
    texts = _sample_texts(framing.tokenizer)
    return publish(
        path,
        lambda folder: _servable(model, classifier, texts, quantization),
        lambda servable, verified: _compare(classifier, texts, servable, verified),
        about,
    )


def _checked_labels(labels: Any) -> tuple[str, ...]:
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | Mapping | Set)
    names = tuple(labels) if is_list else ()
    if not (names and all(isinstance(x, str) and x for x in names)) or len({*names}) < len(names):
        raise InputError(
            "`labels` must be a list of different strings, none of them empty, in the order of "
            f"the model's outputs. Received: {labels!r:.80}"
        )
    return tuple(map(str, names))


def _check_settings(
    labels: Any, multi_label: Any, max_source_length: int | None, others: dict[str, Any]
) -> None:
    for name in others:
        raise InputError(f"`{name}` does not apply to a classifier, a tagger or an encoder.")
    check_choice("multi_label", multi_label, (None, True, False))
    if multi_label and not labels:
        raise InputError("`multi_label` needs `labels`.")
    check_positive(max_source_length=max_source_length)
    if (max_source_length or 0) > LONGEST:
        raise InputError(f"`max_source_length` is at most {LONGEST}. Received: {max_source_length}")


def _as_the_model_reads(model: keras.Model, tokenizer: Any) -> Any:
    """A keras-nlp task's `fit` takes text, and its preprocessor adds to the tokenizer's ids."""
    preprocessor = getattr(model, "preprocessor", None)
    return preprocessor if getattr(preprocessor, "tokenizer", None) is tokenizer else tokenizer


def _sample_texts(tokenizer: BaseTokenizer) -> np.ndarray:
    """Of unequal lengths, and some from the vocabulary, which may know none of the others."""
    ids = np.random.default_rng(0).integers(tokenizer.vocab_size, size=32).tolist()
    known = [" ".join(tokenizer.decode([[id_] for id_ in part])) for part in (ids[:2], ids[2:])]
    return as_strings(["A dog runs.", "Zwölf Boxkämpfer, 12 €", *known, ""])


def _servable(
    model: keras.Model, classifier: "Classifier", texts: np.ndarray, quantization: str | None
) -> Servable:
    int8 = Int8(_own_answers(classifier, texts), measures={}) if quantization else None
    with stored_weights(model, quantization) as weights:
        signature = classifier.traced()
        return Servable(
            signatures={DEFAULT: signature},
            weights=weights,
            modules=list(classifier.strings.graphs.values()),
            warm_up=[WarmUp(DEFAULT, {"text": texts})],
            card=_card(model, classifier, signature.structured_outputs.keys()),
            merged_rows=MERGED_ROWS,
            request_rows=classifier.limits.request_rows,
            int8=int8,
        )


def _card(model: keras.Model, classifier: "Classifier", outputs: Set[str]) -> dict[str, Any]:
    head, forward = classifier.head, classifier.forward
    limits = {name: x for name, x in dataclasses.asdict(classifier.limits).items() if x}
    scoring = ("labels", "from_logits", "multi_label") if head else ()
    padded = outputs - {"length", "status"} if classifier.kind == "tagger" else forward.by_token
    return {
        "kind": classifier.kind,
        "signatures": [DEFAULT],
        **{name: getattr(head, name) for name in scoring},
        "architecture": {
            "parameters": sum(int(np.prod(weight.shape)) for weight in model.weights),
            "vocab_size": classifier.framing.tokenizer.vocab_size,
            "pad_id": forward.pad_id,
            "layers": layer_counts(model),
        },
        "padding": {"ignored": forward.ignores_padding, "least_tokens": forward.least},
        "padded_outputs": sorted(padded),  # Of these, a row's first `length` entries count.
        "limits": limits,
    }


def _own_answers(classifier: "Classifier", texts: np.ndarray) -> dict[str, np.ndarray]:
    rows = [classifier.alone(text) for text in texts]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _compare(
    classifier: "Classifier",
    texts: np.ndarray,
    servable: Servable,
    verified: Callable[[], Verification],
) -> None:
    """The server's loader must answer each row of a batch as the model answers it alone.

    In int8 it need only come close, which `verify_export` sees to.
    """
    own = {} if servable.int8 else _own_answers(classifier, texts)
    served = verified().outputs[DEFAULT]
    if (served["status"] == Status.NO_ANSWER).any():
        raise ExportError("The model gives outputs that are not finite. Nothing was published.")
    tolerance = 0.1 if classifier.forward.caller.is_half else 1e-3
    # Labels follow from the scores, but rounding can tip a near tie.
    for name in sorted(own.keys() - ({"label", "labels"} if classifier.head else set())):
        found, wanted = served[name], own[name].astype(served[name].dtype)
        if not _agree(found, wanted, tolerance):
            raise ExportError(
                f"The export's `{name}` is {found!r:.80} where the model's is {wanted!r:.80}. A "
                "model must give a row the same outputs in any batch, and each time. Nothing was "
                "published."
            )


def _agree(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    return np.abs(found - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(initial=1e-3)
