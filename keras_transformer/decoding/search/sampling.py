"""Greedy search and sampling: each hypothesis follows one path, and none overtakes another."""

from typing import Any

from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.search.candidates import best_continuations
from keras_transformer.decoding.search.constraints import allowed_log_probs
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    Finished,
    Search,
    State,
    Step,
    Task,
    as_index,
    flat,
    is_possible,
    top_k,
)


def follow_paths(step: Step, cache: Any, task: Task) -> Search:
    """`n_best` samples for each sentence or, if the options do not sample, the greedy output."""
    width = task.options.width

    def advance(state: State, task: Task) -> State:
        index = state.position
        logits, cache = step(state.last, index, state.cache)  # [batch * width, vocab]
        if task.options.samples:
            log_probs, last = _draw(logits, state, task)  # [batch, width]
        else:
            log_probs, _, last = best_continuations(logits, state, task, 1)
        tokens = loops.append(state.tokens, flat(last)[:, None], index, axis=1)

        # A path has its own place among the finished, which it fills once.
        matched = task.matched(state, last)
        stops, *ending = task.endings(last, matched, log_probs, index)
        fills = stops & is_possible(state.log_probs)
        pairs = zip(ending, state.finished[1:], strict=True)
        finished = Finished(
            ops.reshape(tokens, (-1, width, ops.shape(tokens)[1])),
            *(ops.where(fills, new, old) for new, old in pairs),
        )
        log_probs = ops.where(stops, IMPOSSIBLE, log_probs)
        unfinished = ops.any(is_possible(log_probs), axis=1)
        live = flat(last), tokens, cache, log_probs, matched
        return State(index + 1, *live, finished, unfinished, state.steps)

    return Search(advance, State.start(cache, task, [0.0] * width, width))


def _draw(logits: Tensor, state: State, task: Task) -> tuple[Tensor, Tensor]:
    """Each path's summed log-probability with its next token, and that token."""
    width, vocab = task.options.width, logits.shape[-1]
    allowed = allowed_log_probs(logits, state, task)  # [batch, width, vocab]
    log_probs, tokens = top_k(allowed, min(task.options.top_k or vocab, vocab))
    gaps = (log_probs - log_probs[:, :, :1]) / task.temperature[:, None, None]
    probs = ops.softmax(gaps) * ops.cast(is_possible(log_probs), "float32")
    if task.top_p is not None:
        probs = ops.where(ops.cumsum(probs, axis=2) - probs < task.top_p[:, None, None], probs, 0.0)

    # Invert the cumulative distribution at a uniform number.
    paths = _mix(as_index(task.seed[:, None])) + as_index(ops.arange(width))[None]
    position = state.position if task.gap is None else state.position - task.gap[:, None]
    bits = ops.bitwise_and(_mix(_mix(paths) + as_index(position)), 2**24 - 1)
    uniform, cumulative = ops.cast(bits, "float32")[:, :, None] / 2**24, ops.cumsum(probs, axis=2)
    passed = ops.logical_and(cumulative <= uniform * cumulative[:, :, -1:], probs > 0)
    rank, kept = (ops.sum(as_index(x), axis=2) for x in (passed, probs > 0))
    rank = flat(ops.maximum(ops.minimum(rank, kept - 1), 0))[:, None]

    def drawn(ranked: Tensor) -> Tensor:
        by_path = ops.reshape(ranked, (-1, ranked.shape[2]))
        return ops.reshape(kernels.pick(by_path, rank), (-1, width))

    return state.log_probs + drawn(log_probs), drawn(tokens)


def _mix(bits: Tensor) -> Tensor:
    """Scrambles the low 32 bits with MurmurHash3's finalizer.

    `keras.random` takes no tensor as a seed. A hash also makes each row's draws its own, whatever
    else is in the batch, and the same on every backend.
    """

    def fold(bits: Tensor, shift: int) -> Tensor:
        high = ops.bitwise_and(ops.right_shift(bits, shift), 2 ** (32 - shift) - 1)
        return ops.bitwise_xor(bits, high)

    bits = fold(bits, 16) * (0x85EBCA6B - 2**32)
    bits = fold(bits, 13) * (0xC2B2AE35 - 2**32)
    return fold(bits, 16)
