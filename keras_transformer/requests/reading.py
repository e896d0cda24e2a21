"""The first step of a request: from what was sent to what the model takes, within the limits."""

import dataclasses
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend.tensors import Tensor, is_float
from keras_transformer.decoding.replay.inputs import first_embedding, table_size
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.requests.limits import Limits
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.requests.strings import Strings
from keras_transformer.speech.wav.samples import Audio, read_samples
from keras_transformer.status import Status

_SPARE_TOKENS = 4  # Counted for a row beyond its own, since one word's translation can be long.

Arrays = dict[str, Tensor]  # The model's own inputs, such as features, by name.


class Text(NamedTuple):
    strings: Tensor  # [batch] of UTF-8 bytes


@dataclasses.dataclass(frozen=True)
class TextReader:
    """Reads a request's text, and writes whatever it cuts, mends or refuses into the `ledger`."""

    limits: Limits
    strings: Strings
    ledger: Ledger

    def cleaned(
        self, text: Text, keeps_end: bool = False, *, strips: bool
    ) -> tuple[Tensor, Tensor]:
        """Each text as valid UTF-8 without a NUL, and whether it had too many bytes."""
        ledger, xp, strings = self.ledger, self.ledger.xp, self.strings
        texts = strings.strip(text.strings) if strips else text.strings
        whole = strings.sizes(texts)
        sizes = xp.minimum(whole, self.limits.text_bytes)
        ledger.ration(sizes, self.limits.request_bytes)
        starts = (whole - sizes) * int(keeps_end)
        texts = strings.slice(texts, starts, xp.where(ledger.wanted, sizes, 0))

        valid = strings.repair(texts)
        clean = strings.replace(valid, r"\x00", " ")
        ledger.note(clean != valid, Status.NUL)
        ledger.note(valid != texts, Status.INVALID_UTF8)
        return clean, whole > sizes

    def text(
        self, text: Text, tokenizer: Any, limit: int, keeps_end: bool = False, *, strips: bool
    ) -> tuple[Ids, Tensor, Tensor]:
        """Each text's ids, up to `limit` + 1; whether it had too many bytes; and what was read."""
        ledger, strings = self.ledger, self.strings
        before = ledger.status
        clean, cut = self.cleaned(text, keeps_end, strips=strips)
        kept = slice(-limit - 1, None) if keeps_end else slice(limit + 1)
        ids = Ids(*strings.encode(tokenizer, strings.strip(clean) if strips else clean, kept))

        sound = ledger.status == before  # Bad bytes are the likelier cause of an unknown word.
        if tokenizer.unknown_id is not None:
            ledger.note(sound & ids.holds(tokenizer.unknown_id), Status.UNKNOWN_TEXT)
        if tokenizer.unknown_bytes:
            ledger.note(sound & strings.holds(clean, tokenizer.unknown_bytes), Status.UNKNOWN_TEXT)
        ledger.size += ledger.xp.minimum(strings.sizes(text.strings), ids.lengths + _SPARE_TOKENS)
        return ids, cut, clean


