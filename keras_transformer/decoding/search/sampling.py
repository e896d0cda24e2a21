"""Greedy search and sampling: each row follows one path, and none overtakes another."""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.kernels import pick
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.step import Step
from keras_transformer.decoding.search.constraints import best_continuations, next_log_probs
from keras_transformer.decoding.search.task import (
    Found,
    Method,
    Task,
    flat_index,
    is_possible,
    rows_of,
    top_k,
)


class _Paths(NamedTuple):
    position: Tensor
    tokens: Tensor  # [batch * n_best, time]
    cache: Any
    last: Tensor  # This and the rest are [batch, n_best].
    log_probs: Tensor
    lengths: Tensor
    alive: Tensor
    ended: Tensor


def _advance(paths: _Paths, step: Step, task: Task) -> _Paths:
    logits, cache = step(ops.reshape(paths.last, (-1,)), paths.position, paths.cache)
    log_probs, last = _choose(logits, paths, task)
    length = task.length_at(paths.position)
    ends = ops.logical_and(ops.equal(last, task.end_id), length > 0)
    goes_on = ops.logical_and(ops.logical_not(ends), length < task.max_length[:, None])
    return _Paths(
        position=paths.position + 1,
        tokens=loops.append(paths.tokens, ops.reshape(last, (-1, 1)), paths.position, axis=1),
        cache=cache,
        last=last,
        log_probs=ops.where(paths.alive, log_probs, paths.log_probs),
        lengths=ops.where(paths.alive, length, paths.lengths),
        alive=ops.logical_and(paths.alive, goes_on),
        ended=ops.where(paths.alive, ends, paths.ended),
    )


def _start(cache: Any, task: Task) -> _Paths:
    shape = (task.batch_size, task.options.n_best)
    return _Paths(
        position=ops.zeros((), "int32"),
        tokens=loops.empty_history([shape[0] * shape[1], None], task.capacity, "int32"),
        cache=cache,
        last=ops.full(shape, task.start_id, "int32"),
        log_probs=ops.zeros(shape, "float32"),
        lengths=ops.zeros(shape, "int32"),
        alive=ops.ones(shape, "bool"),
        ended=ops.zeros(shape, "bool"),
    )


def _unfinished(paths: _Paths, task: Task) -> Tensor:
    return ops.any(paths.alive, axis=1)


def _keep(paths: _Paths, sentences: Tensor, task: Task) -> _Paths:
    by_row = rows_of(paths[1:3], sentences, task.options.n_best)
    return _Paths(paths.position, *by_row, *rows_of(paths[3:], sentences))


def _best_first(paths: _Paths, task: Task) -> Found:
    width = task.options.n_best
    scores, order = top_k(task.normalize(paths.log_probs, paths.lengths), width)
    tokens = ops.take(paths.tokens, ops.reshape(flat_index(order, width), (-1,)), axis=0)
    truncated = ops.logical_not(pick(paths.ended, order))
    return Found(tokens, pick(paths.lengths, order), scores, truncated)


def _choose(logits: Tensor, paths: _Paths, task: Task) -> tuple[Tensor, Tensor]:
    """Each path's summed log-probability with its next token, and that token."""
    width, position = task.options.n_best, paths.position
    if not task.options.samples:
        return best_continuations(logits, paths.log_probs, paths.tokens, position, task, 1)[::2]
    choices = next_log_probs(logits, paths.tokens, position, task, width)
    choices = ops.reshape(choices, (-1, logits.shape[-1]))
    bits = mix(mix(mix(task.seed[:, None]) + ops.arange(width, dtype="int32")[None]) + position)
    uniform = ops.cast(ops.bitwise_and(bits, 2**24 - 1), "float32") / 2**24
    token = _sample(choices, ops.reshape(uniform, (-1, 1)), task.options)
    gain, token = (ops.reshape(x, (-1, width)) for x in (pick(choices, token), token))
    return paths.log_probs + gain, token


def _sample(log_probs: Tensor, uniform: Tensor, options: DecodingOptions) -> Tensor:
    """Inverts each row's cumulative distribution at `uniform`."""
    vocab = log_probs.shape[-1]
    log_probs, tokens = top_k(log_probs, min(options.top_k or vocab, vocab))
    gaps = (log_probs - log_probs[:, :1]) / (options.temperature or 1.0)
    probs = ops.softmax(gaps) * ops.cast(is_possible(log_probs), "float32")
    if options.top_p is not None and options.top_p < 1:
        probs = ops.where(ops.cumsum(probs, axis=1) - probs < options.top_p, probs, 0.0)
    cumulative = ops.cumsum(probs, axis=1)
    passed = ops.logical_and(cumulative <= uniform * cumulative[:, -1:], probs > 0)
    rank, kept = (ops.sum(ops.cast(x, "int32"), 1, keepdims=True) for x in (passed, probs > 0))
    return pick(tokens, ops.maximum(ops.minimum(rank, kept - 1), 0))


def mix(bits: Tensor) -> Tensor:
    """Scrambles int32s with MurmurHash3's finalizer.

    `keras.random` takes no tensor as a seed. A hash also makes each row's draws its own, whatever
    else is in the batch, and the same on every backend.
    """

    def fold(bits: Tensor, shift: int) -> Tensor:
        high = ops.bitwise_and(ops.right_shift(bits, shift), 2 ** (32 - shift) - 1)
        return ops.bitwise_xor(bits, high)

    bits = fold(bits, 16) * (0x85EBCA6B - 2**32)
    bits = fold(bits, 13) * (0xC2B2AE35 - 2**32)
    return fold(bits, 16)


SINGLE_PATHS = Method(_start, _advance, _unfinished, _best_first, _keep)
