"""Keras's `TextVectorization` in the role of our tokenizers."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_transformer.errors import DataWarning, InputError
from keras_transformer.layers.base import register
from keras_transformer.tokenizers.base import GraphTokenizer, Vocabulary, loaded, text_list

_PAD, _UNKNOWN = 0, 1  # In every such layer.


@register
class VectorizerTokenizer(GraphTokenizer):
    """A copy of a `keras.layers.TextVectorization` that gives the same ids, and also decodes.

    A model wraps a bare layer by itself. To do it yourself, use `from_layer`.

    Args:
        vocabulary: The words in the order of their ids. Keras leaves them out when it loads a
            file, and supplies them afterwards.
        standardize, split: The layer's, with a function in the form in which it is stored.
        separator: What stands between two words in decoded text.
        source_end: Ids that close every source. For the other arguments, see `BaseTokenizer`.
    """

    def __init__(
        self,
        vocabulary: Sequence[str] = (),
        *,
        standardize: Any,
        split: Any,
        separator: str,
        vocab_size: int,
        pad_id: int = _PAD,
        start_id: int = _PAD,
        end_id: int = _PAD,
        source_start: Sequence[int] = (),
        source_end: Sequence[int] = (),
        target_start: Sequence[int] = (),
        sequence_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        from keras_transformer.tokenizers.tf.words import Words

        super().__init__(**kwargs)
        self._vocabulary, self._words = Vocabulary(vocabulary), Words(standardize, split)
        self.separator, self.sequence_length = separator, sequence_length
        self.vocab_size = vocab_size
        self.pad_id, self.start_id, self.end_id = pad_id, start_id, end_id
        self.source_start, self._source_end = tuple(source_start), tuple(source_end)
        self.target_start = tuple(target_start)

    @classmethod
    def from_layer(
        cls,
        layer: keras.layers.TextVectorization,
        start_token: str | None = None,
        end_token: str | None = None,
        *,
        writes: bool = True,
    ) -> "VectorizerTokenizer":
        """Copies the layer's vocabulary and settings as they are now.

        Args:
            layer: Adapted, or given a vocabulary.
            start_token, end_token: The words around every target. By default, those that the
                layer's `standardize` adds, or else `[start]` and `[end]`, also in capitals.
            writes: False for a layer that only reads sources, and so needs neither word.
        """
        from keras_transformer.tokenizers.tf.words import Words, stored

        config = _checked_config(layer)
        steps = {name: stored(name, config[name]) for name in ("standardize", "split")}
        reading = _Reading(Vocabulary(list(map(str, layer.get_vocabulary()))), Words(**steps))
        markers: dict[str, Any] = {}
        if writes:
            markers["start_id"] = reading.marker("start", start_token, reading.opening)
            markers["end_id"] = reading.marker("end", end_token, reading.closing)
        return cls(
            reading.vocabulary.pieces,
            separator="" if reading.splits_letters else " ",
            vocab_size=len(reading.vocabulary.pieces),
            source_start=reading.ids(reading.opening),
            source_end=reading.ids(reading.closing),
            sequence_length=config["output_sequence_length"],
            **steps,
            **markers,
        )

    @property
    def source_end(self) -> tuple[int, ...]:
        return self._source_end

    @property
    def unknown_id(self) -> int:
        """Stands for any word outside the vocabulary."""
        return _UNKNOWN

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        words = self._vocabulary.pieces
        return [
            self.separator.join(words[id_] for id_ in self._content(row) if id_ != self.start_id)
            for row in rows
        ]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        special = (self.pad_id, self.start_id, self.end_id)
        spaced = (
            ("" if token in special else self.separator) + self._vocabulary.pieces[token]
            for token in ids
        )
        return [piece.replace(" ", "▁") for piece in spaced]

    def to_graph(self) -> Any:
        from keras_transformer.tokenizers.tf.words import VectorizerGraph

        pieces = loaded(self._vocabulary.pieces or None)
        # A model puts these around a text by itself, so `encode` takes them off.
        ends = (self.source_start, self.source_end)
        if self.end_id != self.pad_id:
            ends = ((self.start_id,), (self.end_id,))
        return VectorizerGraph(self._words, pieces, _UNKNOWN, *ends, self.start_id, self.separator)

    def save_assets(self, dir_path: str) -> None:
        self._vocabulary.save(dir_path)

    def load_assets(self, dir_path: str) -> None:
        self._vocabulary = Vocabulary.load(dir_path)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("separator", "source_end", "sequence_length")}
        return {**super().get_config(), **self._id_config(), **self._words.config, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VectorizerTokenizer":
        return cls(**config)  # Keras's own would bury an `InputError` under the whole config.


def _checked_config(layer: Any) -> dict[str, Any]:
    if type(layer) is not keras.layers.TextVectorization:
        raise InputError(
            "This takes `keras.layers.TextVectorization` itself, since a subclass may read text "
            f"in its own way. Received: {type(layer).__name__}"
        )
    config = layer.get_config()
    usable = {
        "output_mode": config["output_mode"] == "int",
        "ngrams": config["ngrams"] in (None, 1, (1,)),
        "split": config["split"] is not None,
        "encoding": config["encoding"].lower() in ("utf-8", "utf8"),
    }
    for name in (name for name, is_usable in usable.items() if not is_usable):
        raise InputError(
            f"Layer '{layer.name}' has {name}={config[name]!r}. A tokenizer gives one id for each "
            f"word of UTF-8 text, in order: leave `{name}` at its default."
        )
    if layer.vocabulary_size() <= _UNKNOWN + 1:
        raise InputError(f"Layer '{layer.name}' has no vocabulary yet: call its `adapt` first.")
    return config


class _Reading:
    """What a few trial texts show of a layer's way of reading.

    Attributes:
        opening, closing: The words that its `standardize` puts around every text, if any.
        splits_letters: Whether its "words" are characters.
    """

    def __init__(self, vocabulary: Vocabulary, words: Any) -> None:
        self.vocabulary, self._words = vocabulary, words
        rows = words.of(["a", "ab", "", vocabulary.pieces[-1]])
        self.splits_letters = len(rows[1]) > len(rows[0])
        self.opening = list(os.path.commonprefix(rows))
        backwards: list[Any] = [row[len(self.opening) :][::-1] for row in rows]
        self.closing = list(os.path.commonprefix(backwards))[::-1]

    def ids(self, words: list[str]) -> list[int]:
        return [self.vocabulary.ids.get(word, _UNKNOWN) for word in words]

    def marker(self, role: str, given: str | None, added: list[str]) -> int:
        """The id of the start or end word. `added` is what the layer itself puts in its place."""
        known = self.vocabulary.ids
        if given is None:
            usual = [*added, f"[{role}]", f"[{role.upper()}]"]
            word = next((word for word in usual if word in known), None)
        else:
            word = given if given in known else self._standardized(role, given)
        if word is None or known.get(word, _UNKNOWN) <= _UNKNOWN:
            raise InputError(
                f"The target's vocabulary has no {role} word {given or f'[{role}]'!r}. Pass "
                f"`{role}_token=`, and adapt the layer on targets that hold that word."
            )
        if added not in ([], [word]):
            raise InputError(
                f"`standardize` puts {' '.join(added)!r} at the {role} of every target, so that "
                f"must be one word, and be the `{role}_token`. Received: {word!r}"
            )
        return known[word]

    def _standardized(self, role: str, token: str) -> str | None:
        """The one word that the layer makes of `token`, as it did in the training text."""
        (row,) = self._words.of(text_list([token], f"{role}_token"))
        words = row[len(self.opening) : len(row) - len(self.closing)]
        if len(words) != 1 or words[0] not in self.vocabulary.ids:
            return None
        if words[0].isalpha() and not token.isalpha():
            warnings.warn(
                f"`standardize` turns {token!r} into {words[0]!r}, so the model takes that word "
                f"for the {role} of a target, also in the middle of a sentence.",
                DataWarning,
                stacklevel=2,
            )
        return words[0]
