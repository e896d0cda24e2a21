"""Translates standard input through TF Serving's REST API, with the standard library alone."""

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request

from client import Answers, ServerError, main


def translate(texts: list[str], model: str, server: str, timeout: float) -> Answers:
    request = urllib.request.Request(
        f"http://{server}/v1/models/{urllib.parse.quote(model)}:predict",
        json.dumps({"instances": texts}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return [(row["text"], row["status"]) for row in json.load(response)["predictions"]]
    except urllib.error.HTTPError as error:
        raise ServerError(f"HTTP {error.code}: {_message(error.read())}") from None
    except (OSError, http.client.HTTPException) as error:
        raise ServerError(getattr(error, "reason", error)) from None
    except (ValueError, KeyError, TypeError):
        raise ServerError("the answer is not that of an export that writes text") from None


def _message(body: bytes) -> str:
    try:
        return json.loads(body)["error"]
    except (ValueError, KeyError, TypeError):  # A proxy's page, perhaps.
        return body.decode(errors="replace")[:200]


if __name__ == "__main__":
    main(translate, port=8501)
