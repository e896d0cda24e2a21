"""The requests that TF Serving runs before it sends traffic to a new version.

A signature's first run optimizes its graph, which takes seconds.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_transformer.errors import InputError
from keras_transformer.serving.files import WARM_UP


class WarmUp(NamedTuple):
    signature: str
    inputs: dict[str, np.ndarray]


def write_warm_up(folder: Path, requests: list[WarmUp]) -> None:
    import tensorflow as tf
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as records:
        for signature, inputs in requests:
            log = PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            for name, array in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
            records.write(log.SerializeToString(deterministic=True))


def read_warm_up(folder: Path) -> list[WarmUp]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    def parsed(record: bytes) -> WarmUp:
        request = PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        return WarmUp(request.model_spec.signature_name, inputs)

    if not (folder / WARM_UP).is_file():
        raise InputError(f"The export at {folder} has no {WARM_UP}. Export the model again.")
    try:
        records = tf.data.TFRecordDataset(str(folder / WARM_UP)).as_numpy_iterator()
        return [parsed(record) for record in records]
    except (tf.errors.OpError, DecodeError, TypeError, ValueError):
        raise InputError(f"The export at {folder} is damaged: {WARM_UP} is unreadable.") from None
