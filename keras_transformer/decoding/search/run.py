"""Runs the search that the options ask for."""

from typing import Any

from keras import ops, tree

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.kernels import pick
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.step import Step
from keras_transformer.decoding.search.beam import BEAM_SEARCH
from keras_transformer.decoding.search.sampling import SINGLE_PATHS
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    Found,
    Hypotheses,
    Method,
    Task,
    is_possible,
)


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


_LEAST_ROOM = 16


def run_whole(method: Method, step: Any, cache: Any, task: Task) -> Found:
    """For fixed shapes, and for a step that cannot do without any of its sentences."""
    return _finish(method, step, method.start(cache, task), task)


def run_in_two_stages(method: Method, step: Any, cache: Any, task: Task) -> Found:
    """For fixed shapes and our own layers, whose caches have time on axis 2.

    Most searches end far short of their cap, so the first stage works on a third of the cache.
    """
    room = ops.minimum(ops.maximum(task.capacity // 3, _LEAST_ROOM), task.capacity)
    with step.within(room):
        state = loops.while_loop(
            lambda state: ops.any(method.unfinished(state, task)) & (state.position < room),
            lambda state: method.advance(state, step, task),
            method.start(tree.map_structure(lambda empty: empty[:, :, :room], cache), task),
        )
    whole = tree.map_structure(
        lambda used, empty: ops.concatenate([used, empty[:, :, room:]], 2), state.cache, cache
    )
    return _finish(method, step, state._replace(cache=whole), task)


def _finish(method: Method, step: Any, state: Any, task: Task) -> Found:
    state = loops.while_loop(
        lambda state: ops.any(method.unfinished(state, task)),
        lambda state: method.advance(state, step, task),
        state,
    )
    return method.found(state, task)


def run_shrinking(method: Method, step: Any, cache: Any, task: Task) -> Found:
    """`step.narrow(sentences)` tells the step which of its sentences are left."""

    def until_one_finishes(left: tuple[Tensor, Any, Found]) -> tuple[Tensor, Any, Found]:
        sentences, state, results = left
        own = task.of(sentences)
        step.narrow(sentences)
        state = loops.while_loop(
            lambda state: ops.all(method.unfinished(state, own)),
            lambda state: method.advance(state, step, own),
            state,
        )
        now = _by_sentence(method.found(state, own), own)
        results = Found(*(_put(sentences, *pair) for pair in zip(results, now, strict=True)))
        kept = ops.cast(ops.nonzero(method.unfinished(state, own))[0], "int32")
        return kernels.take(sentences, kept), method.keep(state, kept, own), results

    state = method.start(cache, task)
    start = (ops.arange(task.batch_size, dtype="int32"), state, _nothing_found(task))
    results = loops.while_loop(
        lambda left: ops.shape(left[0])[0] > 0, until_one_finishes, start, shrinks=True
    )[2]
    return results._replace(tokens=ops.reshape(results.tokens, (-1, task.capacity)))


def _nothing_found(task: Task) -> Found:
    shape = (task.batch_size, task.options.n_best)
    rest = (ops.zeros(shape, dtype) for dtype in ("int32", "float32", "bool"))
    return Found(ops.zeros((*shape, task.capacity), "int32"), *rest)


def _by_sentence(found: Found, task: Task) -> Found:
    """With tokens of one length whenever they were found: `[batch, n_best, capacity]`."""
    rows, time = ops.shape(found.tokens)
    tokens = ops.concatenate([found.tokens, ops.zeros((rows, task.capacity - time), "int32")], 1)
    return found._replace(tokens=ops.reshape(tokens, (-1, task.options.n_best, task.capacity)))


def _put(rows: Tensor, tensor: Tensor, values: Tensor) -> Tensor:
    return ops.scatter_update(tensor, rows[:, None], values)
