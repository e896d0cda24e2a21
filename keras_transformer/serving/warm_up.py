"""The requests that TF Serving runs before it sends traffic to a new version.

A signature's first run optimizes its graph, which takes seconds.
"""

import bisect
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.files import DEFAULT, WARM_UP
from keras_transformer.serving.graph.plan import Plan

_TEXTS = ("A dog runs.", "Zwölf Boxkämpfer, 12 €", "¿Qué?  你好", "")

_SHORT = 8  # Tokens to write, where a signature lets the request say.


class Request(NamedTuple):
    signature: str
    inputs: dict[str, np.ndarray]


def _sample_source(model: Seq2Seq, plan: Plan) -> dict[str, np.ndarray]:
    """A few rows that `serving_default` takes; one, if padding would change the answers."""
    if model.source_tokenizer is not None:
        texts = _TEXTS if plan.merges else _TEXTS[:1]
        return {"text": np.array([text.encode() for text in texts], object)}
    generator = model.replay
    if generator.decoder_only:
        return {"prompt": np.array([[model.end_id], [model.pad_id]], "int32")}
    cut = {
        name: generator.sample[name][:, : plan.limits.source_tokens]
        for name in generator.source.timed
    }
    return {**generator.sample, **cut}


def requests_for(model: Seq2Seq, plan: Plan, signatures: dict[str, Any]) -> list[Request]:
    """One for each of the concrete functions, and one for each shape that XLA must compile."""
    source = _sample_source(model, plan)
    count = len(next(iter(source.values())))
    ids = np.full((count, 1), model.end_id, "int32")
    blank = np.full(count, b"", object) if model.tokenizer else np.full_like(ids, model.pad_id)
    values = {
        **dict.fromkeys(("source", "prompt"), _token_rows(model, count)),
        "length": np.ones(count),
        "prefix": blank,
        "target": np.full(count, b"A", object) if model.tokenizer else ids,
        "max_length": np.full(count, min(_SHORT, plan.limits.output_tokens)),
        "length_penalty": np.full(count, plan.default.length_penalty),
        "seed": np.arange(count),
        **source,
    }
    specs = {name: function.structured_input_signature[1] for name, function in signatures.items()}
    requests = [
        Request(name, {key: values[key].astype(x.dtype.as_numpy_dtype) for key, x in own.items()})
        for name, own in specs.items()
    ]
    return requests + _compilations(model, plan) if plan.xla else requests


def _compilations(model: Seq2Seq, plan: Plan) -> list[Request]:
    """For each compiled length, the shortest sentence that is padded to it."""
    from keras_transformer.serving.graph.compiled import compiled_lengths

    lengths = compiled_lengths(model.translator.generator)
    texts = ["a " * count for count in range(1, lengths[-1])]
    rows, _ = model.translator.source_ids(texts, plan.limits.source_tokens)
    chosen = {bisect.bisect_left(lengths, len(row)): at for at, row in reversed([*enumerate(rows)])}
    wanted = [texts[at] for bucket, at in sorted(chosen.items()) if bucket < len(lengths)]
    return [Request(DEFAULT, {"text": np.array([text.encode()], object)}) for text in wanted]


def _token_rows(model: Seq2Seq, count: int) -> np.ndarray:
    """For the `tokens` signature of a model that reads text."""
    return np.full((count, 1), (model.source_tokenizer or model).end_id)


def write_warm_up(folder: Path, requests: list[Request]) -> None:
    import tensorflow as tf
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as records:
        for signature, inputs in requests:
            log = PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            for name, array in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
            records.write(log.SerializeToString(deterministic=True))


def read_warm_up(folder: Path) -> list[Request]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    def parsed(record: bytes) -> Request:
        request = PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        return Request(request.model_spec.signature_name, inputs)

    if not (folder / WARM_UP).is_file():
        raise InputError(f"The export at {folder} has no {WARM_UP}. Export the model again.")
    try:
        records = tf.data.TFRecordDataset(str(folder / WARM_UP)).as_numpy_iterator()
        return [parsed(record) for record in records]
    except (tf.errors.OpError, DecodeError, TypeError, ValueError):
        raise InputError(f"The export at {folder} is damaged: {WARM_UP} is unreadable.") from None
