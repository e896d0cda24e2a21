"""Beam search.

Each sentence keeps two sets of hypotheses. The live ones all have the same length, so their summed
log-probabilities can be compared as they are. The finished ones differ in length, so they are
ranked by their score, which is that sum over a length term. Keeping the two apart means that a
finished hypothesis never takes up room in the beam, and is never extended past its end.
"""

from typing import Any

from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.search.candidates import best_continuations
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    Finished,
    Search,
    State,
    Step,
    Task,
    flat,
    is_possible,
    pick_columns,
    take_rows,
    top_k,
)


def beam_search(step: Step, cache: Any, task: Task) -> Search:
    """Looks for the `n_best` highest-scoring outputs. `loop.py` repeats `advance` until done."""
    beam, proven = task.options.width, task.options.stop_rule == "proven"
    count = (1 + len(task.end_ids)) * beam

    def advance(state: State, task: Task) -> State:
        index = state.position

        # 1. Ask the model about every live hypothesis.
        logits, cache = step(state.last, index, state.cache)  # [batch * beam, vocab]

        # 2. Take each sentence's best continuations, each [batch, count]. More than the beam,
        #    since every hypothesis may end here, and a full beam must still go on.
        log_probs, parents, last = best_continuations(logits, state, task, count)
        history = kernels.take(state.tokens, parents)
        tokens = loops.append(history, last[:, :, None], index, axis=2)  # [batch, count, time]

        # 3. Those that end, or reach the length cap, compete with the finished ones. The rules
        #    that count endings leave out the unlikely half, which would fill the places too soon.
        matched = task.matched(state, last, parents)  # How far into a stop string each is.
        stops, lengths, scores, truncated = task.endings(last, matched, log_probs, index)
        counts = stops if proven else stops & (ops.arange(count, dtype="int32") < beam)
        new = Finished(tokens, lengths, ops.where(counts, scores, IMPOSSIBLE), truncated)
        finished = _best_of(state.finished, new, index)

        # 4. The best of the others are the next beam. Each takes over its parent's cache.
        log_probs, kept = top_k(ops.where(stops, IMPOSSIBLE, log_probs), beam)  # [batch, beam]
        parents, last, matched = pick_columns((parents, last, matched), kept)
        parents, last = flat(parents), flat(last)
        tokens = loops.append(kernels.take(state.tokens, parents), last[:, None], index, axis=1)

        # 5. A sentence goes on while its best live hypothesis could still take a place.
        worst = finished.scores[:, -1:]  # [batch, 1]
        if proven and task.n_best is not None:
            worst = kernels.pick(finished.scores, task.n_best[:, None] - 1)
        if not proven:
            log_probs = ops.where(_gives_up(log_probs, worst, index, task), IMPOSSIBLE, log_probs)
        unfinished = flat(_best_reachable(log_probs, index + 1, task) > worst)

        live = last, tokens, take_rows(cache, parents), log_probs, matched
        return State(index + 1, *live, finished, unfinished, state.steps)

    # One hypothesis starts alive: equal ones would fill the beam with copies of each other.
    alive = [0.0] + [IMPOSSIBLE] * (beam - 1)
    start = State.start(cache, task, alive, places=task.options.n_best if proven else beam)
    return Search(advance, start)


def _best_of(old: Finished, new: Finished, index: Tensor) -> Finished:
    """The highest scores among both, in as many places as `old` has. A tie keeps the older."""
    filler = ops.zeros_like(old.lengths)[:, :, None]
    old = old._replace(tokens=loops.append(old.tokens, filler, index, axis=2))
    both = Finished(*(ops.concatenate(pair, axis=1) for pair in zip(old, new, strict=True)))
    _, best = top_k(both.scores, old.scores.shape[1])
    return pick_columns(both, best)


def _best_reachable(log_probs: Tensor, index: Tensor, task: Task) -> Tensor:
    """`[batch, 1]`: no hypothesis that stops at `index` or later can score more than this.

    That is why stopping early is safe. Every further token lowers a summed log-probability or
    leaves it as it is, so no descendant's sum is above that of the best live hypothesis. The
    length term only ever rises, or only ever falls, with the length. So that sum scores highest
    at one of the two extremes: ending at once, or at `max_length`. Once the worst finished
    hypothesis beats both, more steps would change nothing.
    """
    best = log_probs[:, :1]
    at_once = task.normalize(best, task.length_at(index))
    return ops.maximum(at_once, task.normalize(best, task.max_length[:, None]))


def _gives_up(log_probs: Tensor, worst: Tensor, index: Tensor, task: Task) -> Tensor:
    """`[batch, 1]`: transformers' two stop rules, which come sooner and prove nothing."""
    if task.options.stop_rule == "when_full":
        return is_possible(worst)
    return task.normalize(log_probs[:, :1], task.length_at(index)) <= worst
