"""What a search is asked, what it holds as it runs, and what it answers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops, tree

from keras_transformer.backend import kernels, loops
from keras_transformer.backend.tensors import INDEX, Tensor

# The score of what cannot be. It is finite, so that no arithmetic on it gives NaN.
IMPOSSIBLE = -1e9

# All that a search knows of the model: (tokens [rows], index, cache) -> (logits [rows, vocab],
# cache). The hypotheses of one sentence are adjacent rows. Tokens are of the type `INDEX`.
Step = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]


class Hypotheses(NamedTuple):
    """The result of `generate`, best first.

    Attributes:
        tokens: `[batch, n_best, time]`, without the start token, with the end token, then padded.
        scores: `[batch, n_best]`, summed log-probabilities over the length term. Where the
            constraints leave fewer than `n_best` outputs, the rest are empty and score -1e9.
        truncated: `[batch, n_best]`, True where the length cap came before the end token.
    """

    tokens: Any
    scores: Any
    truncated: Any


@dataclasses.dataclass(frozen=True, eq=False)
class StopFinder:
    """An automaton that reads an output's tokens, and can end it. It starts in state 0."""

    FOUND = 1  # The state in which an output ends.

    table: Tensor  # [states, kinds]: the state that follows
    kinds: Tensor  # [vocab]: each token's column. Most tokens act alike.

    def as_tensors(self) -> "StopFinder":
        return StopFinder(*(ops.convert_to_tensor(x, INDEX) for x in (self.table, self.kinds)))

    def after(self, states: Tensor, tokens: Tensor) -> Tensor:
        cells = states * self.table.shape[1] + kernels.take(self.kinds, tokens)
        return kernels.take(flat(self.table), cells)

    def found(self, states: Tensor) -> Tensor:
        return ops.equal(states, self.FOUND)


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """What shapes a search's graph. Searches with equal options can share a compiled function."""

    width: int = 4  # The live hypotheses of a sentence: its beam, or its samples.
    n_best: int = 1
    samples: bool = False
    top_k: int | None = None
    length_formula: str = "gnmt"
    stop_rule: str = "proven"
    no_repeat_ngram_size: int | None = None
    repetition_formula: str = "log_probs"
    banned_tokens: tuple[int, ...] = ()
    end_tokens: tuple[int, ...] = ()  # Beside `Task.end_id`.
    blank_ids: tuple[int, ...] = ()  # Banned for as long as the end token is.
    stops: StopFinder | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """One search. Its tensors hold a value for each sentence, so other values cost no new trace."""

    options: SearchOptions
    pad_id: int
    start_id: int
    end_id: int
    capacity: Any  # The most steps that any sentence can take.
    only_prompts: bool = False  # Whether every forced token belongs to a prompt.
    stops: StopFinder | None = None  # That of the options, as tensors.

    _: dataclasses.KW_ONLY
    max_length: Tensor
    stop_length: Tensor  # Where the search gives up: `max_length`, or sooner under a budget.
    min_length: Tensor
    length_penalty: Tensor
    n_best: Tensor = None  # How many of `options.n_best` must be final, if not all.
    repetition_penalty: Tensor = None
    temperature: Tensor = None
    top_p: Tensor = None
    seed: Tensor = None
    start: Tensor = None  # What each sentence has in place of `start_id`.
    forced: Tensor = None  # [batch, time]: tokens that open the output, padded with -1
    prompt_length: Tensor = None  # How many of those are given, and so neither scored nor counted.
    read_length: Tensor = None  # How many of those may be read before the search: `opening.py`.
    gap: Tensor = None  # By how much reading has put the index ahead of the sentence's position.

    @property
    def batch_size(self) -> Any:
        return ops.shape(self.max_length)[0]

    def of(self, sentences: Tensor) -> "Task":
        """The same for some of its sentences."""
        rows = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.kw_only}
        taken = {name: kernels.take(x, sentences) for name, x in rows.items() if x is not None}
        return dataclasses.replace(self, **taken)

    @property
    def first_inputs(self) -> Tensor:
        """`[batch]`: the token at position 0."""
        usual = ops.full((self.batch_size,), self.start_id, "int32")
        return usual if self.start is None else self.start

    @property
    def end_ids(self) -> list[int]:
        return sorted({self.end_id, *self.options.end_tokens})

    def is_end(self, tokens: Tensor) -> Tensor:
        return functools.reduce(ops.logical_or, (ops.equal(tokens, end) for end in self.end_ids))

    def length_at(self, index: Tensor) -> Tensor:
        """`[batch or 1, 1]`: each output's length with `index` filled; below 1 in a prompt."""
        given = self.prompt_length
        return ops.reshape(index + 1 if given is None else index + 1 - given, (-1, 1))

    def normalize(self, log_probs: Tensor, lengths: Tensor) -> Tensor:
        """Scores from summed log-probabilities, `[batch, n]`."""
        lengths, penalty = ops.cast(ops.maximum(lengths, 1), "float32"), self.length_penalty
        scores = log_probs / length_term(lengths, self.options.length_formula, penalty[:, None])
        return ops.where(is_possible(log_probs), scores, IMPOSSIBLE)

    def matched(self, state: "State", last: Tensor, parents: Tensor = None) -> Any:
        """`State.matched` once `[batch, n]` tokens follow these rows, or else each its own."""
        if self.stops is None:
            return ()
        before = state.matched if parents is None else kernels.take(flat(state.matched), parents)
        return ops.where(self.length_at(state.position) > 0, self.stops.after(before, last), before)

    def endings(
        self, last: Tensor, matched: Any, log_probs: Tensor, index: Tensor
    ) -> tuple[Tensor, ...]:
        """For `[batch, n]` hypotheses that put `last` at `index`: which stop there, and for all
        of them the lengths, scores and `truncated` that a `Finished` holds.
        """
        lengths = ops.zeros_like(last) + as_index(self.length_at(index))
        ends = ops.logical_and(self.is_end(last), lengths > 0)
        if self.stops is not None:
            ends = ops.logical_or(ends, self.stops.found(matched))
        stops = ops.logical_or(ends, lengths >= as_index(self.stop_length[:, None]))
        return stops, lengths, self.normalize(log_probs, lengths), ops.logical_not(ends)


