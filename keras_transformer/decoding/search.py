"""Runs the search that the options ask for."""

from typing import Any

from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.kernels import pick
from keras_transformer.decoding.beam import BEAM_SEARCH
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.sampling import SINGLE_PATHS
from keras_transformer.decoding.shrinking import run_in_two_stages, run_shrinking, run_whole
from keras_transformer.decoding.step import Step
from keras_transformer.decoding.task import IMPOSSIBLE, Found, Hypotheses, Task, is_possible

__all__: list[str] = []


def rows_per_sentence(options: DecodingOptions) -> int:
    return options.n_best if options.samples else options.beam_size


def search(step: Step, cache: Any, task: Task, time: Any) -> Hypotheses:
    """The tokens come padded to `time`."""
    keeps_a_beam = task.options.beam_size > 1 and not task.options.samples
    run = run_whole
    # JAX compiles for each shape of a batch, and a second loop would double that wait.
    if getattr(step, "can_narrow", False) and not loops.FIXED_SHAPES:
        run = run_in_two_stages if loops.fixed_shapes() else run_shrinking
    return _tidy(run(BEAM_SEARCH if keeps_a_beam else SINGLE_PATHS, step, cache, task), task, time)


def _tidy(found: Found, task: Task, time: Any) -> Hypotheses:
    """Drops the prompts, and pads every hypothesis from its end on."""
    n_best = task.options.n_best
    possible = is_possible(found.scores)
    lengths = ops.reshape(ops.where(possible, found.lengths, 0), (-1, 1))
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
