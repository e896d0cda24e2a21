"""Beam search, with live and finished hypotheses kept apart."""

from typing import Any, NamedTuple

from keras import ops, tree

from keras_transformer.backend import loops
from keras_transformer.backend.kernels import pick, take
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.replay.step import Step
from keras_transformer.decoding.search.constraints import best_continuations
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    Found,
    Method,
    Task,
    flat_index,
    is_possible,
    rows_of,
    top_k,
)


class _Beam(NamedTuple):
    position: Tensor
    last: Tensor  # [batch * beam]
    tokens: Tensor  # [batch * beam, time]
    log_probs: Tensor  # [batch, beam], best first
    cache: Any
    finished: Found


class _Candidates(NamedTuple):
    """Twice the beam, so that a full beam goes on even if every live hypothesis ends here."""

    parents: Tensor  # [batch, 2 * beam]: rows of the beam
    last: Tensor  # [batch, 2 * beam]
    tokens: Tensor  # [batch * 2 * beam, time]
    log_probs: Tensor  # [batch, 2 * beam]


def _advance(beam: _Beam, step: Step, task: Task) -> _Beam:
    logits, cache = step(beam.last, beam.position, beam.cache)
    candidates = _extend(beam, logits, task)
    length = task.length_at(beam.position)
    ends = ops.logical_and(ops.equal(candidates.last, task.end_id), length > 0)
    stops = ops.logical_or(ends, length >= task.max_length[:, None])
    finished = _keep_best(beam, candidates, stops, ends, task)
    beam = _go_on(beam.position, candidates, stops, cache, finished)
    return beam if task.options.stop_rule == "proven" else _give_up(beam, length, task)


def _can_improve(beam: _Beam, task: Task) -> Tensor:
    return ops.reshape(_best_reachable(beam, task) > beam.finished.scores[:, -1:], (-1,))


def _places(task: Task) -> int:
    """How many finished hypotheses to keep. The unproven stop rules judge by a whole beam."""
    options = task.options
    return options.n_best if options.stop_rule == "proven" else options.beam_size


def _start(cache: Any, task: Task) -> _Beam:
    batch, width, places = task.batch_size, task.options.beam_size, _places(task)
    # One hypothesis starts alive; equal ones would fill the beam with copies.
    first_only = ops.convert_to_tensor([[0.0] + [IMPOSSIBLE] * (width - 1)], "float32")
    return _Beam(
        position=ops.zeros((), "int32"),
        last=ops.full((batch * width,), task.start_id, "int32"),
        tokens=loops.empty_history([batch * width, None], task.capacity, "int32"),
        log_probs=ops.zeros((batch, 1), "float32") + first_only,
        cache=cache,
        finished=Found(
            tokens=loops.empty_history([batch * places, None], task.capacity, "int32"),
            lengths=ops.zeros((batch, places), "int32"),
            scores=ops.full((batch, places), IMPOSSIBLE, "float32"),
            truncated=ops.zeros((batch, places), "bool"),
        ),
    )


def _best_reachable(beam: _Beam, task: Task) -> Tensor:
    """`[batch, 1]`: a bound on any score still to come, which makes the early stop provable.

    Log-probabilities only fall, and the length term is monotonic, so the bound is met either by
    ending at once or at the cap.
    """
    best = beam.log_probs[:, :1]
    at_once = task.normalize(best, task.length_at(beam.position))
    return ops.maximum(at_once, task.normalize(best, task.max_length[:, None]))


def _give_up(beam: _Beam, length: Tensor, task: Task) -> _Beam:
    """Drops the live hypotheses of each sentence that meets an unproven stop rule."""
    worst = beam.finished.scores[:, -1:]
    if task.options.stop_rule == "when_full":
        over = is_possible(worst)
    else:
        over = task.normalize(beam.log_probs[:, :1], length) <= worst
    return beam._replace(log_probs=ops.where(over, IMPOSSIBLE, beam.log_probs))


def _n_best(beam: _Beam, task: Task) -> Found:
    found = beam.finished
    columns = ops.zeros_like(found.lengths[:, :1]) + ops.arange(task.options.n_best, dtype="int32")
    tokens = _rows(found.tokens, flat_index(columns, _places(task)))
    return Found(tokens, *(pick(part, columns) for part in found[1:]))


def _extend(beam: _Beam, logits: Tensor, task: Task) -> _Candidates:
    log_probs, parents, last = best_continuations(
        logits, beam.log_probs, beam.tokens, beam.position, task, 2 * task.options.beam_size
    )
    tokens = loops.append(_rows(beam.tokens, parents), _column(last), beam.position, axis=1)
    return _Candidates(parents, last, tokens, log_probs)


def _keep_best(beam: _Beam, new: _Candidates, stops: Tensor, ends: Tensor, task: Task) -> Found:
    """The best of those finished before and those that stop here."""
    old, places, count = beam.finished, _places(task), 2 * task.options.beam_size
    if task.options.stop_rule != "proven":  # Unlikely endings must not fill the places.
        stops = ops.logical_and(stops, ops.arange(count, dtype="int32") < task.options.beam_size)
    lengths = ops.zeros_like(new.last) + task.length_at(beam.position)
    scores = ops.where(stops, task.normalize(new.log_probs, lengths), IMPOSSIBLE)
    scores, best = top_k(ops.concatenate([old.scores, scores], axis=1), places)

    def chosen(before: Tensor, now: Tensor) -> Tensor:
        return pick(ops.concatenate([before, now], axis=1), best)

    old_tokens = loops.append(old.tokens, _column(ops.zeros_like(best)), beam.position, axis=1)
    tokens = ops.where(
        _column(best < places),
        _rows(old_tokens, flat_index(ops.minimum(best, places - 1), places)),
        _rows(new.tokens, flat_index(ops.maximum(best - places, 0), count)),
    )
    truncated = chosen(old.truncated, ops.logical_not(ends))
    return Found(tokens, chosen(old.lengths, lengths), scores, truncated)


def _go_on(position: Tensor, new: _Candidates, stops: Tensor, cache: Any, finished: Found) -> _Beam:
    count = new.last.shape[1]
    log_probs, best = top_k(ops.where(stops, IMPOSSIBLE, new.log_probs), count // 2)
    parents = pick(new.parents, best)
    return _Beam(
        position=position + 1,
        last=ops.reshape(pick(new.last, best), (-1,)),
        tokens=_rows(new.tokens, flat_index(best, count)),
        log_probs=log_probs,
        cache=tree.map_structure(lambda entry: _rows(entry, parents), cache),
        finished=finished,
    )


def _keep(beam: _Beam, sentences: Tensor, task: Task) -> _Beam:
    by_row = (beam.last, beam.tokens, beam.cache)
    last, tokens, cache = rows_of(by_row, sentences, task.options.beam_size)
    finished = Found(
        rows_of(beam.finished.tokens, sentences, _places(task)),
        *rows_of(beam.finished[1:], sentences),
    )
    return _Beam(beam.position, last, tokens, take(beam.log_probs, sentences), cache, finished)


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return take(tensor, ops.reshape(rows, (-1,)))


def _column(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1, 1))


BEAM_SEARCH = Method(_start, _advance, _can_improve, _n_best, _keep)
