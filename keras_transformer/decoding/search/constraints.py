"""Rules on the next token. A ban does not renormalize the tokens that remain.

A rule that looks at the tokens so far is a function like `_no_repeated_ngram`, and an entry in
`history_rules`. It may only lower log-probabilities, or beam search's early stop would be unsafe.
"""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_transformer.backend.tensors import INDEX, Tensor
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    State,
    Task,
    as_index,
    flat,
    flat_index,
)

# From log-probabilities [batch * width, vocab] to lower ones. Of `state.tokens`, only the first
# `state.position` columns are filled, and a row that opened with fewer tokens than others begins
# with -1s. At position 0, `state.last` is the start token.
Rule = Callable[[Tensor, State, Task], Tensor]


def history_rules(task: Task) -> list[Rule]:
    """Those that the task turns on, in the order in which they apply."""
    switches = {
        _repetition_penalty: task.repetition_penalty is not None,
        _no_repeated_ngram: task.options.no_repeat_ngram_size is not None,
    }
    return [rule for rule, is_on in switches.items() if is_on]


def allowed_log_probs(logits: Tensor, state: State, task: Task) -> Tensor:
    """From logits `[batch * width, vocab]` to `[batch, width, vocab]`, with every rule applied."""
    vocab = logits.shape[-1]
    by_sentence = (-1, state.log_probs.shape[1], vocab)
    allowed = model = ops.log_softmax(logits)
    rules = history_rules(task)
    if _repetition_penalty in rules and _penalizes_logits(task):
        allowed, rules = ops.log_softmax(_repetition_penalty(logits, state, task)), rules[1:]
    for rule in rules:
        allowed = rule(allowed, state, task)
    always, early = map(ops.convert_to_tensor, ban_tables(task, vocab))
    bans = always + early * too_short(state.position, task)
    allowed = ops.reshape(allowed, by_sentence) + bans[:, None]
    if task.forced is None:
        return allowed
    return _force(allowed, ops.reshape(model, by_sentence), state.position, task)


def ban_tables(task: Task, vocab: int) -> np.ndarray:
    """`[2, vocab]` of zero or impossible: what is always banned, and what is while `too_short`."""
    tables = np.zeros((2, vocab), "float32")
    tables[0, [task.pad_id, *task.options.banned_tokens]] = IMPOSSIBLE
    tables[1, [*task.end_ids, *task.options.blank_ids]] = IMPOSSIBLE
    return tables


def too_short(index: Tensor, task: Task) -> Tensor:
    """`[batch, 1]`: 1 where the output may not end yet, else 0."""
    return ops.cast(task.length_at(index) <= task.min_length[:, None], "float32")


def _penalizes_logits(task: Task) -> bool:
    """As transformers does, except in a beam search."""
    options = task.options
    return options.repetition_formula == "transformers" and (options.samples or options.width == 1)


def _repetition_penalty(scores: Tensor, state: State, task: Task) -> Tensor:
    """For log-probabilities, or for logits, which can be positive."""
    penalty = ops.repeat(task.repetition_penalty, state.log_probs.shape[1])[:, None]
    lowered = ops.where(scores > 0, scores / penalty, scores * penalty)
    return ops.where(_repeats(state, task, 1, scores.shape[-1]), lowered, scores)


def _no_repeated_ngram(log_probs: Tensor, state: State, task: Task) -> Tensor:
    repeats = _repeats(state, task, task.options.no_repeat_ngram_size or 0, log_probs.shape[-1])
    return ops.where(repeats, IMPOSSIBLE, log_probs)


def _history(state: State, task: Task) -> tuple[Tensor, Tensor]:
    """`state.tokens` and `state.position`, with the token at position 0 where that counts."""
    if task.start is None and task.options.repetition_formula != "transformers":
        return state.tokens, state.position
    first = task.first_inputs
    gap = ops.zeros_like(first) if task.gap is None else task.gap
    start, gap = (ops.repeat(x, state.log_probs.shape[1])[:, None] for x in (first, gap))
    history = _shifted(state.tokens, 1)
    columns = ops.arange(ops.shape(history)[1], dtype="int32")[None]
    return ops.where(ops.equal(columns, gap), as_index(start), history), state.position + 1


def _shifted(tokens: Tensor, count: int) -> Tensor:
    """After that many columns of -1. On a GPU, TensorFlow has no such `pad` for this type."""
    blanks = ops.full((ops.shape(tokens)[0], count), -1, INDEX)
    return ops.concatenate([blanks, tokens], axis=1)


def _repeats(state: State, task: Task, size: int, vocab: int) -> Tensor:
    """`[rows, vocab]`: the tokens that would complete a run of `size` that has occurred before."""
    history, index = _history(state, task)
    rows, time = ops.shape(history)
    positions = ops.arange(time, dtype="int32")
    shifted = _shifted(history, size)
    matches = ops.logical_and(positions[None] < index, history >= 0)
    for back in range(1, size):
        then = ops.take(shifted, positions + size - back, axis=1)
        now = ops.take(shifted, ops.reshape(index + size - back, (1,)), axis=1)
        matches = ops.logical_and(matches, ops.equal(then, now))
    cells = flat(flat_index(ops.maximum(history, 0), vocab))
    counts = ops.segment_sum(flat(ops.cast(matches, "float32")), cells, rows * vocab)
    return ops.reshape(counts, (-1, vocab)) > 0


def forced_token(index: Tensor, task: Task) -> Tensor:
    """`[batch, 1]`: the token that must come next, or -1."""
    forced = ops.pad(task.forced, [[0, 0], [0, 1]], constant_values=-1)
    column = ops.minimum(index, ops.shape(forced)[1] - 1)
    return ops.take(as_index(forced), ops.reshape(column, (1,)), axis=1)


def _force(allowed: Tensor, model: Tensor, index: Tensor, task: Task) -> Tensor:
    """A forced token overrides every ban. It keeps the model's score, unless it is a prompt's."""
    token = forced_token(index, task)[:, :, None]
    score = ops.where(task.length_at(index)[:, :, None] > 0, model, 0.0)
    is_token = ops.equal(ops.arange(model.shape[-1], dtype="int32"), token)
    return ops.where(token < 0, allowed, ops.where(is_token, score, IMPOSSIBLE))
