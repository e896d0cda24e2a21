"""What an export is to hold: its signatures, their decoding options and their limits."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.errors import InputError
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.files import DEFAULT, SIGNATURES
from keras_transformer.serving.graph.limits import Limits

_NO_SAMPLING = {"temperature": None, "top_k": None, "top_p": None}
# A model trained with label smoothing spreads a tenth of its probability over the whole vocabulary.
_SAMPLING = {"top_k": 10}


@dataclasses.dataclass(frozen=True)
class Plan:
    signatures: tuple[str, ...]
    default: DecodingOptions  # of `serving_default` and `tokens`
    ranked: DecodingOptions  # of `n_best` and `with_options`
    sampled: DecodingOptions  # of `sample`
    limits: Limits
    merges: bool  # Whether a server may run the rows of different requests together.
    xla: bool  # Whether the default search has a compiled form for single sentences.

    @classmethod
    def of(
        cls,
        model: Seq2Seq,
        options: dict[str, Any],
        signatures: Sequence[str] | None,
        sampling: Mapping[str, Any] | None,
        xla: bool = False,
    ) -> "Plan":
        translator = model.translator
        asked = translator.options(options)
        translator.generator.check(asked)
        default = asked.replace(n_best=1, max_source_length=translator.source_limit(asked))
        n_best = options.get("n_best", asked.n_best if asked.n_best > 1 else asked.beam_size)
        reads_text = model.source_tokenizer is not None
        if xla and not (reads_text and translator.generator.can_compile):
            raise InputError(
                "An XLA export needs an encoder-decoder model that reads text, masks its padding "
                "and decodes with a cache."
            )
        return cls(
            signatures=_names(signatures, reads_text),
            default=default,
            ranked=default.replace(n_best=n_best, **_NO_SAMPLING),
            sampled=_sampled(default, sampling),
            limits=Limits.of(translator, default),
            # A server pads arrays with their first element, and only text comes with its length.
            merges=translator.generator.verdict.ignores_padding and reads_text,
            xla=xla,
        )


def _names(signatures: Sequence[str] | None, reads_text: bool) -> tuple[str, ...]:
    offered = [name for name in SIGNATURES if name != "tokens" or reads_text]
    if signatures is None:
        return tuple(offered)
    if isinstance(signatures, str) or set(signatures) - set(offered):
        raise InputError(f"`signatures` must be a list among {offered}. Received: {signatures!r}")
    return tuple(name for name in offered if name == DEFAULT or name in signatures)


def _sampled(default: DecodingOptions, sampling: Mapping[str, Any] | None) -> DecodingOptions:
    if not sampling:
        return default if default.samples else default.replace(**_SAMPLING)
    if sampling.keys() - _NO_SAMPLING.keys() or all(value is None for value in sampling.values()):
        raise InputError(f"`sampling` sets {list(_NO_SAMPLING)}. Received: {sampling!r}")
    return default.replace(**{**_NO_SAMPLING, **sampling})
