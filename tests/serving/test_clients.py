"""The example clients, against stand-ins on the loopback, and against the server if it is here."""

import functools
import http.server
import io
import json
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import support

pytestmark = pytest.mark.tensorflow

KIT = support.ROOT / "examples" / "serving"


class StandIn:
    """Answers as model "m", with capitals or the ids reversed, and not in time as "slow"."""

    def __init__(self):
        self.requests, self.released = [], threading.Event()

    def predict(self, model, signature, inputs):
        if model == "slow":
            self.released.wait(30)
        if model != "m":
            return None
        self.requests.append((signature, inputs))
        if signature == "tokens":
            tokens = [x[::-1] for x in inputs["source"]]
            return {"tokens": tokens, "status": [0, 99], "truncated": [True, False]}
        texts = inputs["text"]
        return {
            "text": [x.upper() for x in texts],
            "status": [2 * (x == "long") for x in texts],
            "truncated": [x == "ü" for x in texts],
        }


def rest_server(stand_in):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            model = self.path.removeprefix("/v1/models/").removesuffix(":predict")
            answer = {"error": "Servable not found"}
            inputs = {name: [x[name] for x in body["instances"]] for name in body["instances"][0]}
            if found := stand_in.predict(model, body["signature_name"], inputs):
                rows = zip(*found.values(), strict=True)
                answer = {"predictions": [dict(zip(found, row, strict=True)) for row in rows]}
            if model != "slow":
                self.send_response_only(200 if found else 404)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server.server_port, lambda: (server.shutdown(), server.server_close())


def grpc_server(stand_in):
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2
    from tensorflow_serving.apis import prediction_service_pb2_grpc as service

    class Servicer(service.PredictionServiceServicer):
        def Predict(self, request, context):
            assert {tf.as_dtype(tensor.dtype) for tensor in request.inputs.values()} <= {
                tf.string,
                tf.int32,
            }
            inputs = {
                name: [text.decode() for text in x.string_val] or tf.make_ndarray(x).tolist()
                for name, x in request.inputs.items()
            }
            asked = request.model_spec
            if not (found := stand_in.predict(asked.name, asked.signature_name, inputs)):
                context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found")
            outputs = {name: tf.make_tensor_proto(column) for name, column in found.items()}
            return predict_pb2.PredictResponse(outputs=outputs)

    server = grpc.server(ThreadPoolExecutor(2))
    service.add_PredictionServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return port, lambda: server.stop(0).wait()


@pytest.fixture
def client(monkeypatch, capsys):
    """Runs a client as a script, and gives its error, its output and its warnings."""
    monkeypatch.syspath_prepend(KIT)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(kind, port, *arguments, lines=b"a\n"):
        monkeypatch.setattr(sys, "argv", ["", *arguments, "--server", f"127.0.0.1:{port}"])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
        try:
            runpy.run_path(KIT / f"{kind}_client.py", run_name="__main__")
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()
        return None, *capsys.readouterr()

    return run


@pytest.fixture(params=[("rest", rest_server), ("grpc", grpc_server)], ids=["rest", "grpc"])
def served(request, client):
    """A client of a stand-in, and the requests that reach it."""
    (kind, start), stand_in = request.param, StandIn()
    port, stop = start(stand_in)
    yield functools.partial(client, kind, port), stand_in.requests
    stand_in.released.set()
    stop()


def test_a_client_batches_times_out_and_shows_errors(served):
    client, requests = served
    error, out, err = client("m", "--batch-size", "2", lines="\ufeffa\r\n\nlong\nü".encode())
    assert (error, out) == (None, "A\n\nLONG\nÜ\n") and "line 3: it was too long" in err
    assert "line 4: its output is truncated" in err and err.count("warning") == 2
    assert requests == [("serving_default", {"text": x}) for x in (["a", ""], ["long", "ü"])]
    assert client("other")[0].endswith(": Servable not found")
    late = client("slow", "--timeout", "0.2")[0]
    assert "timed out" in late or "DEADLINE_EXCEEDED" in late


def test_a_client_pads_ids_to_the_agreed_width_and_sends_no_empty_request(served):
    client, requests = served
    assert client("m", lines=b"") == (None, "", "")
    assert "at most 2 token ids" in client("m", "--width", "2", lines=b"5 6 3\n")[0]
    assert "token ids" in client("m", "--width", "2", lines=b"dog\n")[0]
    error, out, err = client("m", "--width", "4", "--pad-id", "1", lines=b"5 6 3\n0 3\n")
    assert (error, out) == (None, "3 6 5\n3 0\n")
    assert err.splitlines() == [
        "warning: line 1: its output is truncated: it was cut at its length cap",
        "warning: line 2: it has the status 99",
    ]
    assert requests == [("tokens", {"source": [[5, 6, 3, 1], [0, 3, 1, 1]], "length": [3, 2]})]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="no tensorflow_model_server on PATH"
)
def test_both_clients_translate_through_the_real_server(client, version, exported):
    ports = dict(zip(("grpc", "rest"), free_ports(2), strict=True))
    flags = [f"--port={ports['grpc']}", f"--rest_api_port={ports['rest']}", "--model_name=m"]
    flags += ["--enable_batching=true", "--enable_per_model_batching_parameters=true"]
    command = ["tensorflow_model_server", *flags, f"--model_base_path={version.parent}"]
    texts = ["", *(source for source, _ in support.number_pairs(99))]  # The server splits these.
    lines, expected = (
        "".join(f"{x}\n" for x in side) for side in (texts, exported.translate(texts))
    )
    with subprocess.Popen(command) as server:
        try:
            deadline = time.monotonic() + 120
            while client("rest", ports["rest"], "m")[0]:
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.5)
            for kind, port in ports.items():
                done = client(kind, port, "m", "--batch-size", "100", lines=lines.encode())
                assert done[:2] == (None, expected)
                assert "not found" in client(kind, port, "other")[0].lower()
        finally:
            server.kill()
