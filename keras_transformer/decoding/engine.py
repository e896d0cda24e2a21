"""Search and scoring on one model, as functions of tensors.

Nothing here leaves the graph, so all of it can be traced into an export.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend import loops
from keras_transformer.backend.cross_entropy import cross_entropy
from keras_transformer.backend.packed import weights_read_once
from keras_transformer.backend.tensors import HAS_DYNAMIC_GRAPHS, Tensor, library_of
from keras_transformer.decoding.replay.inputs import extents
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.beam import beam_search
from keras_transformer.decoding.search.loop import Outcome, counted, run_to_the_end
from keras_transformer.decoding.search.opening import read_openings
from keras_transformer.decoding.search.sampling import follow_paths
from keras_transformer.decoding.search.task import Search, SearchOptions, State, Step, Task
from keras_transformer.layers.protocol import Decoding

_PIECE_ROWS, _PIECE_POSITIONS, _USUAL_WIDTH = 32, 2048, 8
_OF_THE_FIRST_STEP: tuple[str, ...] = ("choices", "leaning", "watched")


class Job(NamedTuple):
    """A batch to search or score. Every tensor has a row for each sentence.

    Attributes:
        source: By the model's names for its inputs.
        rows: For a search, the tensors of a `Task`. For scoring, the "labels", and any "prompt"
            that comes before them. With "choices", the likeliest of those ids takes the place of
            the first that is forced, or of the prompt's first. A search adds any "leaning" to their
            logits, and tells how likely it found any "watched" ids as that first token.
    """

    source: dict[str, Tensor]
    rows: dict[str, Tensor]

    @property
    def steps_needed(self) -> Tensor:
        steps, xp = self.rows["stop_length"], library_of(self.rows["stop_length"])
        if "read_length" in self.rows:  # Then every row goes on from the end of the longest.
            return xp.max(steps, initial=1) + xp.max(self.rows["read_length"], initial=0)
        return xp.max(steps + self.rows.get("prompt_length", 0), initial=1)


class Progress(NamedTuple):
    """A search after one more step."""

    state: State  # Without its cache.
    outcome: Outcome  # What it has found so far.


def search(step: Step, cache: Any, task: Task, time: Any) -> Outcome:
    """The search that the options ask for, run to its end."""
    (advance, state), task = _begun(step, cache, task)
    return run_to_the_end(advance, state, step, task, time)


def _begun(step: Step, cache: Any, task: Task) -> tuple[Search, Task]:
    keeps_a_beam = task.options.width > 1 and not task.options.samples
    advance, state = (beam_search if keeps_a_beam else follow_paths)(step, cache, task)
    if task.read_length is not None:
        state, task = read_openings(step, state, task)
    return Search(advance, state), task


def _with_first_choice(ids: Tensor, first_logits: Tensor, rows: dict[str, Tensor]) -> Tensor:
    """`[batch, time]` ids that begin with the likeliest of each row's "choices"."""
    choices = rows["choices"]
    logits = ops.take_along_axis(first_logits, choices, axis=1) + rows.get("leaning", 0.0)
    best = ops.argmax(logits, axis=1, keepdims=True)
    return ops.concatenate([ops.take_along_axis(choices, best, axis=1), ids[:, 1:]], axis=1)


def at_once(width: int) -> tuple[int, int]:
    """The most sentences, and source positions, in a piece. A very wide beam gets fewer."""
    share = _USUAL_WIDTH / max(width, _USUAL_WIDTH)
    return max(int(_PIECE_ROWS * share), 1), int(_PIECE_POSITIONS * share)


