"""What a search is asked, and what it answers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops, tree

from keras_transformer.backend import kernels
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.options import DecodingOptions

# The score of what cannot be. It is finite, so that no arithmetic on it gives NaN.
IMPOSSIBLE = -1e9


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


class Found(NamedTuple):
    """Hypotheses as a search holds them, each `[batch, n_best]`."""

    tokens: Tensor  # [batch * n_best, time], with any prompt, and with anything past the length
    lengths: Tensor  # without the prompt
    scores: Tensor
    truncated: Tensor


@dataclasses.dataclass(frozen=True)
class Task:
    """One search. `options` shape its graph; the tensors are `[batch]`, and may vary by row."""

    options: DecodingOptions
    pad_id: int
    start_id: int
    end_id: int
    capacity: Any  # The most steps that any row can take.
    max_length: Tensor
    length_penalty: Tensor
    seed: Tensor
    forced: Tensor = None  # [batch, time]: tokens that open the output, padded with -1
    prompt_length: Tensor = None  # How many of those are given, and so neither scored nor counted.

    @property
    def batch_size(self) -> Any:
        return ops.shape(self.max_length)[0]

    def of(self, sentences: Tensor) -> "Task":
        """The same for some of its sentences."""
        names = ("max_length", "length_penalty", "seed", "forced", "prompt_length")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        taken = {name: kernels.take(tensor, sentences) for name, tensor in given.items()}
        return dataclasses.replace(self, **taken)

    def length_at(self, index: Tensor) -> Tensor:
        """`[batch, 1]`: each output's length with position `index` filled; below 1 in a prompt."""
        given = (
            ops.zeros_like(self.max_length) if self.prompt_length is None else self.prompt_length
        )
        return (index + 1 - given)[:, None]

    def normalize(self, log_probs: Tensor, lengths: Tensor) -> Tensor:
        """Scores from summed log-probabilities, `[batch, n]`."""
        lengths = ops.cast(ops.maximum(lengths, 1), "float32")
        base = (5.0 + lengths) / 6.0 if self.options.length_formula == "gnmt" else lengths
        scores = log_probs / ops.power(base, self.length_penalty[:, None])
        return ops.where(is_possible(log_probs), scores, IMPOSSIBLE)


def is_possible(log_probs: Tensor) -> Tensor:
    return log_probs > IMPOSSIBLE / 2


def flat_index(columns: Tensor, width: Any) -> Tensor:
    """Where `[i, columns[i, j]]` lies in a flattened `[rows, width]`."""
    return ops.arange(ops.shape(columns)[0], dtype="int32")[:, None] * width + columns


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, columns = ops.top_k(scores, k)
    return values, ops.cast(columns, "int32")


class Method(NamedTuple):
    """A way to search, as functions of its state."""

    start: Callable[[Any, Task], Any]
    advance: Callable[[Any, Any, Task], Any]
    unfinished: Callable[[Any, Task], Tensor]  # [batch]
    found: Callable[[Any, Task], Found]
    keep: Callable[[Any, Tensor, Task], Any]  # The state of some sentences alone.


def rows_of(nest: Any, sentences: Tensor, each: int = 1) -> Any:
    """Of tensors that have `each` rows for a sentence, the rows of `sentences`."""
    rows = sentences
    if each > 1:
        rows = ops.reshape(
            ops.reshape(rows, (-1, 1)) * each + ops.arange(each, dtype="int32"), (-1,)
        )
    return tree.map_structure(lambda tensor: kernels.take(tensor, rows), nest)
