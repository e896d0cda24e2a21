"""The model class: a functional graph that can also search, score and translate."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.graph import named_inputs, producer
from keras_transformer.decoding.replay.replay import Replay, SpecialIds
from keras_transformer.decoding.runner import Scores
from keras_transformer.decoding.search.task import Hypotheses
from keras_transformer.fitting.token_fit import TokenFit
from keras_transformer.layers.base import register
from keras_transformer.model.translator import Translation, Translator
from keras_transformer.model.trunk import tied_trunk
from keras_transformer.model.wiring import check_assets, with_assets
from keras_transformer.text.tokenizers.base import BaseTokenizer


@register
class Seq2Seq(TokenFit, keras.Model):
    """A functional model from a source and the target so far to the next token's logits.

    Any such graph gets a loss per real token, exact distributed training, cached search and
    export. One `.keras` file holds it whole, with its tokenizers.

    Args:
        inputs: `{"source": ..., "target": ...}`. The source is ids or float features, and any
            further inputs belong to it. With `target` alone, the model is decoder-only.
        outputs: Logits, `[batch, time, vocabulary]`.
        name: The model's name.
        tokenizer: Gives the model text: a `Tokenizer`, or one of keras-nlp's.
        source_tokenizer: For a separate source vocabulary.
        pad_id, start_id, end_id: By default the tokenizer's, or else 0, 2 and 3.
        decoding: The model's own defaults for `generate`, `translate` and `export`.
    """

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        name: str | None = None,
        *,
        tokenizer: Any = None,
        source_tokenizer: Any = None,
        pad_id: int | None = None,
        start_id: int | None = None,
        end_id: int | None = None,
        decoding: DecodingOptions | None = None,
        **kwargs: Any,
    ) -> None:
        named_inputs(inputs)
        logits = with_assets(
            outputs,
            tokenizer=tokenizer,
            source_tokenizer=source_tokenizer,
            pad_id=pad_id,
            start_id=start_id,
            end_id=end_id,
            decoding=decoding,
        )
        super().__init__(inputs, logits, name=name, **kwargs)
        assets = producer(self.outputs[0]).operation
        self.replay = Replay(self, SpecialIds(assets.pad_id, assets.start_id, assets.end_id))
        check_assets(assets, self.replay)
        self.translator = Translator(assets, self.replay)

    @classmethod
    def from_model(cls, model: keras.Model, **kwargs: Any) -> "Seq2Seq":
        """Wraps a plain model with `source` and `target` inputs, and shares its weights.

        Takes the keyword arguments of `Seq2Seq`. A subclassed model is taken to read a dict of
        ids; it shows no graph, so it decodes without a cache.
        """
        if getattr(model, "inputs", None):
            return cls(model.input, model.output, **kwargs)
        inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in _INPUTS}
        return cls(inputs, model(inputs), **kwargs)

    @property
    def tokenizer(self) -> BaseTokenizer | None:
        """The target's tokenizer, if the model has one."""
        return self.translator.assets.tokenizer

    @property
    def source_tokenizer(self) -> BaseTokenizer | None:
        """The source's tokenizer, which may be the target's; None if the model reads no text."""
        return self.translator.source_tokenizer

    @property
    def pad_id(self) -> int:
        return self.translator.assets.pad_id

    @property
    def start_id(self) -> int:
        return self.translator.assets.start_id

    @property
    def end_id(self) -> int:
        return self.translator.assets.end_id

    @property
    def decoding(self) -> DecodingOptions:
        """The defaults for `generate`, `translate` and `export`; saved with the model."""
        return self.translator.assets.decoding

    @decoding.setter
    def decoding(self, options: DecodingOptions) -> None:
        self.translator.assets.decoding = options

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.fit`, on `make_dataset(...)` or on arrays of shifted ids and labels."""
        ignored_label = getattr(self.loss, "ignore_class", None)
        self.replay.check_arrays(x, y, ignored_label)
        self.replay.forget_verdict()
        return super().fit(x, y, *args, **kwargs)

    def _tied_trunk(self) -> Any:
        return tied_trunk(self, self.replay.graph)

    def generate(self, source: Any, *, prefix: Any = None, **options: Any) -> Hypotheses:
        """Searches for, or samples, the target's ids.

        Args:
            source: Padded ids or features, a list of rows of any lengths, or a dict by input name.
                For a decoder-only model these are the prompts, which follow the start token and
                are neither returned, scored nor counted in any length.
            prefix: Ids that each row's output must begin with, padded or as a list of rows.
            **options: See `DecodingOptions`: `beam_size`, `n_best`, `max_length`,
                `length_penalty` and so on.

        Returns:
            `Hypotheses` of NumPy arrays; inside a `tf.function`, of tensors.
        """
        return self.translator.generate(source, prefix, options)

    def translate(
        self, texts: Any, *, prefixes: Sequence[str] | None = None, **options: Any
    ) -> list[str]:
        """The best output for each text, in order; blank for blank.

        Args:
            texts: A list of strings; for a model that reads no text, what `generate` takes.
            prefixes: For each, text that its output must begin with.
            **options: See `DecodingOptions`.
        """
        return self.translator.best_texts(texts, prefixes, options)

    def translate_n_best(
        self, texts: Any, *, prefixes: Sequence[str] | None = None, **options: Any
    ) -> list[list[Translation]]:
        """As `translate`, but gives up to `n_best` outputs for each text, with their scores."""
        return self.translator.translate(texts, prefixes, self.translator.options(options))

    def score(self, source: Any, target: Any) -> Scores:
        """The log-probability of given targets, per token and per sentence.

        Args:
            source: Strings, or what `generate` takes; None for a decoder-only model.
            target: Strings, or ids in the form that `generate` returns: no start token, an end
                token, then padding.
        """
        return self.translator.score(source, target)


_INPUTS = ("source", "target")