@dataclasses.dataclass(frozen=True)
class Reader(TextReader):
    """Reads one request to a `Seq2Seq`: its sources, prompts, prefixes and targets."""

    replay: Replay
    source_tokenizer: Any
    tokenizer: Any

    def source(self, given: Text | Ids | Arrays | Audio) -> tuple[Any, Tensor]:
        """`Ids` or `Arrays`, and each row's length. A decoder-only model's source is its prompt."""
        if isinstance(given, dict):
            return self._arrays(given)
        if isinstance(given, Audio):
            return self._sound(given)
        if self.replay.decoder_only:
            ids = self._prompt(given)
        else:
            ids = self._sentence(given) if isinstance(given, Text) else self._source_ids(given)
        return ids, ids.lengths

    def prefix(self, given: Text | Ids | None) -> Ids | None:
        """What each output must begin with. Some tokenizers open every target."""
        if given is None:
            opening = getattr(self.tokenizer, "target_start", ())
            return Ids.none(self.ledger.size).opened_with(opening) if opening else None
        return self._target(given, closing=())

    def labels(self, given: Any) -> Ids:
        """A target to score. Text gets the end token, which ids bring along."""
        return self._target(given, closing=(self.replay.ids.end_id,))

    def _sentence(self, text: Text) -> Ids:
        """A long one loses its end."""
        tokenizer, limit = self.source_tokenizer, self.limits.source_tokens
        ids, cut = self._tokenized(text, tokenizer, limit)
        self.ledger.skip(ids.lengths == 0)
        ids, closing = ids.opened_with(tokenizer.source_start), tokenizer.source_end
        self.ledger.note(cut | (ids.lengths + len(closing) > limit), Status.SOURCE_CUT)
        if tokenizer.sequence_length:  # A TextVectorization cuts the closing ids off too.
            return ids.closed_with(closing).first(limit)
        return ids.first(limit - len(closing)).closed_with(closing)

    def _source_ids(self, given: Ids) -> Ids:
        ids = self._checked(given, self.replay.source.pad_value, self._table("source"))
        self.ledger.skip(ids.lengths == 0)
        self.ledger.note(ids.lengths > self.limits.source_tokens, Status.SOURCE_CUT)
        return ids.first(self.limits.source_tokens)

    def _prompt(self, given: Text | Ids) -> Ids:
        """A long one loses its start, since its end is what the model is to continue."""
        opening, limit, special = (), self.limits.source_tokens, self.replay.ids
        if isinstance(given, Text):
            ids, cut = self._tokenized(given, self.tokenizer, limit, keeps_end=True)
            opening = self.tokenizer.target_start
        else:
            ids, cut = self._checked(given, special.pad_id, self.replay.graph.vocab_size), False
            adds_start = getattr(self.tokenizer, "adds_start", True)
            starts = (ids.padded(-1)[:, 0] == special.start_id) & adds_start
            ids = ids.without_first(self.ledger.xp.array(starts, "int32"))
        room = max(limit - len(opening), 0)
        self.ledger.note((ids.lengths > room) | cut, Status.SOURCE_CUT)
        return ids.last(room).opened_with(opening)

    def _sound(self, given: Audio) -> tuple[Arrays, Tensor]:
        """Every row counts as long as the limit, since the model reads the silence after it too."""
        ledger, layer = self.ledger, self.replay.source.front_end
        assert layer is not None
        frames = min(self.limits.source_tokens, layer.num_frames)
        most = layer.samples_in(frames)
        samples = read_samples(given, layer.sample_rate, most, self.strings, ledger)
        ledger.size += frames
        samples = ledger.xp.pad(samples, [[0, 0], [0, layer.num_samples - most]])
        return {"source": samples}, ledger.xp.zeros_like(ledger.size) + frames

    def _arrays(self, given: Arrays) -> tuple[Arrays, Tensor]:
        ledger, xp, source = self.ledger, self.ledger.xp, self.replay.source
        if not given:
            return {}, xp.zeros_like(ledger.size)

        def lengths_of(arrays: Arrays) -> Tensor:
            lengths = source.lengths(arrays)
            return lengths if xp is ops else ops.convert_to_numpy(lengths)

        whole = {name: xp.array(given[name], x.dtype) for name, x in source.inputs.items()}
        arrays = whole | {x: whole[x][:, : self.limits.source_tokens] for x in source.timed}
        for name, array in arrays.items():
            if size := self._table(name):
                self._refuse_any(~((array >= 0) & (array < size)))
            elif is_float(array):
                self._refuse_any(~xp.isfinite(array))
        lengths = lengths_of(arrays)
        if source.takes_ids:  # Features of zero may be silence, which is input all the same.
            ledger.skip(lengths == 0)
        ledger.note(lengths < lengths_of(whole), Status.SOURCE_CUT)
        ledger.size += lengths
        return arrays, lengths

    def _target(self, given: Text | Ids, closing: tuple[int, ...]) -> Ids:
        """A target is never cut: one that is too long is refused."""
        limit = self.limits.output_tokens
        if isinstance(given, Text):
            ids, cut = self._tokenized(given, self.tokenizer, limit)
            ids = ids.opened_with(self.tokenizer.target_start).closed_with(closing)
        else:
            ids = self._checked(given, self.replay.ids.pad_id, self.replay.graph.vocab_size)
            cut = False
        self.ledger.refuse((ids.lengths > limit) | cut, Status.BAD_INPUT)
        return ids.first(limit)

    def _tokenized(
        self, text: Text, tokenizer: Any, limit: int, keeps_end: bool = False
    ) -> tuple[Ids, Tensor]:
        as_it_is = tokenizer.keeps_spaces and self.replay.decoder_only
        ids, cut, _ = self.text(text, tokenizer, limit, keeps_end, strips=not as_it_is)
        return ids, cut

    def _checked(self, given: Ids, pad_id: int, table: int | None) -> Ids:
        """A client's ids, without their padding. A row that is out of range is refused."""
        ledger, width = self.ledger, self.ledger.xp.shape(given.values)[1]
        ledger.refuse((given.lengths < 0) | (given.lengths > width), Status.BAD_INPUT)
        values = given.padded(pad_id, width)
        if table:
            self._refuse_any((values < 0) | (values >= table))
        ids = Ids.unpadded(values, pad_id)
        ledger.size += ledger.xp.minimum(ids.lengths, self.limits.source_tokens) + _SPARE_TOKENS
        return ids

    def _refuse_any(self, bad: Tensor) -> None:
        axes = tuple(range(1, len(bad.shape)))
        self.ledger.refuse(self.ledger.xp.any(bad, axis=axes) if axes else bad, Status.BAD_INPUT)

    def _table(self, name: str) -> int | None:
        """How many ids an input can take, if a table looks them up."""
        source = self.replay.source
        if name == "source" and source.takes_ids:
            embedding = source.embedding
        else:
            given, calls = source.inputs[name], self.replay.graph.source_calls
            embedding = first_embedding([c for c in calls if any(x is given for x in c.inputs)])
        return None if embedding is None else table_size(embedding)
