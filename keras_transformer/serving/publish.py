"""From any `Servable` to a verified, numbered folder that TF Serving can load."""

import collections
import contextlib
import dataclasses
import errno
import json
import math
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import keras

from keras_transformer._version import __version__
from keras_transformer.errors import ExportError, InputError
from keras_transformer.layers.padding_probe import rounding_of
from keras_transformer.model.assets import TextAssets
from keras_transformer.paths import CARD, GRAPH, PARTIAL, local_path, sync, versions
from keras_transformer.requests.limits import MERGED_ROWS
from keras_transformer.serving import files
from keras_transformer.serving.runtime.distance import gaps, write_model_answers
from keras_transformer.serving.runtime.verify import verify_export
from keras_transformer.serving.servable import Arrays, Servable
from keras_transformer.serving.upload import upload_version
from keras_transformer.serving.warm_up import write_warm_up
from keras_transformer.serving.weights import stored_weights
from keras_transformer.status import Status
from keras_transformer.stores.copies import Copy
from keras_transformer.stores.urls import is_url

_SMALL_ENOUGH_TO_LOAD_TWICE = 2**28
_BATCHING = """\
# Read by a server started with --enable_batching --enable_per_model_batching_parameters.
max_batch_size {{ value: {rows} }}
enable_large_batch_splitting {{ value: true }}
max_execution_batch_size {{ value: {merged} }}
max_enqueued_batches {{ value: {queue} }}
batch_timeout_micros {{ value: 2000 }}
# Leave this off. With it, one request of the wrong rank aborts the server's process.
pad_variable_length_inputs: false
"""


def publish(servable: Servable, path: str | Path, about: Any, int8: bool = False) -> Path | str:
    """Writes the next version in `path`, if the server's loader answers from it as the model."""
    if is_url(path):
        with contextlib.closing(Copy(str(path))) as copy:
            own = copy.store.entry()
            _check_base(path, bool(own and not own.is_folder), bool(copy.store.entry(GRAPH)))
            copy.path.mkdir()
            _write_and_verify(servable, about, int8, copy.path)
            return upload_version(copy.path, copy.store)
    base = local_path(path)
    _check_base(base, base.exists() and not base.is_dir(), (base / GRAPH).exists())
    with staging(base) as staged:
        _write_and_verify(servable, about, int8, staged)
        return _numbered(staged)


def _check_base(base: str | Path, is_file: bool, is_saved_model: bool) -> None:
    if is_saved_model:
        raise InputError(f"{base} is itself a SavedModel. Give the folder that holds the versions.")
    if is_file:
        raise InputError(f"{base} is a file. Give a folder to hold the export's versions.")


def _write_and_verify(servable: Servable, about: Any, int8: bool, folder: Path) -> None:
    _write(servable, about, int8, folder)
    # Most of verifying is the optimizing of each signature's graph, which takes one core.
    is_small = sum(x.stat().st_size for x in folder.rglob("*")) < _SMALL_ENOUGH_TO_LOAD_TWICE
    with ThreadPoolExecutor(1) as pool:
        verified = pool.submit(verify_export, folder, repeats=1, processes=1 + is_small)
        expected = servable.expected
    served = verified.result().outputs[files.DEFAULT]
    _check_answered(served)
    if not (int8 or servable.by_chance):  # `verify_export` holds int8 to its own, looser limit.
        _compare(served, expected, servable)


@contextlib.contextmanager
def staging(base: Path) -> Iterator[Path]:
    """A folder in `base` to fill and then to `rename`. A server ignores it: it has no number."""
    staged = base / f"{PARTIAL}{uuid.uuid4().hex}"
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def rename(staged: Path, name: str) -> bool:
    """In one step, once all is on disk. False if a file or a folder with files has that name."""
    for written in (*staged.rglob("*"), staged):
        sync(written)
    try:
        sync(staged.rename(staged.with_name(name)).parent)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        return False
    return True


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, default=lambda number: number.item())
    path.write_text(f"{text}\n", "utf-8")


def _numbered(staged: Path) -> Path:
    number = max((int(version.name) for version in versions(staged.parent)), default=0) + 1
    while not rename(staged, str(number)):  # Another export took the number first.
        number += 1
    return staged.with_name(str(number))


def _write(servable: Servable, about: Any, int8: bool, folder: Path) -> None:
    from keras_transformer.serving.graph.saving import TENSORFLOW_VERSION, save_graph

    (folder / CARD).parent.mkdir()
    card = _card(servable, about)
    if int8:
        _check_answered(servable.expected)
        write_model_answers(folder, servable.expected)
    with stored_weights(servable.model, int8, servable.int8_samples() if int8 else {}) as weights:
        if int8:
            answers = None if servable.by_chance else files.MODEL_ANSWERS.name
            stated = {"type": "int8", "needs": files.INT8_NEEDS, "answers": answers}
            card["quantization"] = stated | servable.int8_measures()
        else:
            weights += servable.write_model(folder)
        save_graph(folder, servable, weights, int8)
    write_warm_up(folder, servable.warm_up())
    rows, merged = servable.limits.request_rows, MERGED_ROWS if servable.merges else 1
    batching = _BATCHING.format(rows=rows, merged=merged, queue=2 * rows // merged)
    (folder / files.BATCHING).write_text(batching)
    card["versions"] = {
        "keras_transformer": __version__,
        "keras": keras.__version__,
        "tensorflow": TENSORFLOW_VERSION,
        "tensorflow_text": metadata.version("tensorflow-text"),
    }
    write_json(folder / CARD, card)


def _card(servable: Servable, about: Any) -> dict[str, Any]:
    model, own = servable.model, servable.card()
    layers = [x for x in model.layers if not isinstance(x, keras.layers.InputLayer | TextAssets)]
    counts = collections.Counter(json.dumps(_settings(layer)) for layer in layers)
    architecture = {
        "parameters": sum(math.prod(weight.shape) for weight in model.weights),
        **own.pop("architecture", {}),
        "layers": [{"count": count, **json.loads(layer)} for layer, count in counts.items()],
    }
    return {
        "format_version": files.FORMAT_VERSION,
        "about": about,
        "signatures": list(servable.inputs),
        **own,
        "architecture": architecture,
        "limits": {name: x for name, x in dataclasses.asdict(servable.limits).items() if x},
        "quantization": None,
    }


def _settings(layer: keras.Layer) -> dict[str, Any]:
    config = {"class": type(layer).__name__}
    with contextlib.suppress(NotImplementedError):
        config |= {k: x for k, x in layer.get_config().items() if isinstance(x, int | float | str)}
    return {name: value for name, value in config.items() if name not in ("name", "trainable")}


def _check_answered(outputs: Arrays) -> None:
    if (outputs["status"] == Status.NO_ANSWER).any():
        raise ExportError(
            "The model gives no finite answer: its weights hold NaN, or the options forbid every "
            "output. Nothing was published."
        )


def _compare(served: Arrays, expected: Arrays, servable: Servable) -> None:
    for name in sorted(expected.keys() - servable.near_ties):
        by_row = gaps(expected[name], served[name], least_size=0.01)
        if not by_row.max() <= rounding_of(servable.model):
            found, own = (side[name][by_row.argmax()] for side in (served, expected))
            raise ExportError(
                f"The export's `{name}` is {found!s:.80} where the model's is {own!s:.80}. A model "
                "must give a row the same outputs in any batch, and each time. Nothing was "
                "published."
            )
