"""The byte-level BPE of GPT-2, Whisper, SmolLM and Llama 3, from its `tokenizer.json`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.layers.base import register
from keras_transformer.tokenizers.base import BaseTokenizer, loaded, stripped
from keras_transformer.tokenizers.tokenizer_json import NEVER_IN_UTF8, BytePairs, as_piece

_ASSET = "tokenizer.json"


@register
class BytePairTokenizer(BaseTokenizer):
    """A byte-level BPE tokenizer in the format of Hugging Face's `tokenizer.json`.

    An added token that stands in a text, such as `<|im_start|>`, becomes its one id. Decoding
    leaves out those that the file marks as special.

    Args:
        definition: The file's bytes. Keras leaves them out when it loads a model, and supplies
            them afterwards.
        start_id, end_id: The special ids. They may be the same.
        pad_id: By default, or in place of `end_id`, an id that no text gives; failing that, the
            last special one.
        source_start, target_start, adds_start: See `BaseTokenizer`.
        keeps_spaces: False puts a space before each text, and strips each output, as for Whisper.
        vocab_size: For loading, when Keras supplies the file only afterwards.
    """

    def __init__(
        self,
        definition: bytes | None = None,
        *,
        start_id: int,
        end_id: int,
        pad_id: int | None = None,
        source_start: Sequence[int] = (),
        target_start: Sequence[int] = (),
        adds_start: bool = True,
        keeps_spaces: bool = True,
        vocab_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._loaded = None if definition is None else BytePairs(definition)
        self.vocab_size = vocab_size or len(self.pairs.spellings)
        self.start_id = self._checked("start_id", start_id)
        self.end_id = self._checked("end_id", end_id)
        self.pad_id = self._checked("pad_id", self._spare() if pad_id in (None, end_id) else pad_id)
        self._open_with(source_start, target_start)
        self.adds_start, self.keeps_spaces = adds_start, keeps_spaces

    @classmethod
    def from_file(cls, path: str | Path, **kwargs: Any) -> "BytePairTokenizer":
        """Reads a `tokenizer.json`. Takes the other arguments of the class."""
        return cls(Path(path).read_bytes(), **kwargs)

    def _spare(self) -> int:
        """Search never writes the pad id and the loss skips it, so it should be of no other use."""
        unused = [self.pairs.byte_ids[byte] for byte in NEVER_IN_UTF8]
        for token in (*unused, *sorted(self.pairs.special, reverse=True)):
            if token not in (-1, self.start_id, self.end_id):
                return token
        raise InputError("The vocabulary has no id to spare for padding: name one as the pad id.")

    @property
    def pairs(self) -> BytePairs:
        """What the file says."""
        return loaded(self._loaded)

    @property
    def unknown_bytes(self) -> bytes:
        return self.pairs.unknown_bytes

    def id_of(self, token: str) -> int | None:
        """The id of an added token, such as `<|im_end|>`; None if there is no such token."""
        return self.pairs.added.get(token)

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        shown = self.pairs.shown
        data = (b"".join(shown[token] for token in self._content(row)) for row in rows)
        texts = [text.decode(errors="replace") for text in data]
        return texts if self.keeps_spaces else stripped(texts)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [as_piece(self.pairs.spellings[self._checked("ids", token)]) for token in ids]

    def to_graph(self) -> Any:
        from keras_transformer.tokenizers.tf.byte_pair_graph import BytePairGraph

        return BytePairGraph(self.pairs, self.keeps_spaces)

    def save_assets(self, dir_path: str) -> None:
        Path(dir_path, _ASSET).write_bytes(self.pairs.definition)

    def load_assets(self, dir_path: str) -> None:
        self._loaded = BytePairs(Path(dir_path, _ASSET).read_bytes())

    def get_config(self) -> dict[str, Any]:
        own = {"adds_start": self.adds_start, "keeps_spaces": self.keeps_spaces}
        return {**super().get_config(), **self._id_config(), **own}
