"""The first step of a request: what was sent is checked, mended and cut to the limits."""

import dataclasses
from typing import Any, NamedTuple

from keras import ops

from keras_transformer.backend.tensors import Tensor, is_float
from keras_transformer.decoding.replay.inputs import first_embedding, table_size
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.requests.limits import Limits
from keras_transformer.requests.rows import Ids, Ledger
from keras_transformer.requests.strings import MARK, Strings
from keras_transformer.status import Status
from keras_transformer.tokenizers.base import encode_options

_SPARE_TOKENS = 4  # Counted for a row beyond its own, since one word's translation can be long.

Arrays = dict[str, Tensor]  # The model's own inputs, such as features, by name.


class Text(NamedTuple):
    strings: Tensor  # [batch] of UTF-8 bytes


@dataclasses.dataclass(frozen=True)
class TextReader:
    """Reads one request, and writes whatever it cuts, mends or refuses into the `ledger`."""

    limits: Limits
    strings: Strings
    ledger: Ledger
    special_tokens: bool | None = None  # The option. None leaves it to the tokenizer.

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
        before = self.ledger.status
        clean, cut = self.cleaned(text, keeps_end, strips=strips)
        kept = slice(-limit - 1, None) if keeps_end else slice(limit + 1)
        read = self.strings.strip(clean) if strips else clean
        ids = self.encoded(read, tokenizer, kept, before, self.special_tokens)
        self.count(text, ids)
        return ids, cut, clean

    def encoded(
        self, clean: Tensor, tokenizer: Any, kept: slice, before: Tensor, special_tokens: Any
    ) -> Ids:
        """The `kept` ids of texts whose status, until they were cleaned, was `before`."""
        ledger, strings = self.ledger, self.strings
        how = encode_options(tokenizer, special_tokens)
        ids = Ids(*strings.encode(tokenizer, clean, kept, **how))
        sound = ledger.status == before  # Bad bytes are the likelier cause of an unknown word.
        if tokenizer.unknown_id is not None:
            ledger.note(sound & ids.holds(tokenizer.unknown_id), Status.UNKNOWN_TEXT)
        if lacking := tokenizer.unknown_bytes.replace(MARK.encode(), b""):
            ledger.note(sound & strings.holds(clean, lacking), Status.UNKNOWN_TEXT)
        return ids

    def count(self, text: Text, ids: Ids) -> None:
        """Adds a text to what its row has sent."""
        sizes = self.strings.sizes(text.strings)
        self.ledger.size += self.ledger.xp.minimum(sizes, ids.lengths + _SPARE_TOKENS)

    def ids(self, given: Ids, pad_id: int, table: int | None) -> Ids:
        """A client's ids, without their padding. A row that is out of range is refused."""
        ledger, width = self.ledger, self.ledger.xp.shape(given.values)[1]
        ledger.refuse((given.lengths < 0) | (given.lengths > width), Status.BAD_INPUT)
        values = given.padded(pad_id, width)
        if table:
            self._refuse_any((values < 0) | (values >= table))
        ids = Ids.unpadded(values, pad_id)
        ledger.size += ledger.xp.minimum(ids.lengths, self.limits.source_tokens) + _SPARE_TOKENS
        return ids

    def arrays(self, given: Arrays, replay: Replay) -> tuple[Arrays, Tensor]:
        """A model's own inputs, such as features, and each row's length."""
        ledger, xp, source = self.ledger, self.ledger.xp, replay.source

        def lengths_of(arrays: Arrays) -> Tensor:
            lengths = source.lengths(arrays)
            return lengths if xp is ops else ops.convert_to_numpy(lengths)

        whole = {name: xp.array(given[name], x.dtype) for name, x in source.inputs.items()}
        arrays = source.cut(whole, self.limits.source_tokens)
        for name, array in arrays.items():
            if size := table_of(replay, name):
                self._refuse_any(~((array >= 0) & (array < size)))
            elif is_float(array):
                self._refuse_any(~xp.isfinite(array))
        lengths = lengths_of(arrays)
        if source.takes_ids:  # Features of zero may be silence, which is input all the same.
            ledger.skip(lengths == 0)
        ledger.note(lengths < lengths_of(whole), Status.SOURCE_CUT)
        ledger.size += lengths
        return arrays, lengths

    def _refuse_any(self, bad: Tensor) -> None:
        axes = tuple(range(1, len(bad.shape)))
        self.ledger.refuse(self.ledger.xp.any(bad, axis=axes) if axes else bad, Status.BAD_INPUT)


def table_of(replay: Replay, name: str) -> int | None:
    """How many ids an input can take, if a table looks them up."""
    source = replay.source
    if name == "source" and source.takes_ids:
        embedding = source.embedding
    else:
        given, calls = source.inputs[name], replay.graph.source_calls
        embedding = first_embedding([c for c in calls if any(x is given for x in c.inputs)])
    return None if embedding is None else table_size(embedding)
