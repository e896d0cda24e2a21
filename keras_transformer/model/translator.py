"""Python's side of a request: from a caller's lists to arrays, and from statuses to warnings."""

import secrets
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops, tree

from keras_transformer.backend.tensors import HAS_GRAPH_RANDOMNESS, fresh_seeds, is_traced
from keras_transformer.decoding.engine import Engine, Job, task_rows
from keras_transformer.decoding.replay.inputs import named, pad_rows
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.runner import Runner, Scores
from keras_transformer.decoding.search.task import Hypotheses
from keras_transformer.errors import DataWarning, InputError
from keras_transformer.layers.embedding import check_ids
from keras_transformer.layers.log_mel import LogMel
from keras_transformer.model.assets import TextAssets
from keras_transformer.requests.limits import Limits
from keras_transformer.requests.options import LONGEST, TEXT_STEPS, DecodingOptions, spelled_out
from keras_transformer.requests.reading import Text
from keras_transformer.requests.request import Pipeline, Request
from keras_transformer.requests.rows import Ids
from keras_transformer.requests.streaming import Stream
from keras_transformer.requests.strings import Strings, as_strings
from keras_transformer.speech.recordings import are_recordings, as_files
from keras_transformer.speech.wav.samples import Audio
from keras_transformer.status import REMARKS, Reply, Status, Translation
from keras_transformer.tokenizers.base import BaseTokenizer

_REQUEST_ROWS, _REQUEST_TOKENS = 512, 2**24  # Texts are padded together, and so are their outputs.
_AT_THE_CAP = "not finished at the length cap (raise `max_length`)"
_REQUEST_RECORDINGS, _SENTENCE_BYTES = 8, 64
_SEED_STRIDE = 0x9E3779B1  # Odd and large: neighbouring seeds share no row's seed.


def row_seeds(seed: int | None, count: int, first: int = 0) -> np.ndarray:
    """An int32 seed for each of the rows from `first` on."""
    base = (secrets.randbits(32) if seed is None else int(seed)) * _SEED_STRIDE % 2**32
    return (base + first + np.arange(count)).astype("int32")


