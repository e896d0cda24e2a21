"""Rules on the next token. A ban does not renormalize the tokens that remain."""

import numpy as np
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.search.task import IMPOSSIBLE, Task, flat_index, top_k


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


BLOCK = 64


def best_continuations(
    logits: Tensor, so_far: Tensor, history: Tensor, index: Tensor, task: Task, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Summed log-probabilities, parent rows and tokens, each `[batch, count]`, best first.

    `logits` is `[batch * width, vocab]`, and `so_far` the `[batch, width]` sums before this step.
    """
    width, vocab, options = so_far.shape[1], logits.shape[1], task.options
    if task.forced is not None or options.no_repeat_ngram_size or options.repetition_penalty != 1:
        allowed = ops.reshape(next_log_probs(logits, history, index, task, width), (-1, vocab))
        cells = _Blocks(allowed, width)
        return cells.best(*cells.highest(so_far, count), count)
    cells = _Blocks(logits, width)
    log_sum = kernels.log_sum_exp(logits, ops.max(cells.peaks, axis=1))
    always, early = (table.reshape(-1, BLOCK) for table in ban_tables(task, cells.padded_vocab))
    # A block's peak may be a banned token, so each such block calls for one more.
    spare = width * int((always + early).any(axis=1).sum())
    scores, chosen = cells.highest(so_far - ops.reshape(log_sum, (-1, width)), count + spare)
    always, early = (
        kernels.take(ops.convert_to_tensor(table), chosen % cells.per_row)
        for table in (always, early)
    )
    return cells.best(scores + always + early * too_short(index, task)[:, :, None], chosen, count)


class _Blocks:
    """`[batch * width, vocab]` scores, cut into blocks."""

    def __init__(self, scores: Tensor, width: int) -> None:
        self._width, self._vocab = width, scores.shape[1]
        self.per_row = -(-self._vocab // BLOCK)
        self.padded_vocab = self.per_row * BLOCK
        if missing := self.padded_vocab - self._vocab:
            scores = ops.pad(scores, [[0, 0], [0, missing]], constant_values=8 * IMPOSSIBLE)
        self._blocks = ops.reshape(scores, (-1, BLOCK))
        self.peaks = ops.reshape(ops.max(self._blocks, axis=1), (-1, self.per_row))

    def highest(self, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each sentence's best blocks once `offsets` are added to its rows, and their numbers."""
        per_sentence = self._width * self.per_row
        peaks = ops.reshape(self.peaks + ops.reshape(offsets, (-1, 1)), (-1, per_sentence))
        chosen = flat_index(top_k(peaks, min(count, per_sentence))[1], per_sentence)
        offsets = kernels.take(ops.reshape(offsets, (-1, 1)), chosen // self.per_row)
        return kernels.take(self._blocks, chosen) + offsets, chosen

    def best(self, scores: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        scores, cells = top_k(ops.reshape(scores, (-1, scores.shape[1] * BLOCK)), count)
        block = kernels.pick(chosen, cells // BLOCK)
        tokens = ops.minimum(block % self.per_row * BLOCK + cells % BLOCK, self._vocab - 1)
        return ops.maximum(scores, IMPOSSIBLE), block // self.per_row, tokens
