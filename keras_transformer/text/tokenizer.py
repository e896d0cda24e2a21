"""Text to token ids and back, in Python and in an exported graph."""

import io
import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import sentencepiece

from keras_transformer.errors import InputError
from keras_transformer.layers.base import check_choice, check_positive, register
from keras_transformer.text.normalization import normalizer

__all__ = ["BaseTokenizer", "Tokenizer"]

KINDS = ("bpe", "unigram", "char")
_ASSET = "sentencepiece.model"


class BaseTokenizer(keras.Layer):
    """What a model needs of a tokenizer. It is a layer so that Keras saves its files.

    Attributes:
        vocab_size: Ids go from 0 to one less than this.
        pad_id, start_id, end_id: The special ids.
        source_start: Ids that open every source, such as a task's prefix.
        target_start: Ids that open every target, after the start token.
    """

    vocab_size: int
    pad_id: int
    start_id: int
    end_id: int
    source_start: tuple[int, ...] = ()
    target_start: tuple[int, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.built = True

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no special ones added."""
        raise NotImplementedError

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        """Each row's text, up to its end token."""
        raise NotImplementedError

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id's entry in the vocabulary. One that opens a word begins with "▁"."""
        raise NotImplementedError

    def to_graph(self) -> Any:
        """A `tf.Module` with `encode` (strings to ragged int32) and `decode`.

        Its `decode` is given neither padding nor the end token.
        """
        raise NotImplementedError

    def _content(self, row: Sequence[int]) -> list[int]:
        """A row's ids before the end token, less the padding."""
        ids = [int(token) for token in row]
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(f"Token id {token} is out of range: vocab_size={self.vocab_size}.")
        ids = ids[: ids.index(self.end_id)] if self.end_id in ids else ids
        return [token for token in ids if token != self.pad_id]


def text_list(texts: Iterable[str], name: str = "texts") -> list[str]:
    """A bare string is refused, since it would be taken letter by letter."""
    items = [texts] if isinstance(texts, str | bytes) else list(texts)
    if isinstance(texts, str | bytes) or not all(isinstance(item, str) for item in items):
        raise InputError(f"`{name}` must be a list of strings. Received: {texts!r:.60}")
    # A lone surrogate cannot be passed on as UTF-8.
    return [item if item.isascii() else item.encode(errors="replace").decode() for item in items]


@register
class Tokenizer(BaseTokenizer):
    """A SentencePiece tokenizer. Make one with `train` or `from_file`.

    Args:
        proto: The bytes of a SentencePiece model. Keras leaves them out when it loads a file,
            and supplies them afterwards.
        vocab_size, pad_id, start_id, end_id: By default, the SentencePiece model's own.
        source_start, target_start: See `BaseTokenizer`.
    """

    def __init__(
        self,
        proto: bytes | None = None,
        *,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        start_id: int | None = None,
        end_id: int | None = None,
        source_start: Sequence[int] = (),
        target_start: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._loaded = None if proto is None else _parse(proto)
        self.vocab_size = vocab_size or self._processor.get_piece_size()
        self.pad_id = self._special("pad_id", pad_id, "pad_id")
        self.start_id = self._special("start_id", start_id, "bos_id")
        self.end_id = self._special("end_id", end_id, "eos_id")
        self.source_start, self.target_start = tuple(source_start), tuple(target_start)

    def _special(self, name: str, given: int | None, native: str) -> int:
        value = getattr(self._processor, native)() if given is None else given
        if not 0 <= value < self.vocab_size:
            raise InputError(
                f"The SentencePiece model has no usable {name} ({value}): pass `{name}`, "
                f"from 0 to {self.vocab_size - 1}."
            )
        return value

    @classmethod
    def train(
        cls,
        texts: Iterable[str],
        vocab_size: int = 8000,
        *,
        kind: str = "bpe",
        sample_size: int = 500_000,
        seed: int = 0,
    ) -> "Tokenizer":
        """Learns a vocabulary, with pad 0, unknown 1, start 2 and end 3.

        Any character outside it is spelled in bytes, so no text is ever unknown. Accents are
        composed and runs of white space become one space; all else is kept as it is.

        Args:
            texts: Sentences, read once.
            vocab_size: The most entries. A corpus that cannot fill them gets fewer.
            kind: `"bpe"`, `"unigram"` or `"char"`.
            sample_size: The most sentences to learn from, drawn evenly from all.
            seed: Decides that draw.
        """
        check_positive(vocab_size=vocab_size, sample_size=sample_size)
        check_choice("kind", kind, KINDS)
        sample = _reservoir(
            text_list(texts) if isinstance(texts, str) else texts, sample_size, seed
        )
        if not sample:
            raise InputError("There is no text to learn a vocabulary from: every line is empty.")
        return cls(_train(text_list(sample), vocab_size, kind))

    @classmethod
    def from_file(cls, path: str | Path, **special_ids: Any) -> "Tokenizer":
        """Reads a SentencePiece `.model` file; `pad_id`, `start_id` or `end_id` may be given."""
        return cls(Path(path).read_bytes(), **special_ids)

    @property
    def proto(self) -> bytes:
        """The SentencePiece model's bytes."""
        return self._processor.serialized_model_proto()

    @property
    def _processor(self) -> sentencepiece.SentencePieceProcessor:
        if self._loaded is None:
            raise InputError(
                "This tokenizer has no vocabulary: a config does not hold one. "
                "Load the whole `.keras` file, or use `Tokenizer.train`."
            )
        return self._loaded

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(text_list(texts))

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        return [self._processor.decode(self._content(row)) for row in rows]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(int(token)) for token in ids]

    def to_graph(self) -> Any:
        from keras_transformer.text.sentencepiece_graph import SentencePieceGraph

        return SentencePieceGraph(self.proto)

    def save_assets(self, dir_path: str) -> None:
        (Path(dir_path) / _ASSET).write_bytes(self.proto)

    def load_assets(self, dir_path: str) -> None:
        self._loaded = _parse((Path(dir_path) / _ASSET).read_bytes())

    def get_config(self) -> dict[str, Any]:
        names = ("vocab_size", "pad_id", "start_id", "end_id", "source_start", "target_start")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _parse(proto: bytes) -> sentencepiece.SentencePieceProcessor:
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(proto)
    except (RuntimeError, TypeError, ValueError, OSError):
        raise InputError(f"This is not a SentencePiece model: {proto!r:.40}") from None
    return processor


def _reservoir(texts: Iterable[str], size: int, seed: int) -> list[str]:
    """An even sample in one pass. SentencePiece's own draws from a process-wide generator."""
    rng = random.Random(seed)
    sample: list[str] = []
    for count, text in enumerate(t for t in texts if not isinstance(t, str) or t.strip()):
        if count < size:
            sample.append(text)
        elif (slot := int(rng.random() * (count + 1))) < size:
            sample[slot] = text
    return sample


def _train(sample: list[str], vocab_size: int, kind: str) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text[:1000] for text in sample),  # It skips longer ones whole.
            model_writer=model,
            model_type=kind,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalizer=normalizer(),
            character_coverage=0.9999,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        cure = f"use at least {needed[1]}" if needed else f"SentencePiece says: {error}"
        raise InputError(
            f"Cannot learn a vocabulary of {vocab_size} entries, which must hold the text's "
            f"characters, 256 bytes and 4 special tokens: {cure}."
        ) from None
    return model.getvalue()