class Engine:
    """Runs jobs on one model. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def search(self, job: Job, options: SearchOptions, capacity: int | None = None) -> Outcome:
        """`capacity` fixes the number of positions, for a backend that needs static shapes."""
        longest = capacity or ops.max(job.rows["stop_length"], initial=0)

        def search_piece(piece: Job) -> Outcome:
            return self.search_whole(piece, options, capacity, longest)

        # Pieces are not sized by the length allowed, which few outputs reach.
        sizes = job.rows.get("read_length", ops.zeros_like(job.rows["stop_length"]))
        return self._in_pieces(search_piece, job, sizes, options.width)

    def search_whole(self, job: Job, options: SearchOptions, capacity: Any, time: Any) -> Outcome:
        """Searches all rows as one batch, and pads their tokens to `time`."""
        step, task, watched = self._prepared(job, options, capacity)
        return search(step, step.empty_cache, task, time)._replace(watched=watched)

    def search_in_steps(
        self, job: Job, options: SearchOptions, capacity: int | None = None
    ) -> tuple[State, Callable[[State], tuple[State, Progress]]]:
        """`search_whole` for a caller who runs the loop: its first state, and its step."""
        time = capacity or ops.max(job.rows["stop_length"])
        step, task, _ = self._prepared(job, options, capacity)
        (advance, start), task = _begun(step, step.empty_cache, task)

        def resume(state: State) -> tuple[State, Progress]:
            state = counted(advance, state, task)
            outcome = Outcome.of(state.finished, state.steps, task, time)
            return state, Progress(state._replace(cache=()), outcome)

        return start, resume

    def _prepared(self, job: Job, options: SearchOptions, capacity: Any) -> tuple[Any, Task, Any]:
        """The step, the task, and `Outcome.watched`."""
        steps, rows = job.steps_needed if capacity is None else capacity, dict(job.rows)
        first = {name: rows.pop(name) for name in _OF_THE_FIRST_STEP if name in rows}
        stops = options.stops and options.stops.as_tensors()
        only_prompts = not job.source  # Without a source, what is forced is the input.
        task = Task(options, *self.replay.ids, steps, only_prompts, stops, **rows)
        step = self.replay.step(job.source, Decoding(task.batch_size, options.width, steps))
        if not first:
            return step, task, ()
        # One step settles these, and the source is not encoded again.
        starts, index = ops.repeat(task.first_inputs, options.width), ops.zeros((), "int32")
        logits = step(starts, index, step.empty_cache)[0][:: options.width]
        if "choices" in first:
            task = dataclasses.replace(task, forced=_with_first_choice(task.forced, logits, first))
        if "watched" not in first:
            return step, task, ()
        return step, task, ops.take_along_axis(ops.log_softmax(logits), first["watched"], axis=1)

    def log_probs(self, job: Job) -> Tensor:
        """Of each label, `[batch, time]`; zero at padding."""
        pad_id, time = self.replay.ids.pad_id, ops.shape(job.rows["labels"])[1]
        trims = HAS_DYNAMIC_GRAPHS and self.replay.verdict.cacheable  # No position looks ahead.

        def score_piece(piece: Job) -> Tensor:
            labels = piece.rows["labels"]
            labels = labels[:, : ops.max(extents(labels, pad_id))] if trims else labels
            if "prompt" in piece.rows:
                losses = self._prompted_losses(piece, labels)
            else:
                losses = self._losses(piece.source, labels)
            found = ops.where(ops.equal(labels, pad_id), 0.0, -losses)
            return ops.pad(found, [[0, 0], [0, time - ops.shape(found)[1]]])

        return self._in_pieces(score_piece, job, extents(job.rows["labels"], pad_id), width=1)

    def _losses(self, source: dict[str, Tensor], labels: Tensor) -> Tensor:
        """Where no start token comes first, a text's own first token is given, and costs 0."""
        replay = self.replay
        if replay.adds_start:
            return cross_entropy(labels, replay.logits(source, labels))
        rest = ops.pad(labels[:, 1:], [[0, 0], [0, 1]], constant_values=replay.ids.pad_id)
        losses = cross_entropy(rest, replay.next_logits(source, labels))
        return ops.pad(losses[:, :-1], [[0, 0], [1, 0]])

    def _prompted_losses(self, job: Job, labels: Tensor) -> Tensor:
        """The labels follow a prompt. Only padding can lie past the position table's end."""
        replay, given = self.replay, job.rows["prompt"]
        if "choices" in job.rows:
            first_logits = replay.logits(job.source, given[:, :1])[:, 0]
            given = _with_first_choice(given, first_logits, job.rows)
        whole = ops.concatenate([given, labels], axis=1)[:, : replay.max_target_length]
        losses = self._losses(job.source, whole)[:, ops.shape(given)[1] :]
        return ops.pad(losses, [[0, 0], [0, ops.shape(labels)[1] - ops.shape(losses)[1]]])

    @property
    def trims_sources(self) -> bool:
        """Whether the source is ids alone, and may have any amount of padding."""
        source = self.replay.source
        only_ids = source.takes_ids and list(source.inputs) == source.timed[:1]
        return self.replay.verdict.ignores_padding and only_ids

    def _in_pieces(
        self, function: Callable[[Job], Any], job: Job, sizes: Tensor, width: int
    ) -> Any:
        """`function(job)`, a few sentences of like length at a time, without spare padding."""
        if not HAS_DYNAMIC_GRAPHS:  # There, `Runner` has cut a large job up already.
            return function(job)
        source, trims = self.replay.source, self.trims_sources
        with_weights = weights_read_once(self.replay.model)

        def on_piece(piece: Job) -> Any:
            padding = None
            if trims:
                ids = piece.source["source"]
                width = ops.max(lengths := extents(ids, source.pad_value))
                piece = piece._replace(source={"source": ids[:, :width]})
                padding = ops.sum(width - lengths)
            with with_weights(padding):
                return function(piece)

        if trims:
            sizes += extents(job.source["source"], source.pad_value)
        elif "source" in source.timed:
            sizes += ops.shape(job.source["source"])[1]
        else:
            sizes += source.fixed_length or 0
        return loops.in_pieces(on_piece, job, sizes, *at_once(width))