class Translator:
    """Behind one model's `translate`, `generate` and `score`. Keras neither tracks nor saves it."""

    def __init__(self, assets: TextAssets, replay: Replay) -> None:
        self.assets, self.replay, self.engine = assets, replay, Engine(replay, assets.tokenizer)
        replay.adds_start = getattr(assets.tokenizer, "adds_start", True) or not replay.decoder_only
        self._runner = Runner(self.engine)

    @property
    def tokenizer(self) -> BaseTokenizer:
        return self._require_tokenizer()

    def _require_tokenizer(self) -> BaseTokenizer:
        if self.assets.tokenizer is None:
            raise InputError(
                "This model has no tokenizer. Pass `tokenizer=` to `Seq2Seq`, or use `generate`."
            )
        return self.assets.tokenizer

    @property
    def source_tokenizer(self) -> BaseTokenizer | None:
        """None if the model reads no text."""
        if self.replay.source.takes_ids and len(self.replay.source.inputs) == 1:
            return self.assets.source_tokenizer or self.assets.tokenizer
        return self.assets.tokenizer if self.replay.decoder_only else None

    @property
    def _is_text_to_text(self) -> bool:
        return self.source_tokenizer is not None and self.assets.tokenizer is not None

    def front_end(self) -> LogMel:
        if self.replay.source.front_end is None:
            raise InputError("This model reads no audio: its source does not begin with `LogMel`.")
        return self.replay.source.front_end

    def options(self, changes: dict[str, Any]) -> DecodingOptions:
        """The model's defaults with `changes`, and no id allowed that the tokenizer lacks."""
        if changes.get("stop"):  # It takes the place of the model's own steps.
            changes = {**dict.fromkeys(TEXT_STEPS, False), **changes}
        if not changes.get("protect_spans", True):
            changes = {"glossary": (), **changes}
        options, vocab_size = self.assets.decoding.replace(**changes), self.replay.graph.vocab_size
        check_ids(np.array(options.banned_tokens), vocab_size, "`banned_tokens`")
        if (table := self.replay.max_target_length) and (options.max_length or 0) > table:
            raise InputError(
                f"max_length={options.max_length} is more than the decoder's learned position "
                f"table holds ({table})."
            )
        if options.stop and self.assets.tokenizer is None:
            raise InputError("`stop` looks for text, and this model has no tokenizer.")
        for name in TEXT_STEPS:
            if getattr(options, name) and (self.replay.decoder_only or not self._is_text_to_text):
                raise InputError(f"`{name}` needs a model that translates from text to text.")
        self.replay.instruction.check(options)
        usual = DecodingOptions.max_source_length
        if "max_source_length" not in changes and options.max_source_length == usual:
            options = options.replace(max_source_length=self.replay.source.default_limit(usual))
        unknown = range(getattr(self.assets.tokenizer, "vocab_size", vocab_size), vocab_size)
        banned = sorted({*options.banned_tokens, *unknown})
        return spelled_out(options).replace(banned_tokens=banned)

    def source_limit(self, options: DecodingOptions) -> int:
        """The most tokens that a source or a prompt may have."""
        replay, fixed = self.replay, getattr(self.source_tokenizer, "sequence_length", None)
        table = replay.source.max_length
        if replay.decoder_only and replay.max_target_length:
            table = replay.max_target_length - 1
        return min(filter(None, (options.max_source_length, table, fixed, LONGEST)))

    def seconds_limit(self, options: DecodingOptions) -> float:
        """The same for a recording."""
        layer = self.front_end()
        return layer.samples_in(self.source_limit(options)) / layer.sample_rate

    def pipeline(self, limits: Limits) -> Pipeline:
        tokenizers = self.source_tokenizer, self.assets.tokenizer
        return Pipeline(self.replay, *tokenizers, limits, Strings(), self._runner)

    def best_texts(self, sources: Any, prefixes: Any, changes: dict[str, Any]) -> list[str]:
        options = self.options(changes)
        replies = self.replies(sources, prefixes, options)
        self._report([reply.status for reply in replies], options)
        best = [reply.translations[0] for reply in replies]
        if options.max_length is None:
            _warn(_AT_THE_CAP, [translation.truncated for translation in best])
        return [translation.text for translation in best]

    def pieces(self, source: Any, prefix: str | None, changes: dict[str, Any]) -> Iterator[str]:
        """The text is read, and any fault in it reported, before the first piece is asked for."""
        options = self.options(changes)
        request = self._one(source, prefix, options, 0)
        if not self._own_pipeline(request.source, options).is_plain(request, options):
            # Its sentences end together, and only a whole one can be written back.
            return iter(self.best_texts([source], None if prefix is None else [prefix], changes))
        stream = self.stream(source, prefix, options)
        self._report([stream.status], options)

        def to_the_end() -> Iterator[str]:
            yield from stream
            if stream.reply.status != stream.status:
                self._report([stream.reply.status], options)
            if options.max_length is None:
                _warn(_AT_THE_CAP, [stream.reply.translations[0].truncated], stacklevel=3)

        return to_the_end()

    def stream(self, source: Any, prefix: Any, options: DecodingOptions, first: int = 0) -> Stream:
        """`replies` for one plain source."""
        request = self._one(source, prefix, options, first)
        return Stream(self._own_pipeline(request.source, options), self._runner, request, options)

    def _one(self, source: Any, prefix: Any, options: DecodingOptions, first: int) -> Request:
        if self.source_tokenizer is not None and not isinstance(source, str):
            raise InputError(f"`stream` takes one string. Received: {source!r:.60}")
        one = {name: [x] for name, x in source.items()} if isinstance(source, dict) else [source]
        return self._request(one, None if prefix is None else [prefix], options, first)

    def translate(
        self, sources: Any, prefixes: Any, options: DecodingOptions
    ) -> list[list[Translation]]:
        replies = self.replies(sources, prefixes, options)
        self._report([r.status for r in replies], None)  # Each `Translation` shows if it was cut.
        return [reply.translations for reply in replies]

    def replies(
        self, sources: Any, prefixes: Any, options: DecodingOptions, first: int = 0
    ) -> list[Reply]:
        """`first` is the number of the first row, which its seed follows."""
        request = self._request(sources, prefixes, options, first)
        source, count = request.source, len(request.seed)
        pipeline = self._own_pipeline(source, options)

        sizes = Strings().sizes(source.strings) if isinstance(source, Text) else np.zeros(count)
        order, replies = np.argsort(sizes, kind="stable"), dict[int, Reply]()
        each = options.n_best * (options.max_length or 1024)
        step = max(min(_REQUEST_ROWS, _REQUEST_TOKENS // each), 1)
        step = min(step, _REQUEST_RECORDINGS) if isinstance(source, Audio) else step
        turns = np.arange(count) // step
        if options.split_sentences:  # Bytes then say how many rows there will be.
            turns += np.cumsum(sizes[order]) // (step * _SENTENCE_BYTES)
        for rows in np.split(order, np.flatnonzero(np.diff(turns)) + 1):
            part = tree.map_structure(lambda x, rows=rows: x if x is None else x[rows], request)
            answer = pipeline.answer(part, options, as_text=True)
            replies.update(zip(rows.tolist(), answer.replies(), strict=True))
        return [replies[at] for at in range(count)]

    def _request(
        self, sources: Any, prefixes: Any, options: DecodingOptions, first: int
    ) -> Request:
        self._require_tokenizer()
        source = self._source(sources, is_text=self.source_tokenizer is not None)
        count = len(tree.flatten(source)[0])
        target = None if prefixes is None else self._prefixes(prefixes, count)
        return Request(source, target, row_seeds(options.seed, count, first))

    def source_ids(
        self, texts: Sequence[str], options: DecodingOptions
    ) -> list[tuple[Any, Status]]:
        """For each text, the ids that the model is given, and its status."""
        text = Text(as_strings(texts))
        _, reader = self._own_pipeline(text, options).open(Request(text))
        rows = zip(*reader.source(text)[0], reader.ledger.status, strict=True)
        return [(ids[:length].tolist(), Status(status)) for ids, length, status in rows]

    def generate(self, source: Any, prefix: Any, changes: dict[str, Any]) -> Hypotheses:
        """Ids need no reading, so they go straight to the engine. A bad one is an error."""
        replay, options = self.replay, self.options(changes)
        if replay.decoder_only:
            self._refuse_prefix(prefix)
            source, prefix = {}, source
        if any(map(is_traced, tree.flatten([source, prefix]))):
            return self._generate_in_graph(named(source), prefix, options)
        source = replay.source.arrays(source)
        forced = None if prefix is None else self._forced(prefix)
        seeds = row_seeds(options.seed, _batch_size(source, forced and forced.values))
        lengths = ops.convert_to_numpy(replay.source.lengths(source)) if source else None
        job = Job(source, task_rows(replay, options, lengths, forced, seeds, one_pass=True))
        return self._runner.search(job, options).hypotheses

    def score(self, source: Any, target: Any) -> Scores:
        source = {} if source is None else source
        if any(map(is_traced, tree.flatten([source, target]))):
            ids = ops.cast(target, "int32")
            rows = self.replay.instruction.for_scoring(self.assets.decoding, ids[:, 0] * 0)
            job = Job(named(source), {"labels": ids, **rows})
            per_token = self.engine.log_probs(job)
            return Scores(per_token, ops.sum(per_token, axis=1))
        source, options = self._source(source, _is_text(source)), self.assets.decoding
        options = self.options({}) if isinstance(source, Audio) else options
        if _is_text(target):
            self._require_tokenizer()
            labels: Text | Ids = Text(as_strings(target))
        else:
            labels = Ids.unpadded(self._target_ids("target", target, 0), self.replay.ids.pad_id)
        _batch_size(source, labels[0])
        pipeline = self._own_pipeline(source, options)
        per_token, _, _, status = pipeline.score(
            Request(source, labels), options, skips_empty=False
        )
        self._report(status.tolist(), options)
        if len(per_token) < len(status):
            raise InputError(f"Recording {np.argmax(status >= Status.BAD_AUDIO)} cannot be read.")
        if isinstance(labels, Ids):  # As wide as they were given.
            width = labels.values.shape[1]
            per_token = np.pad(per_token, [(0, 0), (0, width)])[:, :width]
        return Scores(per_token, per_token.sum(axis=1))

    def _generate_in_graph(self, source: Any, prefix: Any, options: DecodingOptions) -> Hypotheses:
        """Inside the caller's own `tf.function`."""
        replay, count = self.replay, ops.shape(tree.flatten(source or prefix)[0])[0]
        if prefix is not None:
            prefix = Ids.unpadded(ops.cast(prefix, "int32"), replay.ids.pad_id)
        if options.samples and options.seed is None and HAS_GRAPH_RANDOMNESS:
            seeds = fresh_seeds(count)
        else:
            seeds = ops.arange(count, dtype="int32") + int(row_seeds(options.seed, 1)[0])
        lengths = replay.source.lengths(source) if source else None
        job = Job(source, task_rows(replay, options, lengths, prefix, seeds, one_pass=True))
        return self.engine.search(job, options).hypotheses

    def _own_pipeline(self, source: Any, options: DecodingOptions) -> Pipeline:
        """Only text and recordings are cut. The caller chose the length of arrays."""
        limit = self.source_limit(options) if isinstance(source, Text | Audio) else None
        return self.pipeline(Limits.for_python(self.replay, limit))

    def _source(self, given: Any, is_text: bool) -> Any:
        if self.replay.source.front_end is not None and are_recordings(given):
            return Audio(as_files(given))
        if not is_text:
            return self.replay.source.arrays(given)
        if self.source_tokenizer is None:
            raise InputError("This model has no tokenizer for its source. Pass ids or features.")
        return Text(as_strings(given))

    def _prefixes(self, prefixes: Sequence[str], count: int) -> Text:
        self._refuse_prefix(prefixes if self.replay.decoder_only else None)
        strings = as_strings(prefixes)
        if len(strings) != count:
            raise InputError(f"There are {count} sources but {len(strings)} prefixes.")
        return Text(strings)

    @staticmethod
    def _refuse_prefix(prefix: Any) -> None:
        if prefix is not None:
            raise InputError("A decoder-only model takes no `prefix`: extend the prompt.")

    def _forced(self, prefix: Any) -> Ids:
        """Each row's tokens from column 0 on, without padding or a start token that search adds."""
        ids, is_prompt = self.replay.ids, self.replay.decoder_only
        given = self._target_ids("prompt" if is_prompt else "prefix", prefix, room=1)
        real_first = np.argsort(given == ids.pad_id, axis=1, kind="stable")
        forced = Ids.unpadded(np.take_along_axis(given, real_first, axis=1), ids.pad_id)
        starts = (forced.padded(-1)[:, 0] == ids.start_id) & is_prompt & self.replay.adds_start
        return forced.without_first(starts.astype("int32"))

    def _target_ids(self, name: str, rows: Any, room: int) -> np.ndarray:
        pad_id, limit = self.replay.ids.pad_id, self.replay.max_output_length
        try:
            ids = pad_rows(rows, pad_id, "int32")
        except (TypeError, ValueError):
            raise InputError(f"`{name}` must hold token ids. Received: {rows!r:.60}") from None
        if ids.ndim != 2:
            raise InputError(f"`{name}` must have shape [batch, time]. Received: {ids.shape}")
        check_ids(ids, self.replay.graph.vocab_size, f"`{name}`")
        longest = (ids != pad_id).sum(1).max(initial=0)
        if limit and longest + room > limit:
            raise InputError(
                f"A {name} of length {longest} is too long for the decoder's learned "
                f"position table (max_length={limit})."
            )
        return ids[:, :limit]

    def _report(self, statuses: list[Any], options: DecodingOptions | None) -> None:
        """Raises for a refused row, and warns of the rest; with `options`, also of cuts."""
        if Status.BAD_INPUT in statuses:
            most = self.replay.max_output_length or LONGEST
            raise InputError(
                f"Row {statuses.index(Status.BAD_INPUT)} cannot be used: its prefix or target is "
                f"too long for the decoder (max_length={most}), "
                "or its source holds an id out of range or a number that is not finite."
            )
        remarks = dict(REMARKS)
        if options:
            limit = self.source_limit(options)
            remarks[Status.SOURCE_CUT] = f"cut to {limit} tokens (`max_source_length`)"
        if options and options.split_sentences:
            remarks[Status.SOURCE_CUT] = f"cut: too long, or with a sentence of over {limit} tokens"
        hears = self.replay.source.front_end is not None
        if options and hears:
            remarks[Status.SOURCE_CUT] = f"cut to {self.seconds_limit(options):g} s"
        for status, remark in remarks.items():
            applies = [found == status for found in statuses]
            _warn(remark, applies, stacklevel=5, noun="recording" if hears else "text")


def _is_text(rows: Any) -> bool:
    return isinstance(rows, str | list | tuple) and any(isinstance(row, str) for row in rows)


def _batch_size(*arguments: Any) -> int:
    sizes = [len(array) for array in tree.flatten(arguments) if array is not None]
    if len(set(sizes)) > 1:
        raise InputError(f"Every argument needs one row per sentence. Received {sizes} rows.")
    return sizes[0]


def _warn(what: str, applies: list[bool], stacklevel: int = 4, noun: str = "text") -> None:
    if indices := np.flatnonzero(applies).tolist():
        shown = ", ".join(map(str, indices[:5])) + (", ..." if len(indices) > 5 else "")
        warnings.warn(f"{len(indices)} {noun}(s) {what}: index {shown}.", DataWarning, stacklevel)
