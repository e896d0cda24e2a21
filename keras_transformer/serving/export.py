"""Writes a model as the next numbered SavedModel in a folder that TF Serving watches."""

import contextlib
import errno
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras

from keras_transformer.backend.tensors import NAME
from keras_transformer.errors import InputError, cause
from keras_transformer.model.blueprint import write_blueprint
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.paths import PARTIAL, local_path, sync, versions
from keras_transformer.serving.card import card_text
from keras_transformer.serving.comparison import compare, own_answers
from keras_transformer.serving.files import BATCHING, CARD, DEFAULT
from keras_transformer.serving.graph.limits import batching_parameters
from keras_transformer.serving.graph.plan import Plan
from keras_transformer.serving.runtime.verify import verify_export
from keras_transformer.serving.warm_up import Request, requests_for, write_warm_up


def export(
    model: keras.Model,
    path: str | Path,
    *,
    signatures: Sequence[str] | None = None,
    sampling: Mapping[str, Any] | None = None,
    about: Mapping[str, Any] | None = None,
    xla: bool = False,
    **options: Any,
) -> Path:
    """Publishes the model, with its tokenizer and search, as `path/N` for the next free N.

    The export must first pass `verify_export` and answer as the model does. Only then does it
    get its number.

    Args:
        model: A `Seq2Seq`, or a plain model with `source` and `target` inputs.
        path: The folder of versions, such as `saved_models/en_de`.
        signatures: Those to write beside `serving_default`. By default all: `n_best`,
            `with_options`, `sample`, `score` and `tokens`. Fewer export and load sooner.
        sampling: The `temperature`, `top_k` and `top_p` of `sample`. By default those of
            `options`, or else `top_k=10`.
        about: Facts for the model card, such as the data's credit and licence, and a score.
        xla: Also compile the search for requests of one short sentence. That pays for small
            models, and the server must then be started with `--xla_cpu_compilation_enabled=true`.
        **options: See `DecodingOptions`. They are fixed in the export. `n_best` is the length of
            that signature's lists, and by default the beam's size.

    Returns:
        The new version's folder.
    """
    if NAME != "tensorflow":
        raise InputError(
            f"Exporting needs the TensorFlow backend, not {NAME}. Save the model, "
            "and export it with KERAS_BACKEND=tensorflow."
        )
    model = model if isinstance(model, Seq2Seq) else Seq2Seq.from_model(model)
    base, plan = local_path(path), Plan.of(model, options, signatures, sampling, xla)
    card = card_text(model, plan, about)
    with _staging(base) as staged:
        (staged / CARD).parent.mkdir()
        (staged / CARD).write_text(card, "utf-8")
        _check(model, plan, staged, _write(model, plan, staged))
        return _publish(staged)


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


def _write(model: Seq2Seq, plan: Plan, folder: Path) -> Request:
    """Writes the graph, the variables and the server's files. Returns the default's warm-up."""
    import tensorflow as tf

    from keras_transformer.serving.compaction import compact
    from keras_transformer.serving.graph.signatures import Signatures

    builder = Signatures(model, plan)
    signatures, module = builder.trace(), tf.Module()
    module.tokenizers = builder.tokenizers
    # The bare variables and no others: Keras's wrappers are lost on the server's loader, and the
    # model would bring its optimizer's slots along.
    module.weights = [*(w.value for w in model.weights), *map(tf.Variable, _others(model, folder))]
    module.captured = [v for function in signatures.values() for v in function.variables]
    no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), signatures, no_gradients)
    compact(folder)
    requests = requests_for(model, plan, signatures)
    write_warm_up(folder, requests)
    (folder / BATCHING).write_text(batching_parameters(plan.merges))
    return requests[0]


def _others(model: Seq2Seq, folder: Path) -> list[Any]:
    try:
        return write_blueprint(model, folder)
    except (NotImplementedError, TypeError, ValueError) as error:
        warnings.warn(
            f"This export will not load back as a Keras model, since Keras cannot save the model: "
            f"{cause(error)}",
            stacklevel=4,
        )
        return []


def _check(model: Seq2Seq, plan: Plan, folder: Path, request: Request) -> None:
    with ThreadPoolExecutor(1) as pool:  # Another process verifies while this one decodes.
        verified = pool.submit(verify_export, folder, repeats=1)
        own = own_answers(model, request.inputs, plan.default)
    compare(model, own, verified.result().outputs[DEFAULT], plan.default)


def _publish(staged: Path) -> Path:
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
