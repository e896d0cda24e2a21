"""Translates standard input through TF Serving's gRPC API. It needs `tensorflow-serving-api`."""

import argparse
import functools
from typing import Any

import grpc
import tensorflow as tf
from client import Columns, ServerError, main
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub


def predict(signature: str, inputs: Columns, flags: argparse.Namespace) -> Columns:
    request = PredictRequest(model_spec={"name": flags.model, "signature_name": signature})
    for name, column in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(column))  # Strings, or int32.
    try:
        outputs = _service(flags.server).Predict(request, timeout=flags.timeout).outputs
    except grpc.RpcError as error:
        raise ServerError(f"{error.code().name}: {error.details()}") from None
    return {name: _column(tensor) for name, tensor in outputs.items()}


def _column(tensor: Any) -> list[Any]:
    return [x.decode() if isinstance(x, bytes) else x for x in tf.make_ndarray(tensor).tolist()]


@functools.cache
def _service(server: str) -> PredictionServiceStub:
    # Where the name stands for several replicas, requests go to each in turn.
    options = [("grpc.lb_policy_name", "round_robin"), ("grpc.max_receive_message_length", -1)]
    return PredictionServiceStub(grpc.insecure_channel(server, options))


if __name__ == "__main__":
    main(predict, port=8500)
