"""The one way from a request to its answer, for `translate`, the command and every signature.

The steps are written once, on arrays. In Python they run on NumPy as they are called, and in an
export they are traced into its graph. What differs between the two is handed in: the limits, the
`Strings` that work on text, and the way in which the engine is called. So is what differs between
models: their `Intake`, and any `Step`s that rewrite a request.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from keras import tree

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.decoding.engine import Job
from keras_transformer.decoding.search.loop import Outcome
from keras_transformer.decoding.search.task import (
    IMPOSSIBLE,
    Hypotheses,
    SearchOptions,
    is_possible,
)
from keras_transformer.requests.intake import Intake
from keras_transformer.requests.limits import Limits, allowed_lengths, work
from keras_transformer.requests.options import RequestOptions
from keras_transformer.requests.reading import Arrays, Text, TextReader
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.requests.stops import with_stops_kept, written
from keras_transformer.requests.strings import Strings
from keras_transformer.status import Reply, Status


class Request(NamedTuple):
    """Rows to translate or to score. Every tensor has the batch as its first axis."""

    source: Any  # `Text`, `Ids`, `Arrays`, or what else the model's `Intake` reads.
    target: Any = None  # What the output must begin with, or what is to be scored.
    seed: Tensor = None  # Needed for a search.
    max_length: Tensor = None  # These two replace the options. A length of 0 does not.
    length_penalty: Tensor = None
    n_best: Tensor = None  # How many of the options' `n_best` will be read. Fewer take less time.
    crowd: Tensor = None  # Replaces `Ledger.crowd`.
    sent: Tensor = None  # The bytes that a source had, if it has been rewritten since.
    from_: Tensor = None  # These two name languages, in place of the options. A blank does not.
    to: Tensor = None


class Answer(NamedTuple):
    outputs: Tensor  # [batch, n_best] of UTF-8 bytes, or [batch, n_best, time] of padded ids
    scores: Tensor  # [batch, n_best]
    truncated: Tensor  # [batch, n_best]
    status: Tensor  # [batch]
    doubt: Tensor = None  # [batch, n_best]: 1 less the confidence, if the model is calibrated

    def replies(self) -> list[Reply]:
        """For Python, from an answer in text."""
        numbers = [self.scores, self.truncated, *([] if self.doubt is None else [1 - self.doubt])]
        rows = zip(self.outputs, *(x.tolist() for x in numbers), strict=True)
        ranked = (zip(map(bytes.decode, texts), *rest, strict=True) for texts, *rest in rows)
        return list(map(Reply.of, ranked, map(Status, self.status)))


class Scored(NamedTuple):
    per_token: Tensor  # [the rows that were run, time]
    score: Tensor  # This and the rest are [batch].
    length: Tensor
    status: Tensor


class CallsEngine(Protocol):
    """`Engine`, as Python or an export calls it. `lengths` come with a source that we padded."""

    def search(self, job: Job, options: SearchOptions, lengths: Tensor) -> Outcome: ...

    def log_probs(self, job: Job, lengths: Tensor) -> Tensor: ...


Rewritten = tuple[Request, Callable[[Answer], Answer]]


class Step(Protocol):
    """Rewrites a request on its way to the model, as in cutting texts into sentences."""

    def __call__(self, request: Request, options: Any, pipeline: "Pipeline") -> Rewritten | None:
        """The new request, and how its answer becomes the old one's. None leaves it as it is."""


class Tags(Protocol):
    """Tells a model of several languages which ones a row is in."""

    def chosen(self, request: Request, strings: Strings) -> Request: ...

    def tagged(self, request: Request, options: Any, reader: TextReader) -> tuple[Request, Any]: ...


