"""How to decode."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

from keras_transformer.errors import InputError, check_choice, check_positive
from keras_transformer.translation.glossary import as_terms
from keras_transformer.translation.spans import SCRIPTS

LONGEST = 65_536  # Tokens in a source or an output.
# Far above real use. Time and memory grow with each, and a slip of the finger must not use them up.
_MOST = {
    "beam_size": 256,
    "n_best": 1024,
    "max_length": LONGEST,
    "min_length": LONGEST,
    "no_repeat_ngram_size": 64,
}
_MOST_STOP_BYTES = 256
TEXT_STEPS = ("split_sentences", "match_case", "protect_spans")  # The options that work on text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """The keyword arguments of `generate`, `translate` and `export`.

    Setting any of `temperature`, `top_k` and `top_p` samples in place of searching.

    Attributes:
        beam_size: Hypotheses kept alive per sentence, up to 256; 1 is greedy search.
        n_best: Hypotheses returned per sentence; when sampling, up to 1,024 independent samples.
        length_penalty: The exponent of the length term that divides a summed log-probability.
            Higher favours longer output.
        length_formula: That term's base: `"gnmt"` is (5 + length) / 6, `"plain"` is the length.
        stop_rule: When a sentence's beam search ends. `"proven"`: when no better output can
            follow. The others are transformers' rules, which pretrained models are tuned for; both
            wait until `beam_size` hypotheses have ended. `"when_full"` stops then, and
            `"when_behind"` once the best live one, scored as it stands, is behind them all.
        max_length: The most tokens to generate, the end token included, up to 65,536. By default,
            each sentence gets `max_length_ratio` times its source's length, plus 10.
        max_length_ratio: See `max_length`.
        min_length: The fewest tokens before the end token.
        max_source_length: Source text is cut to this many tokens, and always to 65,536.
            A source loses its end, and a prompt its start. Features are counted in frames, and left
            at 512 their limit follows the model.
        banned_tokens: Ids never to emit.
        no_repeat_ngram_size: Forbids any run of this many tokens from occurring twice; up to 64.
        repetition_penalty: Multiplies the log-probability of a token that has already occurred.
        stop: Strings, of up to 256 bytes in all. An output ends as soon as it holds one, and its
            text is cut before it.
        split_sentences: Translates each sentence of a text by itself, and keeps its line breaks,
            indents and bullets. The lengths above then hold for each sentence.
        match_case: A sentence in capitals or in Title Case is read in lower case, and answered in
            its own case.
        protect_spans: Numbers, addresses, `{names}`, tags and emoji are given to the model as
            placeholders, and put back unchanged. The model must have been trained with `augment`.
        source_scripts: Those of the source's language, such as `("Latin",)`. With `protect_spans`,
            words in any other come through unchanged.
        source_signs: Its punctuation and symbols, as one string. Any others come through likewise.
        glossary: A dict from source terms, in any case, to the target terms that they must become.
            It needs `protect_spans`.
        temperature: Divides log-probabilities before sampling. 0 is greedy search, whatever the
            beam's size, `top_k` and `top_p`.
        top_k: Samples among this many likeliest tokens.
        top_p: Samples among the fewest likeliest tokens whose probability reaches this.
        seed: Makes sampling repeatable.
        language: For Whisper, what is spoken, such as `"de"`. `"auto"` detects it in each file.
        task: For Whisper, `"transcribe"`, or `"translate"` to write English.
    """

    beam_size: int = 4
    n_best: int = 1
    length_penalty: float = 0.6
    length_formula: str = "gnmt"
    stop_rule: str = "proven"
    max_length: int | None = None
    max_length_ratio: float = 2.0
    min_length: int = 1
    max_source_length: int = 512
    banned_tokens: tuple[int, ...] = ()
    no_repeat_ngram_size: int | None = None
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    split_sentences: bool = False
    match_case: bool = False
    protect_spans: bool = False
    source_scripts: tuple[str, ...] = ()
    source_signs: str = ""
    glossary: Any = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    language: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "banned_tokens", tuple(map(int, self.banned_tokens)))
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        check_positive(beam_size=self.beam_size, n_best=self.n_best, max_length=self.max_length)
        check_positive(max_source_length=self.max_source_length, top_k=self.top_k)
        check_positive(no_repeat_ngram_size=self.no_repeat_ngram_size)
        check_choice("length_formula", self.length_formula, ("gnmt", "plain"))
        check_choice("stop_rule", self.stop_rule, ("proven", "when_full", "when_behind"))
        self._check_range("length_penalty", -10, 10)
        self._check_range("min_length", -1, math.inf, "0 or more")
        self._check_range("top_p", 0, 1)
        for name in ("max_length_ratio", "repetition_penalty"):
            self._check_range(name, 0, math.inf, "above 0")
        if self.temperature != 0:
            self._check_range("temperature", 0, math.inf, "0 or more")
        elif self.n_best > 1:
            raise InputError(
                f"temperature=0 is greedy search, with one output. Received: n_best={self.n_best}"
            )
        self._check_text_steps()
        for name, most in _MOST.items():
            self._check_range(name, -1, most, f"at most {most:,}")
        if self.n_best > self.beam_size and not self.samples:
            raise InputError(
                f"n_best={self.n_best} needs a beam at least as wide. "
                f"Received: beam_size={self.beam_size}"
            )

    def _check_text_steps(self) -> None:
        object.__setattr__(self, "source_scripts", tuple(self.source_scripts))
        object.__setattr__(self, "glossary", as_terms(self.glossary))
        for script in self.source_scripts:
            check_choice("source_scripts", script, SCRIPTS)
        for name in TEXT_STEPS:
            check_choice(name, getattr(self, name), (False, True))
            if self.stop and getattr(self, name):
                raise InputError(
                    f"`stop` ends the model's own output, which `{name}` rewrites. Choose one."
                )
        if self.glossary and not self.protect_spans:
            raise InputError(
                "A glossary needs `protect_spans`, and a model that has learned its placeholders. "
                "`train --augment` makes one, also with --init from this model."
            )

    @property
    def works_on_text(self) -> bool:
        """Whether a text is rewritten before the model reads it."""
        return any(getattr(self, name) for name in TEXT_STEPS)

    def _check_range(self, name: str, above: float, at_most: float, words: str = "") -> None:
        value = getattr(self, name)
        finite = isinstance(value, numbers.Real) and math.isfinite(value)
        if value is not None and not (finite and above < value <= at_most):
            words = words or f"above {above} and at most {at_most}"
            raise InputError(f"`{name}` must be {words}. Received: {value!r}")

    @property
    def samples(self) -> bool:
        """Whether these options ask for sampling."""
        given = (self.temperature, self.top_k, self.top_p)
        return self.temperature != 0 and any(value is not None for value in given)

    def replace(self, **changes: Any) -> "DecodingOptions":
        """A copy with some options changed."""
        names = [field.name for field in dataclasses.fields(self)]
        for name in sorted(changes.keys() - names):
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"There are: {', '.join(names)}."
            raise InputError(f"`{name}` is not a decoding option. {hint}")
        return dataclasses.replace(self, **changes)


GREEDY: dict[str, Any] = {"beam_size": 1, "temperature": None, "top_k": None, "top_p": None}


def spelled_out(options: DecodingOptions) -> DecodingOptions:
    """The same search, with `temperature=0` written as a beam of 1."""
    return options.replace(**GREEDY) if options.temperature == 0 else options


def _stop_strings(given: Any) -> tuple[str, ...]:
    """A bare string is one stop, not a stop for each letter."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    stops = tuple(given) if is_list else () if given is None else (given,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"`stop` must be a list of strings, none empty. Received: {given!r:.60}")
    try:
        size = len("".join(stops).encode())
    except UnicodeEncodeError:
        raise InputError(f"`stop` must be valid Unicode. Received: {given!r:.60}") from None
    if size > _MOST_STOP_BYTES:
        raise InputError(f"`stop` may have {_MOST_STOP_BYTES} bytes in all. Received: {size}")
    return stops
