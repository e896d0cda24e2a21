"""Runs the search that the options ask for."""

from typing import Any

from keras import ops

from keras_transformer.backend.loops import FIXED_SHAPES
from keras_transformer.decoding.beam import beam_search
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.sampling import follow_paths
from keras_transformer.decoding.step import Step
from keras_transformer.decoding.task import IMPOSSIBLE, Found, Hypotheses, Task, is_possible, pick

__all__: list[str] = []


def rows_per_sentence(options: DecodingOptions) -> int:
    return options.n_best if options.samples else options.beam_size


def search(step: Step, cache: Any, task: Task) -> Hypotheses:
    keeps_a_beam = task.options.beam_size > 1 and not task.options.samples
    return _tidy((beam_search if keeps_a_beam else follow_paths)(step, cache, task), task)


def _tidy(found: Found, task: Task) -> Hypotheses:
    """Drops the prompts, and pads every hypothesis from its end to the longest cap."""
    n_best = task.options.n_best
    possible = is_possible(found.scores)
    lengths = ops.reshape(ops.where(possible, found.lengths, 0), (-1, 1))
    time = task.capacity if FIXED_SHAPES else ops.max(ops.pad(task.max_length, [[0, 1]]))
    positions = ops.arange(time, dtype="int32")[None]
    columns = positions + ops.zeros_like(lengths)
    if task.prompt_length is not None:
        columns += ops.repeat(task.prompt_length, n_best)[:, None]
    tokens = pick(found.tokens, ops.minimum(columns, ops.shape(found.tokens)[1] - 1))
    tokens = ops.where(positions < lengths, tokens, task.pad_id)
    return Hypotheses(
        tokens=ops.reshape(tokens, (task.batch_size, n_best, time)),
        scores=ops.where(possible, found.scores, IMPOSSIBLE),
        truncated=ops.logical_and(possible, found.truncated),
    )