Judge = Callable[[Job, Hypotheses, Any], Tensor]  # With the options, gives `Answer.doubt`.
# Between the seeds of a row's parts. Odd and large, so that none has the seed of a row nearby.
SEED_STRIDE = 0x632BE5AB
_UNANSWERED = (Status.EMPTY, Status.BAD_INPUT, Status.OVER_LIMIT, Status.NO_ANSWER)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Answers requests to one model. A bad row raises nothing: it gets a status."""

    intake: Intake
    steps: Sequence[Step]
    limits: Limits
    strings: Strings
    engine: CallsEngine
    tags: Tags | None = None
    judge: Judge | None = None

    def answer(self, request: Request, options: RequestOptions, as_text: bool) -> Answer:
        return self.searched(request, options, as_text)[0]

    def searched(
        self, request: Request, options: RequestOptions, as_text: bool
    ) -> tuple[Answer, Job, Outcome, Ledger]:
        """The answer, with the search behind it."""
        search, finish, job, ledger = self.begun(request, options, as_text)
        outcome = search()
        return finish(outcome), job, outcome, ledger

    def begun(
        self, request: Request, options: RequestOptions, as_text: bool
    ) -> tuple[Callable[[], Outcome], Callable[[Outcome], Answer], Job, Ledger]:
        """Does what comes before the search. Gives that search, and what comes after it."""
        seen, ways_back = self.rewritten(request, options)
        job, own_lengths, ledger = self.prepare(seen, options)

        def finish(outcome: Outcome) -> Answer:
            answer = self.conclude(job, outcome, ledger, options, as_text)
            for way_back in reversed(ways_back):
                answer = way_back(answer)
            return self.judged(self.mended(answer, request) if as_text else answer, options)

        settings = job, self.intake.search_options(options), own_lengths
        return functools.partial(self.engine.search, *settings), finish, job, ledger

    def judged(self, answer: Answer, options: RequestOptions) -> Answer:
        """Comes last, since any other status stands before `DOUBTFUL`."""
        if answer.doubt is None:
            return answer
        xp, status = library_of(answer.status), answer.status
        is_blank = functools.reduce(operator.or_, (status == int(x) for x in _UNANSWERED))
        doubt = xp.where(is_blank[:, None] | ~is_possible(answer.scores), 1.0, answer.doubt)
        is_doubtful = (status == int(Status.OK)) & (1 - doubt[:, 0] < options.min_confidence)
        return answer._replace(
            doubt=doubt, status=xp.where(is_doubtful, int(Status.DOUBTFUL), status)
        )

    def answers_in_parts(self, request: Request) -> bool:
        """Whether a row's answer may take more than the one search that a stream can follow."""
        return False

    def mended(self, answer: Answer, request: Request) -> Answer:
        """Without the U+FFFD of bytes that spell no character, unless the row itself held one."""
        strings, xp, shape = self.strings, library_of(answer.status), answer.outputs.shape
        outputs = xp.reshape(answer.outputs, [-1])
        whole = xp.reshape(strings.replace(outputs, "\ufffd", ""), [-1, shape[1]])
        whole = strings.where(self.holds_bad_bytes(request), answer.outputs, whole)
        # An output that was cut in a character has said so already.
        lost = (whole != answer.outputs)[:, 0] & ~answer.truncated[:, 0]
        lost &= answer.status == int(Status.OK)
        status = xp.where(lost, int(Status.UNKNOWN_TEXT), answer.status)
        return answer._replace(outputs=whole, status=status)

    def holds_bad_bytes(self, request: Request) -> Any:
        """`[batch, 1]`: whether a row has U+FFFD, or what is read as that, in any of its texts."""
        texts = (part.strings for part in request[:2] if isinstance(part, Text))
        found = (self.strings.finds(self.strings.repair(x), "\ufffd")[:, None] for x in texts)
        return functools.reduce(operator.or_, found, False)

    def rewritten(self, request: Request, options: RequestOptions) -> tuple[Request, list[Any]]:
        """The request as the model is to see it, and each step's way back."""
        ways_back = []
        request = request if self.tags is None else self.tags.chosen(request, self.strings)
        for step in self.steps:
            if rewritten := step(request, options, self):
                request, way_back = rewritten
                ways_back.append(way_back)
        return request, ways_back

    def prepare(self, request: Request, options: RequestOptions) -> tuple[Job, Tensor, Ledger]:
        """The rows to search, their sources' lengths if we padded them, and what became of all."""
        request, reader = self.open(request, options=options)
        intake, ledger = self.intake, reader.ledger

        # 1. Text becomes ids, within the limits. A prompt is forced, as a prefix is.
        request, told = self._tagged(request, options, reader)
        source, lengths = intake.source(request.source, reader)
        if request.sent is not None:
            ledger.size = ledger.xp.minimum(ledger.size, request.sent)
        source, forced = intake.sides(source, intake.prefix(request.target, reader))

        # 2. Each row gets its settings, and a budget of work.
        one_pass = request.target is not None or intake.opens_at_length
        rows = intake.search_rows(options, lengths, forced, request.seed, one_pass)
        if told is not None:
            rows["forced"] = ledger.xp.concatenate([told[:, None], rows["forced"][:, 1:]], axis=1)
        usual = ledger.xp.minimum(rows["max_length"], self.limits.output_tokens)
        rows |= self._own_settings(request, rows | {"max_length": usual}, ledger)
        if budget := self.limits.work_budget:
            allowed = allowed_lengths(intake.replay, options, budget, lengths, usual, ledger, rows)
            rows["stop_length"] = ledger.xp.minimum(rows["max_length"], allowed)
        # A row that was cut up may hold hundreds, so each counts for what its budget allows.
        longest = rows["stop_length" if options.splits_rows else "max_length"]
        self._ration(lengths + longest, ledger)

        # 3. The rows that are left are searched.
        return *self._job(source, rows, ledger), ledger

    def conclude(
        self, job: Job, outcome: Outcome, ledger: Ledger, options: RequestOptions, as_text: bool
    ) -> Answer:
        (tokens, scores, truncated), steps, _ = outcome
        stop, steps = job.rows["stop_length"], steps - job.rows.get("prompt_length", 0)
        stopped_early = (steps >= stop) & (stop < job.rows["max_length"])

        # 4. Ids become text, and each row goes back to its place with its status.
        tokenizer = self.intake.tokenizer

        def as_asked(tokens: Tensor) -> Tensor:
            return written(tokens, tokenizer, self.strings, options.stop) if as_text else tokens

        for end in options.end_tokens if as_text else ():
            tokens = ledger.xp.where(tokens == end, tokenizer.end_id, tokens)
        if as_text and options.stop:
            tokens = with_stops_kept(tokens, truncated, tokenizer)
        return Answer(
            ledger.spread(tokens, self.intake.replay.ids.pad_id, then=as_asked),
            ledger.spread(_finite(scores, ledger)),
            ledger.spread(truncated, False),
            ledger.final_status(~is_possible(scores[:, 0]), stopped_early),
            self.judge and ledger.spread(self.judge(job, outcome.hypotheses, options)),
        )

    def score(self, request: Request, options: RequestOptions, skips_empty: bool = True) -> Scored:
        """The log-probability of each row's target. A decoder-only model's source is `{}`."""
        request, reader = self.open(request, skips_empty, options)
        intake, ledger, ids = self.intake, reader.ledger, self.intake.replay.ids
        source, lengths = intake.source(self._tagged(request, options, reader)[0].source, reader)
        labels = intake.target(request.target, reader, closing=(ids.end_id,))
        self._ration(lengths + labels.lengths, ledger)

        job, own_lengths = self._job(source, {}, ledger)
        labels = ledger.chosen(labels)
        job = job._replace(rows=intake.scoring_rows(options, labels.padded(ids.pad_id)))
        per_token = self.engine.log_probs(job, own_lengths)
        score = _finite(ledger.xp.sum(per_token, axis=1), ledger)
        status = ledger.final_status(~is_possible(score))
        return Scored(per_token, ledger.spread(score), ledger.spread(labels.lengths), status)

    def open(
        self, request: Request, skips_empty: bool = True, options: RequestOptions | None = None
    ) -> tuple[Request, TextReader]:
        """The rows that are looked at, and their reader."""
        first = next(part for part in tree.flatten(request) if part is not None)
        ledger = Ledger(first, self.limits.request_rows, skips_empty)
        head = tree.map_structure(lambda x: x if x is None else x[: ledger.count], request)
        ledger.crowd = ledger.crowd if head.crowd is None else head.crowd
        special_tokens = options.special_tokens if options else None
        return head, TextReader(self.limits, self.strings, ledger, special_tokens)

    def _tagged(self, request: Request, options: Any, reader: TextReader) -> tuple[Request, Any]:
        return (request, None) if self.tags is None else self.tags.tagged(request, options, reader)

    def _own_settings(self, request: Request, rows: Arrays, ledger: Ledger) -> Arrays:
        """The settings that a row may choose for itself."""
        caps, penalty = rows["max_length"], rows["length_penalty"]
        if (asked := request.max_length) is not None:
            ledger.refuse((asked < 0) | (asked > self.limits.output_tokens), Status.BAD_INPUT)
            caps = ledger.xp.where(asked > 0, self.intake.within_table(asked, rows), caps)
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
        described = self.intake.replay.source
        width = self.intake.source_tokenizer.sequence_length  # It was trained at that.
        ids = source.padded(described.pad_value, width)
        job = Job({"source": ledger.xp.array(ids, described.inputs["source"].dtype)}, rows)
        return job, None if width else source.lengths


def _finite(scores: Tensor, ledger: Ledger) -> Tensor:
    """REST would write NaN and infinity as invalid JSON."""
    return ledger.xp.where(ledger.xp.isfinite(scores), scores, IMPOSSIBLE)
