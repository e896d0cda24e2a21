"""Rules on the next token. A ban does not renormalize the tokens that remain."""

import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.task import IMPOSSIBLE, Task, flat_index

__all__: list[str] = []


def next_log_probs(
    logits: Tensor, history: Tensor, index: Tensor, task: Task, width: int
) -> Tensor:
    """`[rows, vocab]` logits and `[rows, time]` tokens so far -> `[batch, width, vocab]`."""
    vocab = logits.shape[-1]
    model = ops.log_softmax(logits)
    allowed = _against_repeats(model, history, index, task)
    allowed = ops.reshape(allowed, (-1, width, vocab)) + _bans(index, task, vocab)[:, None]
    if task.forced is None:
        return allowed
    return _force(allowed, ops.reshape(model, (-1, width, vocab)), index, task)


def ban_tables(task: Task, vocab: int) -> np.ndarray:
    """`[2, vocab]` of zero or impossible: what is always banned, and what is while `too_short`."""
    tables = np.zeros((2, vocab), "float32")
    tables[0, [task.pad_id, *task.options.banned_tokens]] = tables[1, task.end_id] = IMPOSSIBLE
    return tables


def too_short(index: Tensor, task: Task) -> Tensor:
    """`[batch, 1]`: 1 where the output may not end yet, else 0."""
    return ops.cast(task.length_at(index) <= task.options.min_length, "float32")


def _bans(index: Tensor, task: Task, vocab: int) -> Tensor:
    always, early = map(ops.convert_to_tensor, ban_tables(task, vocab))
    return always + too_short(index, task) * early


def _against_repeats(log_probs: Tensor, history: Tensor, index: Tensor, task: Task) -> Tensor:
    penalty, size = task.options.repetition_penalty, task.options.no_repeat_ngram_size
    vocab = log_probs.shape[-1]
    if penalty != 1:
        log_probs = ops.where(_repeats(history, index, 1, vocab), log_probs * penalty, log_probs)
    if size:
        log_probs = ops.where(_repeats(history, index, size, vocab), IMPOSSIBLE, log_probs)
    return log_probs


def _repeats(history: Tensor, index: Tensor, size: int, vocab: int) -> Tensor:
    """`[rows, vocab]`: the tokens that would complete a run of `size` that has occurred before."""
    rows, time = ops.shape(history)
    positions = ops.arange(time, dtype="int32")
    shifted = ops.pad(history, [[0, 0], [size, 0]], constant_values=-1)
    matches = ops.broadcast_to(positions[None] < index, (rows, time))
    for back in range(1, size):
        then = ops.take(shifted, positions + size - back, axis=1)
        now = ops.take(shifted, ops.reshape(index + size - back, (1,)), axis=1)
        matches = ops.logical_and(matches, ops.equal(then, now))
    cells = ops.reshape(flat_index(history, vocab), (-1,))
    counts = ops.segment_sum(ops.reshape(ops.cast(matches, "float32"), (-1,)), cells, rows * vocab)
    return ops.reshape(counts, (-1, vocab)) > 0


def _force(allowed: Tensor, model: Tensor, index: Tensor, task: Task) -> Tensor:
    """A forced token overrides every ban. It keeps the model's score, unless it is a prompt's."""
    forced = ops.pad(task.forced, [[0, 0], [0, 1]], constant_values=-1)
    column = ops.minimum(index, ops.shape(forced)[1] - 1)
    token = ops.take(forced, ops.reshape(column, (1,)), axis=1)[:, :, None]
    score = ops.where(task.length_at(index)[:, :, None] > 0, model, 0.0)
    is_token = ops.equal(ops.arange(model.shape[-1], dtype="int32"), token)
    return ops.where(token < 0, allowed, ops.where(is_token, score, IMPOSSIBLE))
