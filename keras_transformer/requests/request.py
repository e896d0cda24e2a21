"""The one way from a request to its answer, for `translate`, the command and every signature.

The steps are written once, on arrays. In Python they run on NumPy as they are called, and in an
export they are traced into its graph. What differs between the two is handed in: the limits, the
`Strings` that work on text, and the way in which the engine is called.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

from keras import tree

from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.engine import Job, task_rows, within_table
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.loop import Outcome
from keras_transformer.decoding.search.task import IMPOSSIBLE, is_possible
from keras_transformer.requests.limits import Limits, allowed_lengths, work
from keras_transformer.requests.options import DecodingOptions
from keras_transformer.requests.reading import Arrays, Reader, Text
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.requests.strings import Strings
from keras_transformer.requests.writing import with_stops_kept, written
from keras_transformer.speech.wav.samples import Audio
from keras_transformer.status import Reply, Status
from keras_transformer.translation.passages import Passages
from keras_transformer.translation.plain import Plain

_WORTH_A_PASS = 3  # Tokens with which every output opens. Fewer are fed one by one.


class Request(NamedTuple):
    """Rows to translate or to score. Every tensor has the batch as its first axis."""

    source: Text | Ids | Arrays | Audio
    target: Text | Ids | None = None  # What the output must begin with, or what is to be scored.
    seed: Tensor = None  # Needed for a search.
    max_length: Tensor = None  # These two replace the options. A length of 0 does not.
    length_penalty: Tensor = None
    n_best: Tensor = None  # How many of the options' `n_best` will be read. Fewer take less time.
    crowd: Tensor = None  # Replaces `Ledger.crowd`.
    sent: Tensor = None  # The bytes that a source had, if it has been rewritten since.


class Answer(NamedTuple):
    outputs: Tensor  # [batch, n_best] of UTF-8 bytes, or [batch, n_best, time] of padded ids
    scores: Tensor  # [batch, n_best]
    truncated: Tensor  # [batch, n_best]
    status: Tensor  # [batch]

    def replies(self) -> list[Reply]:
        """For Python, from an answer in text."""
        rows = zip(self.outputs, self.scores.tolist(), self.truncated.tolist(), strict=True)
        ranked = (zip(map(bytes.decode, texts), *rest, strict=True) for texts, *rest in rows)
        return list(map(Reply.of, ranked, map(Status, self.status)))


class Scored(NamedTuple):
    per_token: Tensor  # [the rows that were run, time]
    score: Tensor  # This and the rest are [batch].
    length: Tensor
    status: Tensor


class CallsEngine(Protocol):
    """`Engine`, as Python or an export calls it. `lengths` come with a source that we padded."""

    def search(self, job: Job, options: DecodingOptions, lengths: Tensor) -> Outcome: ...

    def log_probs(self, job: Job, lengths: Tensor) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Answers requests to one model. A bad row raises nothing: it gets a status."""

    replay: Replay
    source_tokenizer: Any
    tokenizer: Any
    limits: Limits
    strings: Strings
    engine: CallsEngine

    def answer(self, request: Request, options: DecodingOptions, as_text: bool) -> Answer:
        if options.works_on_text and isinstance(request.source, Text):
            return self._answer_as_written(request, options)
        return self._answer(request, options, as_text)

    def _answer_as_written(self, request: Request, options: DecodingOptions) -> Answer:
        """Texts become plain sentences, which are answered as one request and joined again."""
        request, passages, plain = self._plain(request, options)
        sentences = Request(
            Text(plain.sources),
            None if plain.prefixes is None else Text(plain.prefixes),
            passages.seeds(request.seed),
            max_length=passages.for_each(request.max_length),
            length_penalty=passages.for_each(request.length_penalty),
            n_best=passages.for_each(request.n_best),
            crowd=passages.crowd,
            sent=passages.sent,
        )
        outputs, scores, truncated, status = self._answer(sentences, options, as_text=True)
        outputs, status = plain.restored(outputs, status)
        return Answer(*passages.joined(outputs, scores, truncated, status))

    def _plain(self, request: Request, options: DecodingOptions) -> tuple[Request, Passages, Plain]:
        request, reader = self.open(request)
        assert isinstance(request.source, Text)
        passages = Passages(request.source, reader, options.split_sentences)
        given = request.target
        prefixes = passages.for_the_first(given) if isinstance(given, Text) else None
        plain = Plain(
            passages.sentences, prefixes, options, self.limits.source_tokens, self.strings
        )
        return request, passages, plain

    def is_plain(self, request: Request, options: DecodingOptions) -> bool:
        """In Python: whether the model reads the request's one text just as it is."""
        if not (options.works_on_text and isinstance(request.source, Text)):
            return True
        return self._plain(request, options)[2].sources.tolist() == request.source.strings.tolist()

    def _answer(self, request: Request, options: DecodingOptions, as_text: bool) -> Answer:
        job, own_lengths, ledger = self.prepare(request, options)
        outcome = self.engine.search(job, options, own_lengths)
        return self.conclude(job, outcome, ledger, options, as_text)

    def prepare(self, request: Request, options: DecodingOptions) -> tuple[Job, Tensor, Ledger]:
        """The rows to search, their sources' lengths if we padded them, and what became of all."""
        request, reader = self.open(request)
        ledger = reader.ledger

        # 1. Text becomes ids, within the limits. A prompt is forced, as a prefix is.
        source, lengths = reader.source(request.source)
        if request.sent is not None:
            ledger.size = ledger.xp.minimum(ledger.size, request.sent)
        if self.replay.decoder_only:
            forced, source = source, {}
        else:
            forced = reader.prefix(request.target)

        # 2. Each row gets its settings, and a budget of work.
        given = self.replay.decoder_only or request.target is not None
        opening = len(self.replay.instruction) + len(getattr(self.tokenizer, "target_start", ()))
        one_pass = given or opening >= _WORTH_A_PASS
        rows = task_rows(self.replay, options, lengths, forced, request.seed, one_pass)
        usual = ledger.xp.minimum(rows["max_length"], self.limits.output_tokens)
        rows |= self._own_settings(request, rows | {"max_length": usual}, ledger)
        if budget := self.limits.work_budget:
            allowed = allowed_lengths(self.replay, options, budget, lengths, usual, ledger, rows)
            rows["stop_length"] = ledger.xp.minimum(rows["max_length"], allowed)
        # A row may hold hundreds of sentences, so each counts for no more than its budget allows.
        longest = rows["stop_length" if options.split_sentences else "max_length"]
        self._ration(lengths + longest, ledger)

        # 3. The rows that are left are searched.
        return *self._job(source, rows, ledger), ledger

    def conclude(
        self, job: Job, outcome: Outcome, ledger: Ledger, options: DecodingOptions, as_text: bool
    ) -> Answer:
        (tokens, scores, truncated), steps = outcome
        stop, steps = job.rows["stop_length"], steps - job.rows.get("prompt_length", 0)
        stopped_early = (steps >= stop) & (stop < job.rows["max_length"])

        # 4. Ids become text, and each row goes back to its place with its status.
        def as_asked(tokens: Tensor) -> Tensor:
            return (
                written(tokens, self.tokenizer, self.strings, options.stop) if as_text else tokens
            )

        if as_text and options.stop:
            tokens = with_stops_kept(tokens, truncated, self.tokenizer)
        return Answer(
            ledger.spread(tokens, self.replay.ids.pad_id, then=as_asked),
            ledger.spread(_finite(scores, ledger)),
            ledger.spread(truncated, False),
            ledger.final_status(~is_possible(scores[:, 0]), stopped_early),
        )

    def score(self, request: Request, options: DecodingOptions, skips_empty: bool = True) -> Scored:
        """The log-probability of each row's target. A decoder-only model's source is `{}`."""
        request, reader = self.open(request, skips_empty)
        ledger = reader.ledger
        source, lengths = reader.source(request.source)
        labels = reader.labels(request.target)
        self._ration(lengths + labels.lengths, ledger)

        job, own_lengths = self._job(source, {}, ledger)
        labels = ledger.chosen(labels)
        rows = self.replay.instruction.for_scoring(options, labels.lengths * 0)
        job = job._replace(rows={"labels": labels.padded(self.replay.ids.pad_id), **rows})
        per_token = self.engine.log_probs(job, own_lengths)
        score = _finite(ledger.xp.sum(per_token, axis=1), ledger)
        status = ledger.final_status(~is_possible(score))
        return Scored(per_token, ledger.spread(score), ledger.spread(labels.lengths), status)

    def open(self, request: Request, skips_empty: bool = True) -> tuple[Request, Reader]:
        """The rows that are looked at, and their reader."""
        first = next(part for part in tree.flatten(request) if part is not None)
        ledger = Ledger(first, self.limits.request_rows, skips_empty)
        head = tree.map_structure(lambda x: x if x is None else x[: ledger.count], request)
        ledger.crowd = ledger.crowd if head.crowd is None else head.crowd
        tokenizers = self.source_tokenizer, self.tokenizer
        return head, Reader(self.limits, self.strings, ledger, self.replay, *tokenizers)

    def _own_settings(self, request: Request, rows: Arrays, ledger: Ledger) -> Arrays:
        """The settings that a row may choose for itself."""
        caps, penalty = rows["max_length"], rows["length_penalty"]
        if (asked := request.max_length) is not None:
            ledger.refuse((asked < 0) | (asked > self.limits.output_tokens), Status.BAD_INPUT)
            caps = ledger.xp.where(asked > 0, within_table(self.replay, asked, rows), caps)
        if request.length_penalty is not None:
            penalty = request.length_penalty
            ledger.refuse(~((penalty > -10) & (penalty <= 10)), Status.BAD_INPUT)  # NaN fails both.
        own = {"max_length": caps, "stop_length": caps, "length_penalty": penalty}
        return own if request.n_best is None else own | {"n_best": request.n_best}

    def _ration(self, tokens: Tensor, ledger: Ledger) -> None:
        ledger.ration(work(ledger.xp.array(tokens, "int64")), self.limits.request_work)

    def _job(self, source: Ids | Arrays, rows: Arrays, ledger: Ledger) -> tuple[Job, Tensor]:
        """The rows to run, and the lengths of their sources if the padding is ours to choose."""
        source, rows = ledger.chosen((source, rows))
        if isinstance(source, dict):
            return Job(source, rows), None
        described = self.replay.source
        width = getattr(self.source_tokenizer, "sequence_length", None)  # It was trained at that.
        ids = source.padded(described.pad_value, width)
        job = Job({"source": ledger.xp.array(ids, described.inputs["source"].dtype)}, rows)
        return job, None if width else source.lengths


def _finite(scores: Tensor, ledger: Ledger) -> Tensor:
    """REST would write NaN and infinity as invalid JSON."""
    return ledger.xp.where(ledger.xp.isfinite(scores), scores, IMPOSSIBLE)
