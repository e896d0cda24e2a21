"""Search and scoring on one model, as functions of tensors.

Nothing here leaves the graph, so all of it can be traced into an export.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.cross_entropy import cross_entropy
from keras_transformer.backend.packed import weights_in_use
from keras_transformer.backend.tensors import HAS_DYNAMIC_GRAPHS, Tensor, library_of
from keras_transformer.decoding.replay.inputs import extents
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.beam import beam_search
from keras_transformer.decoding.search.loop import Outcome, counted, run_to_the_end
from keras_transformer.decoding.search.opening import read_openings
from keras_transformer.decoding.search.sampling import follow_paths
from keras_transformer.decoding.search.stops import StopFinder
from keras_transformer.decoding.search.task import Search, State, Step, Task
from keras_transformer.layers.protocol import Decoding
from keras_transformer.requests.options import LONGEST, TEXT_STEPS, DecodingOptions, spelled_out
from keras_transformer.requests.rows import Ids
from keras_transformer.speech.instruction import with_language
from keras_transformer.tokenizers.spelling import Spellings, spellings_of

LENGTH_ALLOWANCE = 10  # What a default length cap adds.
PROMPT_ALLOWANCE = 64  # A prompt's length says nothing about its continuation's.

_PIECE_ROWS, _PIECE_POSITIONS, _USUAL_WIDTH = 32, 2048, 8


class Job(NamedTuple):
    """A batch to search or score. Every tensor has a row for each sentence."""

    source: dict[str, Tensor]  # By the model's names for its inputs.
    rows: dict[str, Tensor]  # For a search, the tensors of a `Task`. For scoring, the "labels".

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


def task_rows(
    replay: Replay,
    options: DecodingOptions,
    lengths: Tensor,
    forced: Ids | None,
    seeds: Tensor,
    one_pass: bool = False,
) -> dict[str, Tensor]:
    """The options as tensors, for sources of these `lengths`. Other values cost no new trace.

    With `one_pass`, the `forced` tokens are read before the search, if the model's layers can.
    """
    xp = library_of(seeds)
    zeros = xp.zeros_like(seeds, "int32")
    rows = {"min_length": zeros + int(options.min_length)}
    if forced is not None and not replay.adds_start:
        rows["start"] = forced.padded(replay.ids.start_id, 1)[:, 0]
        forced = forced.without_first(xp.minimum(forced.lengths, 1))
    if instruction := replay.instruction.ids(options):
        forced = (forced or Ids.none(zeros)).opened_with(instruction)
        rows |= replay.instruction.choices(options, zeros)
    given = zeros if forced is None else forced.lengths
    if forced is not None:
        prompt_length = given if replay.decoder_only else zeros + len(instruction)
        rows |= {"forced": forced.padded(-1), "prompt_length": prompt_length}
        rows |= {"read_length": given} if one_pass and replay.reads_at_once else {}

    if options.max_length:
        caps = zeros + int(options.max_length)
    elif replay.decoder_only:
        caps = rows["min_length"] + PROMPT_ALLOWANCE
    else:
        scaled = xp.minimum(xp.array(lengths, "float32") * float(options.max_length_ratio), LONGEST)
        caps = xp.maximum(xp.array(scaled, "int32"), xp.maximum(given, rows["min_length"]))
        caps += LENGTH_ALLOWANCE
    rows["max_length"] = rows["stop_length"] = within_table(replay, caps, rows)

    numbers = {"length_penalty": options.length_penalty}
    if options.repetition_penalty != 1:
        numbers["repetition_penalty"] = options.repetition_penalty
    if options.samples:
        rows["seed"], numbers["temperature"] = seeds, options.temperature or 1.0
    if options.top_p is not None and options.top_p < 1:
        numbers["top_p"] = options.top_p
    return rows | {name: xp.array(zeros, "float32") + float(x) for name, x in numbers.items()}


def within_table(replay: Replay, caps: Tensor, rows: dict[str, Tensor]) -> Tensor:
    """Length caps, lowered to what a learned position table leaves after each prompt."""
    if not replay.max_target_length:
        return caps
    xp, room = library_of(caps), replay.max_target_length - rows.get("prompt_length", 0)
    return xp.maximum(xp.minimum(caps, room), 1)


def graph_options(options: DecodingOptions) -> DecodingOptions:
    """Without what `task_rows` turns into tensors. Equal results can share a compiled search."""
    usual = DecodingOptions()
    names = ["max_length", "max_length_ratio", "min_length", "max_source_length", "length_penalty"]
    names += ["repetition_penalty", "top_p", "seed", "language", "task", *TEXT_STEPS]
    names += ["source_scripts", "source_signs", "glossary"]
    changes = {name: getattr(usual, name) for name in names}
    return spelled_out(options).replace(**changes, temperature=1.0 if options.samples else None)


def search(step: Step, cache: Any, task: Task, time: Any) -> Outcome:
    """The search that the options ask for, run to its end."""
    (advance, state), task = _begun(step, cache, task)
    return run_to_the_end(advance, state, step, task, time)


def _begun(step: Step, cache: Any, task: Task) -> tuple[Search, Task]:
    keeps_a_beam = width_of(task.options) > 1 and not task.options.samples
    advance, state = (beam_search if keeps_a_beam else follow_paths)(step, cache, task)
    if task.read_length is not None:
        state, task = read_openings(step, state, task)
    return Search(advance, state), task


def _in_its_language(step: Any, task: Task, languages: Tensor) -> Task:
    """One step tells which is spoken, and the source is not encoded again."""
    width = width_of(task.options)
    starts, index = ops.repeat(task.first_inputs, width), ops.zeros((), "int32")
    logits = step(starts, index, step.empty_cache)[0][::width]
    return dataclasses.replace(task, forced=with_language(task.forced, logits, languages))


def width_of(options: DecodingOptions) -> int:
    """The live hypotheses of a sentence."""
    return options.n_best if options.samples else spelled_out(options).beam_size


def at_once(width: int) -> tuple[int, int]:
    """The most sentences, and source positions, in a piece. A very wide beam gets fewer."""
    share = _USUAL_WIDTH / max(width, _USUAL_WIDTH)
    return max(int(_PIECE_ROWS * share), 1), int(_PIECE_POSITIONS * share)


class Engine:
    """Runs jobs on one model. It is a plain object, so Keras neither tracks nor saves it."""

    def __init__(self, replay: Replay, tokenizer: Any = None) -> None:
        self.replay, self._tokenizer = replay, tokenizer

    def search(self, job: Job, options: DecodingOptions, capacity: int | None = None) -> Outcome:
        """`capacity` fixes the number of positions, for a backend that needs static shapes."""
        longest = capacity or ops.max(job.rows["stop_length"], initial=0)

        def search_piece(piece: Job) -> Outcome:
            with kernels.tuned("search"):
                return self.search_whole(piece, options, capacity, longest)

        # Pieces are not sized by the length allowed, which few outputs reach.
        sizes = job.rows.get("read_length", ops.zeros_like(job.rows["stop_length"]))
        return self._in_pieces(search_piece, job, sizes, width_of(options))

    def search_whole(self, job: Job, options: DecodingOptions, capacity: Any, time: Any) -> Outcome:
        """Searches all rows as one batch, and pads their tokens to `time`."""
        step, task = self._prepared(job, options, capacity)
        return search(step, step.empty_cache, task, time)

    def search_in_steps(
        self, job: Job, options: DecodingOptions, capacity: int | None = None
    ) -> tuple[State, Callable[[State], tuple[State, Progress]]]:
        """`search_whole` for a caller who runs the loop: its first state, and its step."""
        time = capacity or ops.max(job.rows["stop_length"])
        with kernels.tuned("search"):
            step, task = self._prepared(job, options, capacity)
            (advance, start), task = _begun(step, step.empty_cache, task)

        def resume(state: State) -> tuple[State, Progress]:
            with kernels.tuned("search"):
                state = counted(advance, state, task)
                outcome = Outcome.of(state.finished, state.steps, task, time)
            return state, Progress(state._replace(cache=()), outcome)

        return start, resume

    def _prepared(self, job: Job, options: DecodingOptions, capacity: Any) -> tuple[Any, Task]:
        replay, steps = self.replay, job.steps_needed if capacity is None else capacity
        stops = StopFinder(options.stop, self._spellings) if options.stop else None
        rows, blank_ids, width = dict(job.rows), replay.instruction.blank_ids, width_of(options)
        languages = rows.pop("languages", None)
        task = Task(options, *replay.ids, steps, replay.decoder_only, stops, blank_ids, **rows)
        step = replay.step(job.source, Decoding(task.batch_size, width, steps))
        return step, task if languages is None else _in_its_language(step, task, languages)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        with loops.eager_scope():  # Some tokenizers run TensorFlow.
            return spellings_of(self._tokenizer, self.replay.graph.vocab_size)

    def log_probs(self, job: Job) -> Tensor:
        """Of each label, `[batch, time]`; zero at padding."""
        pad_id, time = self.replay.ids.pad_id, ops.shape(job.rows["labels"])[1]
        trims = HAS_DYNAMIC_GRAPHS and self.replay.verdict.cacheable  # No position looks ahead.

        def score_piece(piece: Job) -> Tensor:
            labels = piece.rows["labels"]
            labels = labels[:, : ops.max(extents(labels, pad_id))] if trims else labels
            if "instruction" in piece.rows:
                losses = self._instructed_losses(piece, labels)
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

    def _instructed_losses(self, job: Job, labels: Tensor) -> Tensor:
        """The labels follow the model's instruction. Only padding can lie past the table's end."""
        replay, given = self.replay, job.rows["instruction"]
        if "languages" in job.rows:
            first_logits = replay.logits(job.source, given[:, :1])[:, 0]
            given = with_language(given, first_logits, job.rows["languages"])
        whole = ops.concatenate([given, labels], axis=1)[:, : replay.max_target_length]
        losses = self._losses(job.source, whole)[:, len(replay.instruction) :]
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
        # Read once, out here: pieces that touched variables would have to wait for each other.
        weights = [(weight, ops.copy(weight)) for weight in weights_in_use(self.replay.model)]

        def on_piece(piece: Job) -> Any:
            if trims:
                ids = piece.source["source"]
                ids = ids[:, : ops.max(extents(ids, source.pad_value))]
                piece = piece._replace(source={"source": ids})
            with keras.StatelessScope(weights, initialize_variables=False):
                return function(piece)

        if trims:
            sizes += extents(job.source["source"], source.pad_value)
        elif "source" in source.timed:
            sizes += ops.shape(job.source["source"])[1]
        else:
            sizes += source.fixed_length or 0
        return loops.in_pieces(on_piece, job, sizes, *at_once(width))
