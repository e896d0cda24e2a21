"""Translates standard input through TF Serving's gRPC API. It needs `tensorflow-serving-api`."""

import functools

import grpc
import tensorflow as tf
from client import Answers, ServerError, main
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub


def translate(texts: list[str], model: str, server: str, timeout: float) -> Answers:
    request = PredictRequest(model_spec={"name": model, "signature_name": "serving_default"})
    request.inputs["text"].CopyFrom(tf.make_tensor_proto(texts, tf.string))
    try:
        outputs = _service(server).Predict(request, timeout=timeout).outputs
    except grpc.RpcError as error:
        raise ServerError(f"{error.code().name}: {error.details()}") from None
    answers, statuses = (tf.make_ndarray(outputs[name]).tolist() for name in ("text", "status"))
    return [(text.decode(), status) for text, status in zip(answers, statuses, strict=True)]


@functools.cache
def _service(server: str) -> PredictionServiceStub:
    # Where the name stands for several replicas, requests go to each in turn.
    options = [("grpc.lb_policy_name", "round_robin"), ("grpc.max_receive_message_length", -1)]
    return PredictionServiceStub(grpc.insecure_channel(server, options))


if __name__ == "__main__":
    main(translate, port=8500)
