"""keras-nlp's tokenizers in the role of ours. Importing this file does not import keras-nlp."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_transformer.errors import InputError, cause
from keras_transformer.layers.base import register
from keras_transformer.tokenizers.base import GraphTokenizer
from keras_transformer.tokenizers.tokenizer_json import as_piece, spelling

_PACKAGE = "keras_hub"  # It holds the code, and `keras_nlp` is its alias.
_FAMILIES = ("SentencePieceTokenizer", "WordPieceTokenizer", "BytePairTokenizer")
_WELL_KNOWN = {
    "pad": ("<pad>", "[PAD]"),
    "start": ("<s>", "[CLS]", "[START]"),
    "end": ("</s>", "[SEP]", "[END]"),
}


def import_keras_nlp() -> Any:
    """The package, or an error that says how to get it."""
    try:
        return importlib.import_module(_PACKAGE)
    except Exception as error:  # On the wrong Keras, it can fail in any way.
        raise InputError(
            f"This needs keras-nlp, which cannot be imported ({cause(error)}). In a clone of "
            'this project, run `pip install ".[nlp]"`, which keeps Keras < 3.16, as it requires.'
        ) from error


@register
class KerasNLPTokenizer(GraphTokenizer):
    """A keras-nlp tokenizer with the special ids that a model needs.

    A model wraps a bare keras-nlp tokenizer by itself. Use this class to choose the ids.

    Args:
        tokenizer: A SentencePiece, WordPiece or byte-pair tokenizer, or a model's subclass of
            one. Its `sequence_length`, `add_bos` and `add_eos` are not used.
        pad_id, start_id, end_id: By default, those that the tokenizer declares, or else those of
            `<pad>` or `[PAD]`; `<s>`, `[CLS]` or `[START]`; and `</s>`, `[SEP]` or `[END]`.
        source_start: Ids that open every source, such as a task's prefix.
        target_start: Ids that open every target, after the start token.
        special_tokens: False keeps one that is typed in a text as text. True is keras-nlp's way.
        vocab_size: For loading, when Keras supplies the vocabulary only afterwards.
    """

    def __init__(
        self,
        tokenizer: Any,
        pad_id: int | None = None,
        start_id: int | None = None,
        end_id: int | None = None,
        source_start: Sequence[int] = (),
        target_start: Sequence[int] = (),
        *,
        special_tokens: bool = True,
        vocab_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._family = _family(tokenizer)
        _check_settings(tokenizer)
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size or _vocabulary_size(tokenizer)
        self.pad_id = self._special("pad", pad_id)
        self.start_id = self._special("start", start_id)
        self.end_id = self._special("end", end_id)
        self._open_with(source_start, target_start)
        self.special_tokens: bool = special_tokens
        self._graph: Any = None

    def _special(self, role: str, given: int | None) -> int:
        value = _own_id(self.tokenizer, role) if given is None else given
        if value is None:
            raise InputError(
                f"The {type(self.tokenizer).__name__} declares no {role} token, and has none of "
                f"{', '.join(_WELL_KNOWN[role])}: pass `KerasNLPTokenizer(it, {role}_id=...)`."
            )
        return self._checked(f"{role}_id", value)

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        return self.to_graph().decode_list([self._content(row) for row in rows])

    def to_graph(self) -> Any:
        from keras_transformer.tokenizers.tf.keras_nlp_graph import KerasNLPGraph

        if self._graph is None:
            _vocabulary_size(self.tokenizer)
            starts = {self.start_id, _own_id(self.tokenizer, "start")}
            silent = sorted(token for token in starts if token is not None)
            self._graph = KerasNLPGraph(
                self.tokenizer, self.target_start, silent, self.special_tokens
            )
        return self._graph

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._piece(self._checked("ids", int(token))) for token in ids]

    def _piece(self, token: int) -> str:
        entry = self.tokenizer.id_to_token(token)
        if token in (self.pad_id, self.start_id, self.end_id):
            return entry
        if self._family == "WordPieceTokenizer":
            suffix = entry.removeprefix(self.tokenizer.suffix_indicator)
            return suffix if suffix and suffix != entry else f"▁{entry}"
        return as_piece(spelling(entry)) if self._family == "BytePairTokenizer" else entry

    def get_config(self) -> dict[str, Any]:
        # The tokenizer goes in as an object, so that Keras notices if two wrappers share it.
        config = {"tokenizer": self.tokenizer, **self._id_config()}
        config["special_tokens"] = self.special_tokens
        if self._family == "WordPieceTokenizer":  # keras-nlp leaves this out of its own config.
            config["split_on_cjk"] = self.tokenizer.split_on_cjk
        return {**super().get_config(), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KerasNLPTokenizer":
        import_keras_nlp()
        config = {
            name: keras.saving.deserialize_keras_object(value) if isinstance(value, dict) else value
            for name, value in config.items()
        }
        if "split_on_cjk" in config:
            config["tokenizer"].split_on_cjk = config.pop("split_on_cjk")
        return cls(**config)


def _family(tokenizer: Any) -> str:
    package = sys.modules.get(_PACKAGE)  # Unless it has been imported, nothing is an instance.
    for name in _FAMILIES:
        if package is not None and isinstance(tokenizer, getattr(package.tokenizers, name)):
            return name
    raise InputError(
        "A tokenizer must be a `keras_transformer.Tokenizer`, a `TextVectorization` layer, or "
        f"keras-nlp's SentencePiece, WordPiece or byte-pair tokenizer. Received: {tokenizer!r:.80}"
    )


def _check_settings(tokenizer: Any) -> None:
    if not keras.backend.is_int_dtype(tokenizer.compute_dtype):
        raise InputError('The tokenizer gives strings, not ids: make it with `dtype="int32"`.')
    if not getattr(tokenizer, "split", True):
        raise InputError("The tokenizer takes words, not sentences: make it with `split=True`.")


def _vocabulary_size(tokenizer: Any) -> int:
    try:
        return int(tokenizer.vocabulary_size())
    except ValueError:
        raise InputError(
            f"The {type(tokenizer).__name__} has no vocabulary: give it one, or load the whole "
            "`.keras` file, since a config does not hold it."
        ) from None


def _own_id(tokenizer: Any, role: str) -> int | None:
    """A declared id counts only with its token: GPT-2 declares a pad id of 0, which is "!"."""
    vocabulary = set(tokenizer.get_vocabulary())
    candidates = (getattr(tokenizer, f"{role}_token", None), *_WELL_KNOWN[role])
    return next((int(tokenizer.token_to_id(t)) for t in candidates if t in vocabulary), None)
