"""Reads the tokens that each output opens with, a prompt or a prefix, before its search begins.

They are known, so the model can take them all in one pass, and once for a whole beam. Openings
differ in length, yet a search has one index for all rows. So it goes on from the end of the
longest, and a shorter one begins after a gap. In the cache, attention hides the gap. In the
search's own history, it counts as part of the prompt.

    cache      <s> a  b  c        history   a b c d        the index is 4
                .  . <s> e                  . . e f        this row is at position 2
"""

import dataclasses
from typing import Any

from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import INDEX, Tensor
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    State,
    Task,
    as_index,
    flat,
    take_rows,
)

# A longer opening takes several passes: the memory of one grows with the square of its length.
MOST_IN_A_PASS = 512


def read_openings(step: Any, state: State, task: Task) -> tuple[State, Task]:
    """The search as it would stand had each opening been forced token by token."""
    counts, matched = _readable(task)
    width, end = state.log_probs.shape[1], ops.max(counts, initial=0)
    sentences = ops.arange(task.batch_size, dtype="int32")
    inputs = ops.concatenate([task.first_inputs[:, None], task.forced], axis=1)

    step.pad(gap := end - counts)
    cache, log_probs = _read(step, take_rows(state.cache, sentences * width), inputs, counts, task)

    def after_the_gap(last_column: Tensor) -> Tensor:
        """The forced tokens, with -1 before and after."""
        columns = loops.slots(last_column, task.capacity)[None] - gap[:, None]
        framed = ops.pad(task.forced, [[0, 0], [1, 1]], constant_values=-1)
        return kernels.pick(framed, ops.clip(columns + 1, 0, ops.shape(framed)[1] - 1))

    last = flat(kernels.pick(inputs, counts[:, None]))
    live = as_index(last), as_index(after_the_gap(end - 1)), cache
    if width > 1:
        live = take_rows(live, flat(sentences[:, None] + ops.zeros((1, width), "int32")))
    places, time = state.finished.scores.shape[1], ops.shape(live[1])[1]
    state = State(
        end,
        *live,
        log_probs=ops.maximum(state.log_probs + log_probs[:, None], IMPOSSIBLE),
        matched=() if task.stops is None else state.matched + matched[:, None],
        finished=state.finished._replace(tokens=ops.zeros((task.batch_size, places, time), INDEX)),
        unfinished=state.unfinished,
        steps=as_index(counts),
    )
    forced = None if task.only_prompts else after_the_gap(end + ops.shape(task.forced)[1])
    given = task.prompt_length + gap
    return state, dataclasses.replace(task, forced=forced, prompt_length=given, gap=gap)


def _readable(task: Task) -> tuple[Tensor, Tensor]:
    """How many tokens each row reads, and the state of `task.stops` after them.

    A forced token that ends its output is left to the search, whose first step it is.
    """
    columns = ops.arange(ops.shape(task.forced)[1], dtype="int32")[None]
    lengths = columns + 1 - task.prompt_length[:, None]
    ends = task.is_end(task.forced) | (lengths >= task.stop_length[:, None])
    first_end = ops.min(ops.where(ends & (lengths > 0), columns, 2**30), axis=1)
    counts = ops.minimum(task.read_length, first_end)
    stops, matched = task.stops, ops.zeros_like(counts, INDEX)
    if stops is None or task.only_prompts:
        return counts, matched

    def look(at: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        column, counts, matched = at
        after = stops.after(matched, ops.maximum(ops.take(task.forced, column, axis=1), 0))
        counted = (column >= task.prompt_length) & (column < counts)
        counts = ops.where(counted & stops.found(after), column, counts)
        return column + 1, counts, ops.where(counted & (column < counts), after, matched)

    start = (ops.zeros((), "int32"), counts, matched)
    return loops.while_loop(lambda at: ops.any(at[0] < at[1]), look, start)[1:]


def _read(step: Any, cache: Any, inputs: Tensor, counts: Tensor, task: Task) -> tuple[Any, Tensor]:
    """The cache after each row's first `counts` inputs, and the score of what they lead to."""
    end, last_column = ops.max(counts, initial=0), ops.shape(inputs)[1] - 1
    inputs = ops.where(inputs < 0, task.start_id, inputs)

    fixed = min(last_column, task.capacity, MOST_IN_A_PASS) if loops.fixed_shapes() else None

    def one_pass(at: tuple[Tensor, Any, Tensor]) -> tuple[Tensor, Any, Tensor]:
        index, cache, total = at
        time = fixed or ops.minimum(end - index, MOST_IN_A_PASS)
        columns = (index + counts - end)[:, None] + ops.arange(time, dtype="int32")

        def taken(columns: Tensor) -> Tensor:
            return kernels.pick(inputs, ops.clip(columns, 0, last_column))

        logits, cache = step.read(taken(columns), index, cache, scored=not task.only_prompts)
        if logits is not None:
            own = kernels.pick(logits, flat(taken(columns + 1))[:, None])[:, 0]
            own -= kernels.log_sum_exp(logits, ops.max(logits, axis=1))
            scored = columns >= task.prompt_length[:, None]
            total += ops.sum(ops.where(scored, ops.reshape(own, (-1, time)), 0.0), axis=1)
        return index + time, cache, total

    # The last pass must end at `end`, so passes of a fixed length begin on padding before slot 0.
    first = -(-end % fixed) if fixed else ops.zeros((), "int32")
    start = (first, cache, ops.zeros_like(counts, "float32"))
    return loops.while_loop(lambda at: at[0] < end, one_pass, start)[1:]
