"""How a model takes its input: as a source for its encoder, or as a prompt to go on from.

Whatever differs between the two is a method here, so that nothing else has to ask.
"""

import functools
from typing import Any, Protocol

import numpy as np

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Shape, Tensor, library_of
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.task import SearchOptions, StopFinder
from keras_transformer.errors import InputError
from keras_transformer.requests.options import (
    LENGTH_ALLOWANCE,
    LONGEST,
    PROMPT_ALLOWANCE,
    RequestOptions,
)
from keras_transformer.requests.reading import Arrays, Text, TextReader, table_of
from keras_transformer.requests.rows import Ids
from keras_transformer.requests.stops import stop_finder
from keras_transformer.requests.strings import as_strings
from keras_transformer.status import Status
from keras_transformer.tokenizers.spelling import Spellings, spellings_of

Spec = tuple[Shape, str]  # The shape and the type of an export's input.
STRINGS: Spec = (None,), "string"
IDS: Spec = (None, None), "int32"

_WORTH_A_PASS = 3  # Tokens with which every output opens. Fewer are fed one by one.


class Instruction(Protocol):
    """Ids that a decoder is given before every output. Most models have none."""

    @property
    def blank_ids(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def ids(self, options: Any) -> tuple[int, ...]: ...

    def choices(self, options: Any) -> tuple[int, ...]:
        """The ids among which the model itself chooses the first, if it does."""


class Intake:
    """An encoder-decoder's: text, ids or features, and perhaps a prefix for the output.

    Attributes:
        source_tokenizer: None if the model reads no text.
        translates: Whether it turns one text into another.
        output_limit: The positions that a learned table leaves for an output, if it has one.
        most_rows, rows_at_once: In a request to a server, and in one that Python makes.
    """

    most_rows: int | None = None
    rows_at_once = 512

    def __init__(
        self, replay: Replay, tokenizer: Any, source_tokenizer: Any, instruction: Instruction
    ) -> None:
        self.replay, self.tokenizer, self.instruction = replay, tokenizer, instruction
        reads_text = replay.source.takes_ids and len(replay.source.inputs) == 1
        self.source_tokenizer: Any = (source_tokenizer or tokenizer) if reads_text else None
        self.translates = reads_text and tokenizer is not None
        table = replay.max_target_length
        self.output_limit = table and table - len(instruction)
        self._stop_finder = functools.lru_cache(64)(self._new_stop_finder)

    def source_limit(self, options: RequestOptions) -> int:
        """The most tokens or frames that a source may have."""
        fixed = getattr(self.source_tokenizer, "sequence_length", None)
        return min(filter(None, (options.max_source_length, self._table(), fixed, LONGEST)))

    def _table(self) -> int | None:
        return self.replay.source.max_length

    # 1. What a caller passes, or a client sends, becomes the source of a `Request`.

    def given(self, rows: Any, as_text: bool) -> Any:
        if not as_text:
            return self.replay.source.arrays(rows)
        if self.source_tokenizer is None:
            raise InputError("This model has no tokenizer for its source. Pass ids or features.")
        return Text(as_strings(rows))

    def inputs(self, target: str | None = None, as_ids: bool = False) -> dict[str, Spec]:
        """What a client sends: the source, and perhaps a "prefix" or a "target" to score."""
        own = {target: IDS if self.tokenizer is None else STRINGS} if target else {}
        return self.source_inputs(as_ids) | own

    def source_inputs(self, as_ids: bool) -> dict[str, Spec]:
        if self.source_tokenizer is not None:
            return {"source": IDS} if as_ids else {"text": STRINGS}
        return {  # REST cannot send half precision.
            name: ((None, *x.shape[1:]), "float32" if "float16" in x.dtype else x.dtype)
            for name, x in self.replay.source.inputs.items()
        }

    def received(self, inputs: Arrays, as_ids: bool = False) -> Any:
        """Ids that stand for text come with their "length"."""
        if self.source_tokenizer is None:
            return {name: inputs[name] for name in self.replay.source.inputs}
        return Ids(inputs["source"], inputs["length"]) if as_ids else Text(inputs["text"])

    # 2. The request is read.

    def source(self, given: Any, reader: TextReader) -> tuple[Any, Tensor]:
        """`Ids` or `Arrays`, and each row's length. A long one loses its end."""
        if isinstance(given, dict):
            return reader.arrays(given, self.replay)
        limit, opening, closing = reader.limits.source_tokens, (), ()
        if isinstance(given, Text):
            ids, cut, _ = reader.text(given, self.source_tokenizer, limit, strips=True)
            opening, closing = self.source_tokenizer.source_start, self.source_tokenizer.source_end
        else:
            pad_id, cut = self.replay.source.pad_value, False
            ids = reader.ids(given, pad_id, table_of(self.replay, "source"))
        reader.ledger.skip(ids.lengths == 0)
        ids = ids.opened_with(opening)
        reader.ledger.note((ids.lengths + len(closing) > limit) | cut, Status.SOURCE_CUT)
        if not self.source_tokenizer.sequence_length:  # A TextVectorization cuts the closing too.
            ids = ids.first(limit - len(closing))
        ids = ids.closed_with(closing).first(limit)
        return ids, ids.lengths

    def prefix(self, given: Text | Ids | None, reader: TextReader) -> Ids | None:
        """What each output must begin with. Some tokenizers open every target."""
        if given is not None:
            return self.target(given, reader, closing=())
        opening = getattr(self.tokenizer, "target_start", ())
        return Ids.none(reader.ledger.size).opened_with(opening) if opening else None

    def target(self, given: Text | Ids, reader: TextReader, closing: tuple[int, ...]) -> Ids:
        """It is never cut: one that is too long is refused. Ids bring their own closing."""
        limit = reader.limits.output_tokens
        if isinstance(given, Text):
            ids, cut, _ = reader.text(given, self.tokenizer, limit, strips=self._strips())
            ids = ids.opened_with(self.tokenizer.target_start).closed_with(closing)
        else:
            cut = False
            ids = reader.ids(given, self.replay.ids.pad_id, self.replay.graph.vocab_size)
        reader.ledger.refuse((ids.lengths > limit) | cut, Status.BAD_INPUT)
        return ids.first(limit)

    def _strips(self) -> bool:
        return True

    def sides(self, source: Any, prefix: Any) -> tuple[Any, Any]:
        """What the encoder reads, and what the decoder is made to begin with."""
        return source, prefix

    def unstarted(self, forced: Ids) -> Ids:
        """Without a start token that the search would add again."""
        return forced

    @property
    def opens_at_length(self) -> bool:
        """Whether, even with no prefix, there is enough to read in a pass of its own."""
        own = getattr(self.tokenizer, "target_start", ())
        return len(self.instruction) + len(own) >= _WORTH_A_PASS

    # 3. The options become what the engine takes.

    def search_options(self, options: RequestOptions) -> SearchOptions:
        return SearchOptions(
            width=options.n_best if options.samples else options.spelled_out().beam_size,
            n_best=options.n_best,
            samples=options.samples,
            top_k=options.top_k,
            length_formula=options.length_formula,
            stop_rule=options.stop_rule,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            repetition_formula=options.repetition_formula,
            banned_tokens=options.banned_tokens,
            end_tokens=options.end_tokens,
            blank_ids=tuple(self.instruction.blank_ids),
            stops=self._stop_finder(options.stop) if options.stop else None,
        )

    def _new_stop_finder(self, stops: tuple[str, ...]) -> StopFinder:
        return stop_finder(stops, self._spellings)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        with loops.eager_scope():  # Some tokenizers run TensorFlow.
            return spellings_of(self.tokenizer, self.replay.graph.vocab_size)

    def search_rows(
        self,
        options: RequestOptions,
        lengths: Tensor,
        forced: Ids | None,
        seeds: Tensor,
        one_pass: bool = True,
    ) -> Arrays:
        """The tensors of a `Task`, for sources of these `lengths`.

        With `one_pass`, the `forced` tokens are read before the search, if the model's layers can.
        """
        xp = library_of(seeds)
        zeros = xp.zeros_like(seeds, "int32")
        rows = self._opening(options, forced, zeros)
        rows["min_length"] = zeros + int(options.min_length)
        if options.max_length:
            caps = zeros + int(options.max_length)
        else:
            caps = self._usual_caps(options, lengths, rows)
        rows["max_length"] = rows["stop_length"] = self.within_table(caps, rows)
        if "read_length" in rows and not (one_pass and self.replay.reads_at_once):
            del rows["read_length"]

        numbers = {"length_penalty": options.length_penalty}
        if options.repetition_penalty != 1:
            numbers["repetition_penalty"] = options.repetition_penalty
        if options.samples:
            rows["seed"], numbers["temperature"] = seeds, options.temperature or 1.0
        if options.top_p is not None and options.top_p < 1:
            numbers["top_p"] = options.top_p
        return rows | {name: xp.array(zeros, "float32") + float(x) for name, x in numbers.items()}

    def _opening(self, options: RequestOptions, forced: Ids | None, zeros: Tensor) -> Arrays:
        """The instruction counts as a prompt, and a prefix as part of the output."""
        if told := self.instruction.ids(options):
            forced = (forced or Ids.none(zeros)).opened_with(told)
        if forced is None:
            return {}
        return _forcing(forced, zeros + len(told)) | self._choices(options, zeros)

    def _usual_caps(self, options: RequestOptions, lengths: Tensor, rows: Arrays) -> Tensor:
        xp = library_of(rows["min_length"])
        scaled = xp.minimum(xp.array(lengths, "float32") * float(options.max_length_ratio), LONGEST)
        least = xp.maximum(rows["min_length"], rows.get("read_length", 0))
        return xp.maximum(xp.array(scaled, "int32"), least) + LENGTH_ALLOWANCE

    def within_table(self, caps: Tensor, rows: Arrays) -> Tensor:
        """Length caps, lowered to what a learned position table leaves after each prompt."""
        if not (table := self.replay.max_target_length):
            return caps
        xp = library_of(caps)
        return xp.maximum(xp.minimum(caps, table - rows.get("prompt_length", 0)), 1)

    def scoring_rows(self, options: RequestOptions, labels: Tensor) -> Arrays:
        zeros = library_of(labels).zeros_like(labels[:, 0])
        told = np.array(self.instruction.ids(options), "int32")
        before = {"prompt": zeros[:, None] + told} if told.size else {}
        return {"labels": labels, **before, **self._choices(options, zeros)}

    def _choices(self, options: RequestOptions, zeros: Tensor) -> Arrays:
        ids = np.array(self.instruction.choices(options), "int32")
        return {"choices": zeros[:, None] + ids} if ids.size else {}


class PromptIntake(Intake):
    """A decoder-only model's: text or ids to go on from. They are not part of its output."""

    opens_at_length = True

    def __init__(self, replay: Replay, tokenizer: Any, *others: Any) -> None:
        super().__init__(replay, tokenizer, *others)
        self.source_tokenizer = tokenizer
        self.adds_start = replay.adds_start = getattr(tokenizer, "adds_start", True)

    def _table(self) -> int | None:
        return self.output_limit and self.output_limit - 1

    def inputs(self, target: str | None = None, as_ids: bool = False) -> dict[str, Spec]:
        """A prompt has no prefix, and a text is scored by itself."""
        form = IDS if as_ids or self.tokenizer is None else STRINGS
        return {"target" if target == "target" else "prompt" if form is IDS else "text": form}

    def received(self, inputs: Arrays, as_ids: bool = False) -> Any:
        if as_ids:
            return Ids(inputs["prompt"], inputs["length"])
        if "prompt" in inputs:
            return Ids.unpadded(inputs["prompt"], self.replay.ids.pad_id)
        return Text(inputs["text"]) if "text" in inputs else {}

    def source(self, given: Any, reader: TextReader) -> tuple[Any, Tensor]:
        """A long prompt loses its start, since its end is what the model is to continue."""
        if isinstance(given, dict):  # There is none, when a text is scored.
            return {}, reader.ledger.size * 0
        limit = reader.limits.source_tokens
        ids, cut = self._read(given, reader, limit)
        opening = self.tokenizer.target_start if isinstance(given, Text) else ()
        room = max(limit - len(opening), 0)
        ids = self.unstarted(ids)
        reader.ledger.note((ids.lengths > room) | cut, Status.SOURCE_CUT)
        ids = ids.last(room).opened_with(opening)
        return ids, ids.lengths

    def _read(self, given: Any, reader: TextReader, limit: int) -> tuple[Ids, Tensor]:
        """The prompt's ids, and whether it had too many bytes."""
        if isinstance(given, Text):
            return reader.text(given, self.tokenizer, limit, True, strips=self._strips())[:2]
        return reader.ids(given, self.replay.ids.pad_id, self.replay.graph.vocab_size), False

    def prefix(self, given: Text | Ids | None, reader: TextReader) -> Any:
        return given  # `sides` refuses any.

    def _strips(self) -> bool:
        return not self.tokenizer.keeps_spaces

    def sides(self, source: Any, prefix: Any) -> tuple[Any, Any]:
        if prefix is not None:
            raise InputError("A decoder-only model takes no `prefix`: extend the prompt.")
        return {}, source

    def unstarted(self, forced: Ids) -> Ids:
        starts = (forced.padded(-1)[:, 0] == self.replay.ids.start_id) & self.adds_start
        return forced.without_first(library_of(starts).array(starts, "int32"))

    def _opening(self, options: RequestOptions, forced: Ids | None, zeros: Tensor) -> Arrays:
        """Where no start token comes first, the prompt's own first token takes its place."""
        prompt, rows = forced or Ids.none(zeros), {}
        if not self.adds_start:
            rows["start"] = prompt.padded(self.replay.ids.start_id, 1)[:, 0]
            prompt = prompt.without_first(library_of(zeros).minimum(prompt.lengths, 1))
        return rows | _forcing(prompt, prompt.lengths)

    def _usual_caps(self, options: RequestOptions, lengths: Tensor, rows: Arrays) -> Tensor:
        return rows["min_length"] + PROMPT_ALLOWANCE


def _forcing(forced: Ids, prompt_length: Tensor) -> Arrays:
    rows = {"forced": forced.padded(-1), "prompt_length": prompt_length}
    return rows | {"read_length": forced.lengths}
