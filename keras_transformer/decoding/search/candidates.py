"""The best few continuations of each sentence, found without sorting the vocabulary.

The best k tokens lie in the k blocks of the vocabulary that have the highest peaks. So only a
maximum and the softmax's sum touch every logit; scores and bans are applied to those blocks alone.
"""

from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.search.constraints import (
    allowed_log_probs,
    ban_tables,
    forced_token,
    history_rules,
    too_short,
)
from keras_transformer.decoding.search.task import IMPOSSIBLE, State, Task, flat, flat_index, top_k

BLOCK = 64


def best_continuations(
    logits: Tensor, state: State, task: Task, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Summed log-probabilities, parent rows and tokens, each `[batch, count]`, best first.

    This is the top of `state.log_probs + allowed_log_probs(logits)` over each sentence's rows.
    """
    so_far, index = state.log_probs, state.position
    width, vocab = so_far.shape[1], logits.shape[1]
    if history_rules(task):
        allowed = ops.reshape(allowed_log_probs(logits, state, task), (-1, vocab))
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
    best = cells.best(scores + always + early * too_short(index, task)[:, :, None], chosen, count)
    return best if task.forced is None else _unless_forced(best, logits, log_sum, state, task)


def _unless_forced(
    best: tuple[Tensor, Tensor, Tensor], logits: Tensor, log_sum: Tensor, state: State, task: Task
) -> tuple[Tensor, Tensor, Tensor]:
    """Forced tokens come before any choice, so they continue the first hypothesis alone."""
    width, (log_probs, parents, tokens) = state.log_probs.shape[1], best
    token = forced_token(state.position, task)  # [batch, 1]
    first = flat_index(ops.zeros_like(token), width)
    own = kernels.take(flat(logits), first * logits.shape[1] + ops.maximum(token, 0))
    own = ops.where(task.length_at(state.position) > 0, own - kernels.take(log_sum, first), 0.0)
    others = [[0, 0], [0, log_probs.shape[1] - 1]]
    forced = ops.pad(state.log_probs[:, :1] + own, others, constant_values=IMPOSSIBLE)
    return (
        ops.where(token < 0, log_probs, ops.maximum(forced, IMPOSSIBLE)),
        ops.where(token < 0, parents, first),
        ops.where(token < 0, tokens, token),
    )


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
