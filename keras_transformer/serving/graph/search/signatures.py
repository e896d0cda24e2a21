"""The functions that an export serves. Each makes a `Request` of its inputs, and answers it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from keras_transformer.backend.tensors import Tensor, fresh_seeds, library_of
from keras_transformer.backend.tf.loops import in_pieces
from keras_transformer.decoding.engine import Engine, Job, at_once
from keras_transformer.decoding.search.loop import Outcome
from keras_transformer.decoding.search.task import SearchOptions
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.translator import row_seeds
from keras_transformer.requests.intake import STRINGS, Intake, Spec
from keras_transformer.requests.reading import Arrays, Text
from keras_transformer.requests.request import Answer, Pipeline, Request
from keras_transformer.requests.rows import Ids
from keras_transformer.serving.files import LANGUAGES
from keras_transformer.serving.graph.one_thread import in_stages
from keras_transformer.serving.graph.saving import at_most

_WHOLE: Spec = (None,), "int32"
_REAL: Spec = (None,), "float32"
_TARGETS = {"with_options": "prefix", "sample": "prefix", "score": "target"}
# What a signature takes beside its source and its prefix or target.
_SETTINGS = {
    "with_options": {"max_length": _WHOLE, "length_penalty": _REAL},
    "sample": {"max_length": _WHOLE, "seed": _WHOLE},
    "tokens": {"length": _WHOLE},
    LANGUAGES: {"from": STRINGS, "to": STRINGS},
}
_MOST_ID_ROWS = 65_536


def inputs_of(name: str, intake: Intake) -> dict[str, Spec]:
    return intake.inputs(_TARGETS.get(name), as_ids=name == "tokens") | _SETTINGS.get(name, {})


def serve(name: str, inputs: Arrays, pipeline: Pipeline, options: DecodingOptions) -> Arrays:
    """One signature's outputs. Given Python's pipeline and NumPy inputs, it gives the model's."""
    intake = pipeline.intake
    source = intake.received(inputs, as_ids=name == "tokens")
    if name == "score":
        scored = pipeline.score(Request(source, _target(inputs["target"], intake)), options)
        return {"score": scored.score, "length": scored.length, "status": scored.status}

    settings = {key: inputs[key] for key in _SETTINGS.get(name, ())}
    any_input = next(iter(inputs.values()))
    zeros = library_of(any_input).zeros([ops.shape(any_input)[0]], "int32")
    prefix = None
    takes_prefix = "prefix" in intake.inputs("prefix")
    if takes_prefix and name in _TARGETS:
        prefix = _target(inputs["prefix"], intake)
    elif takes_prefix and name == "n_best":  # Blank ones let it share a trace with `with_options`.
        prefix = Text(tf.zeros_like(zeros, tf.string)) if intake.tokenizer else Ids.none(zeros)
    own = settings.get("max_length"), settings.get("length_penalty")
    request = Request(source, prefix, _seeds(settings.get("seed"), options, zeros), *own)
    request = request._replace(from_=settings.get("from"), to=settings.get("to"))
    if name in ("n_best", "with_options"):
        request = request._replace(n_best=zeros + (options.n_best if name == "n_best" else 1))

    as_text = intake.tokenizer is not None and name != "tokens"
    written, scores, truncated, status, doubt = pipeline.answer(request, options, as_text)
    outputs = {"text": written} if as_text else {"tokens": _at_full_width(written, pipeline)}
    outputs |= {"score": scores, "truncated": truncated}
    outputs |= {} if doubt is None else {"confidence": 1 - doubt}
    if name != "n_best":
        outputs = {key: ranked[:, 0] for key, ranked in outputs.items()}
    return {**outputs, "status": status}


def _target(given: Tensor, intake: Intake) -> Text | Ids:
    as_ids = intake.tokenizer is None
    return Ids.unpadded(given, intake.replay.ids.pad_id) if as_ids else Text(given)


def _seeds(given: Tensor, options: DecodingOptions, zeros: Tensor) -> Tensor:
    """Never from a row's place in its batch: each gets the seed of a row that comes first."""
    if given is not None:
        return given * row_seeds(1, 1)[0]
    if options.samples and options.seed is None and not isinstance(zeros, np.ndarray):
        return fresh_seeds(tf.size(zeros))
    return zeros + row_seeds(options.seed or 0, 1)[0]


def _at_full_width(tokens: Tensor, pipeline: Pipeline) -> Tensor:
    """Always one width: a server that splits a request has to join the answers again."""
    width, pad_id = pipeline.limits.output_tokens, pipeline.intake.replay.ids.pad_id
    extra = [[0, 0], [0, 0], [0, width - ops.shape(tokens)[2]]]
    padded = tf.pad(at_most(_MOST_ID_ROWS, tokens), extra, constant_values=pad_id)
    return tf.ensure_shape(padded, [None, tokens.shape[1], width])


class InStages(Pipeline):
    """What comes before the search is a function of its own, and so is what comes after it."""

    def answer(self, request: Request, options: Any, as_text: bool) -> Answer:
        return in_stages(lambda: self.begun(request, options, as_text)[:2])


class SharedSearches:
    """Calls the engine in an export. Signatures that search alike share one traced search."""

    def __init__(self, engine: Engine, search: Callable[..., Outcome]) -> None:
        self._engine, self._search = engine, search
        self._traced: dict[Any, Any] = {}

    def search(self, job: Job, options: SearchOptions, lengths: Tensor) -> Outcome:
        if self._would_read_our_padding(lengths):
            time = ops.max(job.rows["stop_length"], initial=0)
            whole = self._engine.search_whole
            outcome = _unpadded(
                lambda x: whole(x, options, None, time), job, lengths, options.width
            )
        else:
            outcome = self._shared(job, options)
        for part in outcome.hypotheses:
            part.set_shape([None, options.n_best, None][: part.shape.rank])
        return outcome

    def log_probs(self, job: Job, lengths: Tensor) -> Tensor:
        if self._would_read_our_padding(lengths):
            return _unpadded(self._engine.log_probs, job, lengths, 1)
        return self._engine.log_probs(job)

    def _shared(self, job: Job, options: SearchOptions) -> Outcome:
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), job)
        key = (options, repr(specs))
        if key not in self._traced:
            search = functools.partial(self._search, options=options)
            self._traced[key] = tf.function(search, [specs], autograph=False)
        return self._traced[key](job)

    def _would_read_our_padding(self, lengths: Tensor) -> bool:
        return lengths is not None and not self._engine.replay.verdict.ignores_padding


def _unpadded(function: Callable[[Job], Any], job: Job, lengths: Tensor, width: int) -> Any:
    """`function(job)`, with only sources of equal length together, as in `translate`."""

    def on_piece(piece: tuple[Job, Tensor]) -> Any:
        rows, length = piece[0], ops.max(piece[1], initial=1)
        return function(rows._replace(source={"source": rows.source["source"][:, :length]}))

    return in_pieces(on_piece, (job, lengths), lengths, *at_once(width), only_equal=True)
