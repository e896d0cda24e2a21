"""Translates standard input through TF Serving's REST API, with the standard library alone."""

import argparse
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request

from client import Columns, ServerError, main


def predict(signature: str, inputs: Columns, flags: argparse.Namespace) -> Columns:
    rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    request = urllib.request.Request(
        f"http://{flags.server}/v1/models/{urllib.parse.quote(flags.model)}:predict",
        json.dumps({"signature_name": signature, "instances": rows}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=flags.timeout) as response:
            answers = json.load(response)["predictions"]
        return {name: [answer[name] for answer in answers] for name in answers[0]}
    except urllib.error.HTTPError as error:
        raise ServerError(f"HTTP {error.code}: {_message(error.read())}") from None
    except (OSError, http.client.HTTPException) as error:
        raise ServerError(getattr(error, "reason", error)) from None
    except (ValueError, LookupError, TypeError):
        raise ServerError("the answer is not that of an export") from None


def _message(body: bytes) -> str:
    try:
        return json.loads(body)["error"]
    except (ValueError, KeyError, TypeError):  # A proxy's page, perhaps.
        return body.decode(errors="replace")[:200]


if __name__ == "__main__":
    main(predict, port=8501)
