"""Beam search, with live and finished hypotheses kept apart."""

from typing import Any, NamedTuple

from keras import ops, tree

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.constraints import next_log_probs
from keras_transformer.decoding.step import Step
from keras_transformer.decoding.task import IMPOSSIBLE, Found, Task, flat_index, pick, top_k

__all__: list[str] = []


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


def beam_search(step: Step, cache: Any, task: Task) -> Found:
    def advance(beam: _Beam) -> _Beam:
        logits, cache = step(beam.last, beam.position, beam.cache)
        candidates = _extend(beam, logits, task)
        length = task.length_at(beam.position)
        ends = ops.logical_and(ops.equal(candidates.last, task.end_id), length > 0)
        stops = ops.logical_or(ends, length >= task.max_length[:, None])
        finished = _keep_best(beam, candidates, stops, ends, task)
        return _go_on(beam.position, candidates, stops, cache, finished)

    def can_improve(beam: _Beam) -> Tensor:
        return ops.any(_best_reachable(beam, task) > beam.finished.scores[:, -1:])

    return loops.while_loop(can_improve, advance, _start(cache, task)).finished


def _start(cache: Any, task: Task) -> _Beam:
    batch, width, n_best = task.batch_size, task.options.beam_size, task.options.n_best
    # One hypothesis starts alive; equal ones would fill the beam with copies.
    first_only = ops.convert_to_tensor([[0.0] + [IMPOSSIBLE] * (width - 1)], "float32")
    return _Beam(
        position=ops.zeros((), "int32"),
        last=ops.full((batch * width,), task.start_id, "int32"),
        tokens=loops.empty_history([batch * width, None], task.capacity, "int32"),
        log_probs=ops.zeros((batch, 1), "float32") + first_only,
        cache=cache,
        finished=Found(
            tokens=loops.empty_history([batch * n_best, None], task.capacity, "int32"),
            lengths=ops.zeros((batch, n_best), "int32"),
            scores=ops.full((batch, n_best), IMPOSSIBLE, "float32"),
            truncated=ops.zeros((batch, n_best), "bool"),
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


def _extend(beam: _Beam, logits: Tensor, task: Task) -> _Candidates:
    width, vocab = task.options.beam_size, logits.shape[-1]
    totals = beam.log_probs[:, :, None] + next_log_probs(
        logits, beam.tokens, beam.position, task, width
    )
    log_probs, cells = top_k(ops.reshape(totals, (-1, width * vocab)), 2 * width)
    parents, last = flat_index(cells // vocab, width), cells % vocab
    tokens = loops.append(_rows(beam.tokens, parents), _column(last), beam.position, axis=1)
    return _Candidates(parents, last, tokens, ops.maximum(log_probs, IMPOSSIBLE))


def _keep_best(beam: _Beam, new: _Candidates, stops: Tensor, ends: Tensor, task: Task) -> Found:
    """The best of those finished before and those that stop here."""
    old, n_best, count = beam.finished, task.options.n_best, 2 * task.options.beam_size
    lengths = ops.zeros_like(new.last) + task.length_at(beam.position)
    scores = ops.where(stops, task.normalize(new.log_probs, lengths), IMPOSSIBLE)
    scores, best = top_k(ops.concatenate([old.scores, scores], axis=1), n_best)

    def chosen(before: Tensor, now: Tensor) -> Tensor:
        return pick(ops.concatenate([before, now], axis=1), best)

    old_tokens = loops.append(old.tokens, _column(ops.zeros_like(best)), beam.position, axis=1)
    tokens = ops.where(
        _column(best < n_best),
        _rows(old_tokens, flat_index(ops.minimum(best, n_best - 1), n_best)),
        _rows(new.tokens, flat_index(ops.maximum(best - n_best, 0), count)),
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


def _rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return ops.take(tensor, ops.reshape(rows, (-1,)), axis=0)


def _column(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1, 1))
