"""How much one row and one request may ask for."""

import dataclasses
import numbers
from typing import Any

from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.errors import InputError
from keras_transformer.requests.options import (
    LENGTH_ALLOWANCE,
    LONGEST,
    PROMPT_ALLOWANCE,
    RequestOptions,
)
from keras_transformer.requests.rows import Ledger

# The most rows that a server merges. A request's limits hold this many of the worst rows, so that
# one client can never use up another's share.
MERGED_ROWS = 32
WORK_BUDGET = 30

_NONE = 2**31 - 1
_ROWS, _TEXT_BYTES, _WORK = 8192, 2**23, 2**21
_BYTES_PER_TOKEN = 16  # Over three times that of ordinary text.
_ATTENTION_SPAN = 128  # About the length at which attention has doubled a token's cost.
_LEAST_OUTPUT = 256

# Ordinary text has a token for every 3.75 bytes, and a decoding step for every token. The dearest
# input has a token for every byte, so each of its tokens may buy this share of `work_budget` steps.
_ORDINARY_STEPS_PER_BYTE = 1 / 3.75


def work(tokens: Any) -> Any:
    """The cost of a row that reads and may write this many tokens in all."""
    return tokens + tokens * tokens // _ATTENTION_SPAN


@dataclasses.dataclass(frozen=True)
class Limits:
    """The first three hold for a row, and the others for a request."""

    text_bytes: int
    source_tokens: int
    output_tokens: int
    request_rows: int = _NONE
    request_bytes: int = 2**62  # of each text input, once its rows are cut
    request_work: int = 2**62
    work_budget: float | None = None  # See `allowed_lengths`.

    @classmethod
    def for_python(cls, source_tokens: int | None, output_tokens: int | None) -> "Limits":
        """A program that waits for its own call needs only the limits on a row."""
        return cls(_BYTES_PER_TOKEN * LONGEST, source_tokens or _NONE, output_tokens or LONGEST)

    @classmethod
    def for_server(
        cls,
        options: RequestOptions,
        work_budget: float,
        most_output: int | None,
        most_rows: int | None,
    ) -> "Limits":
        """`most_rows` is for a model whose every row costs as much as the worst."""
        if not (isinstance(work_budget, numbers.Real) and 1 <= work_budget <= 1e6):
            raise InputError(
                f"`work_budget` must be from 1 to 1,000,000. Received: {work_budget!r}"
            )
        source = int(options.max_source_length)
        # At least the search's default cap, so that the limit never lowers it.
        default = max(source * options.max_length_ratio, options.min_length) + PROMPT_ALLOWANCE
        output = options.max_length or max(default, _LEAST_OUTPUT)
        output = int(min(output, most_output or LONGEST))
        text_bytes = _BYTES_PER_TOKEN * max(source, output // 4, _LEAST_OUTPUT)
        worst_rows = most_rows or MERGED_ROWS
        if options.splits_rows:  # A row's bytes can then fill many sources.
            worst_rows *= text_bytes // source
        return cls(
            text_bytes=text_bytes,
            source_tokens=source,
            output_tokens=output,
            request_rows=most_rows or _ROWS,
            request_bytes=max(_TEXT_BYTES, MERGED_ROWS * text_bytes),
            request_work=max(_WORK, worst_rows * work(source + output)),
            work_budget=work_budget,
        )

    @classmethod
    def for_one_pass(cls, source: int, most_rows: int) -> "Limits":
        """For a server's model that reads `source` tokens and writes none, such as a classifier."""
        text_bytes = _BYTES_PER_TOKEN * max(source, _LEAST_OUTPUT)
        return cls(
            text_bytes=text_bytes,
            source_tokens=source,
            output_tokens=0,
            request_rows=min(_ROWS, most_rows),
            request_bytes=max(_TEXT_BYTES, MERGED_ROWS * text_bytes),
            request_work=max(_WORK, MERGED_ROWS * work(source)),
        )


def allowed_lengths(
    replay: Replay,
    options: RequestOptions,
    work_budget: float,
    lengths: Tensor,
    caps: Tensor,
    ledger: Ledger,
    task: dict[str, Tensor] | None = None,
) -> Tensor:
    """How many tokens each row may write: `work_budget` times what ordinary text of its size costs.

    A row pays for itself, so no client's answer depends on the rows that it is merged with. On top,
    a request gets a floor. Up to `MERGED_ROWS` rows each get the same part of it; more share it.
    Whatever that comes to, the usual budget lets a source reach its default length cap.

    Args:
        lengths: Of the sources or prompts.
        caps: The lengths that the export's own options allow.
        task: The search's rows. A prefix that is read in one pass takes no steps, as a source and
            a prompt take none. It only makes the later ones dearer.
    """
    prefix = task["read_length"] - task["prompt_length"] if task and "read_length" in task else 0
    xp, span = ledger.xp, float(max(_model_width(replay), _ATTENTION_SPAN))
    paid = xp.minimum(lengths, ledger.size)  # A byte that was sent can become many tokens.
    lengths, paid, caps, size, rows = (
        xp.array(x, "float32") for x in (lengths + prefix, paid, caps, ledger.size, ledger.crowd)
    )

    def cost(steps: Any, read: Any) -> Any:  # A step attends to the source and to the output.
        return steps * (1 + (read + steps) / span)

    if replay.source.takes_ids:
        size *= max(options.max_length_ratio / 2, 1)
    else:  # The size of a prompt or of features says little about what an ordinary row costs.
        size += cost(caps, lengths)
    floor = cost(min(max(options.max_length or 0, PROMPT_ALLOWANCE), _LEAST_OUTPUT), 0)
    floor *= xp.minimum(MERGED_ROWS / rows, 1.0) / WORK_BUDGET
    budget = (size * _ORDINARY_STEPS_PER_BYTE + floor) * work_budget

    linear = lengths + span  # The steps that cost just that are the root of a quadratic.
    steps = (xp.sqrt(linear * linear + 4 * span * budget) - linear) / 2
    if replay.source.takes_ids:
        ordinary = paid * options.max_length_ratio + LENGTH_ALLOWANCE
        steps = xp.maximum(steps, ordinary * min(work_budget / WORK_BUDGET, 1))
    least = options.min_length + (LENGTH_ALLOWANCE if options.min_length > 1 else 1)
    return xp.maximum(xp.array(xp.minimum(steps, 2.0 * LONGEST), "int32") + prefix, int(least))


def _model_width(replay: Replay) -> int:
    """That of the vocabulary's table. The wider the model, the less of a step is attention."""
    vocab = replay.graph.vocab_size
    tables = [w.shape for w in replay.model.weights if len(w.shape) == 2 and vocab in w.shape]
    return min((rows * columns // vocab for rows, columns in tables), default=0)