class Finished(NamedTuple):
    """The hypotheses that have stopped, in a fixed number of places for each sentence."""

    tokens: Tensor  # [batch, places, time], with any prompt, and with anything past the length
    lengths: Tensor  # [batch, places], without the prompt
    scores: Tensor  # [batch, places], IMPOSSIBLE in an empty place
    truncated: Tensor  # [batch, places]


class State(NamedTuple):
    """A search between two steps. Each sentence has `width` live hypotheses."""

    position: Tensor  # The index of the token to come.
    last: Tensor  # [batch * width]
    tokens: Tensor  # [batch * width, time]
    cache: Any  # the step's own, each [batch * width, ...]
    log_probs: Tensor  # [batch, width], summed; IMPOSSIBLE for a hypothesis that is not alive
    matched: Any  # [batch, width]: the states of `Task.stops`; () without any
    finished: Finished
    unfinished: Tensor  # [batch]: whether the sentence needs another step
    steps: Tensor  # [batch]: how many it has needed

    @classmethod
    def start(cls, cache: Any, task: Task, log_probs: list[float], places: int) -> "State":
        batch, width = task.batch_size, len(log_probs)
        return cls(
            position=ops.zeros((), "int32"),
            last=flat(as_index(task.first_inputs)[:, None] + ops.zeros((1, width), INDEX)),
            tokens=loops.empty_history([batch * width, None], task.capacity, INDEX),
            cache=cache,
            log_probs=ops.zeros((batch, 1), "float32") + ops.array([log_probs], "float32"),
            matched=() if task.stops is None else ops.zeros((batch, width), INDEX),
            finished=Finished(
                tokens=loops.empty_history([batch, places, None], task.capacity, INDEX),
                lengths=ops.zeros((batch, places), INDEX),
                scores=ops.full((batch, places), IMPOSSIBLE, "float32"),
                truncated=ops.zeros((batch, places), "bool"),
            ),
            unfinished=ops.ones((batch,), "bool"),
            steps=ops.zeros((batch,), INDEX),
        )

    def of(self, sentences: Tensor) -> "State":
        """The same for some of its sentences."""
        width = self.log_probs.shape[1]
        rows = flat(sentences[:, None] * width + ops.arange(width, dtype="int32"))
        by_hypothesis = take_rows((self.last, self.tokens, self.cache), rows)
        by_sentence = self.log_probs, self.matched, self.finished, self.unfinished, self.steps
        return State(self.position, *by_hypothesis, *take_rows(by_sentence, sentences))


class Search(NamedTuple):
    """An algorithm, ready to run."""

    advance: Callable[[State, Task], State]
    start: State


def length_term(lengths: Tensor, formula: str, penalty: Tensor) -> Tensor:
    """What a summed log-probability is divided by."""
    return ((5.0 + lengths) / 6.0 if formula == "gnmt" else lengths) ** penalty


def is_possible(log_probs: Tensor) -> Tensor:
    return log_probs > IMPOSSIBLE / 2


def as_index(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, INDEX)


def flat(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1,))


def flat_index(columns: Tensor, width: Any) -> Tensor:
    """Where `[i, columns[i, j]]` lies in a flattened `[rows, width]`."""
    return as_index(ops.arange(ops.shape(columns)[0], dtype="int32")[:, None] * width) + columns


def take_rows(nest: Any, rows: Tensor) -> Any:
    return tree.map_structure(lambda tensor: kernels.take(tensor, rows), nest)


def pick_columns(nest: Any, columns: Tensor) -> Any:
    return tree.map_structure(lambda tensor: kernels.pick(tensor, columns), nest)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, columns = ops.top_k(scores, k)
    return values, as_index(columns)
