"""From any signatures to a verified, numbered folder that TF Serving can load."""

import contextlib
import dataclasses
import errno
import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer._version import __version__
from keras_transformer.errors import InputError
from keras_transformer.paths import CARD, PARTIAL, local_path, sync, versions
from keras_transformer.serving.files import (
    BATCHING,
    FORMAT_VERSION,
    INT8_NEEDS,
    MODEL_ANSWERS,
)
from keras_transformer.serving.runtime.distance import write_model_answers
from keras_transformer.serving.runtime.verify import Verification, verify_export
from keras_transformer.serving.warm_up import WarmUp, write_warm_up

_SMALL_ENOUGH_TO_LOAD_TWICE = 2**28


@dataclasses.dataclass(frozen=True)
class Int8:
    """What a version with int8 weights is held against."""

    answers: dict[str, np.ndarray] | None  # The model's, to the first warm-up. None if by chance.
    measures: dict[str, float]

    def card(self) -> dict[str, Any]:
        answers = MODEL_ANSWERS.name if self.answers else None
        return {"type": "int8", "needs": INT8_NEEDS, "answers": answers, **self.measures}


@dataclasses.dataclass(frozen=True)
class Servable:
    """What a version holds, whatever kind of model is behind it."""

    signatures: dict[str, Any]  # Concrete functions, by name.
    weights: list[Any]  # Variables or arrays, stored in this order.
    modules: list[Any]  # Whatever else the functions use, such as a tokenizer's tables.
    warm_up: list[WarmUp]
    card: dict[str, Any]
    merged_rows: int  # How many rows of different clients a server may run together.
    request_rows: int
    int8: Int8 | None = None


def publish(
    path: str | Path,
    build: Callable[[Path], Servable],
    check: Callable[[Servable, Callable[[], Verification]], None],
    about: Mapping[str, Any] | None = None,
) -> Path:
    """Writes the next version in `path`, and returns its folder.

    Args:
        build: Is given the new folder, in which it may put files of its own.
        check: Raises to keep the version from being published. It runs while another process
            verifies the version, and its second argument waits for the result.
        about: The owner's facts for the card.
    """
    base, about = local_path(path), _plain_json(about)
    with _staging(base) as staged:
        (staged / CARD).parent.mkdir()
        servable = build(staged)
        _write(servable, about, staged)
        with ThreadPoolExecutor(1) as pool:
            verified = pool.submit(verify_export, staged, repeats=1, processes=_verifiers(staged))
            check(servable, verified.result)
        verified.result()
        return _numbered(staged)


def _verifiers(folder: Path) -> int:
    """Most of verifying is the optimizing of each signature's graph, which takes one core."""
    size = sum(file.stat().st_size for file in folder.rglob("*"))
    return 2 if size < _SMALL_ENOUGH_TO_LOAD_TWICE else 1


def _plain_json(about: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        text = json.dumps({**(about or {})}, allow_nan=False, ensure_ascii=False, default=float)
        return json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`about` must be a dict that JSON can hold: {error}.") from None


@contextlib.contextmanager
def _staging(base: Path) -> Iterator[Path]:
    """A folder beside the versions. The server ignores it, as its name is not a number."""
    if (base / "saved_model.pb").exists():
        raise InputError(f"{base} is itself a SavedModel. Give the folder that holds the versions.")
    if base.exists() and not base.is_dir():
        raise InputError(f"{base} is a file. Give a folder to hold the export's versions.")
    staged = base / f"{PARTIAL}{uuid.uuid4().hex}"
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _write(servable: Servable, about: dict[str, Any], folder: Path) -> None:
    from keras_transformer.serving.graph.saving import TENSORFLOW_VERSION, save_graph

    int8 = servable.int8
    save_graph(folder, servable.signatures, servable.weights, servable.modules, steady=bool(int8))
    if int8 and int8.answers:
        write_model_answers(folder, int8.answers)
    write_warm_up(folder, servable.warm_up)
    (folder / BATCHING).write_text(_batching(servable.merged_rows, servable.request_rows))
    libraries = {
        "keras_transformer": __version__,
        "keras": keras.__version__,
        "tensorflow": TENSORFLOW_VERSION,
        "tensorflow_text": metadata.version("tensorflow-text"),
    }
    card = {
        "format_version": FORMAT_VERSION,
        "about": about,
        **servable.card,
        "quantization": int8 and int8.card(),
        "versions": libraries,
    }
    text = json.dumps(card, indent=2, ensure_ascii=False, default=lambda number: number.item())
    (folder / CARD).write_text(f"{text}\n", "utf-8")


def _batching(merged_rows: int, request_rows: int) -> str:
    """TF Serving's `BatchingParameters`, as text."""
    return f"""\
# Read by a server started with --enable_batching --enable_per_model_batching_parameters.
max_batch_size {{ value: {request_rows} }}
enable_large_batch_splitting {{ value: true }}
max_execution_batch_size {{ value: {merged_rows} }}
max_enqueued_batches {{ value: {2 * request_rows // merged_rows} }}
batch_timeout_micros {{ value: 2000 }}
# Leave this off. With it, one request of the wrong rank aborts the server's process.
pad_variable_length_inputs: false
"""


def _numbered(staged: Path) -> Path:
    for written in (*staged.rglob("*"), staged):
        sync(written)
    number = max((int(version.name) for version in versions(staged.parent)), default=0) + 1
    while True:
        try:
            version = staged.rename(staged.with_name(str(number)))
        except OSError as error:  # Another export took the number first.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            number += 1
        else:
            sync(version.parent)
            return version
