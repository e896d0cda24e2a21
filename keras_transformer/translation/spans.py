"""What must come through a translation unchanged, and the placeholders that stand in for it.

    Press <b>Save</b> at 10:45, {name}.    is read by the model as
    Press 1[ Save2] at 3= 00:00|, 4_.      and answered with
    Pulsa 1[ Guardar2] a las 3_, 4_.

Every digit of a text is in some span, so no text can pass for a placeholder. Between `=` and `|`
stands a hint, from which the model chooses the words around: a number's shape, or a term.
A term is also written out in the answer, where the glossary's own spelling then takes its place.
"""

import collections
from collections.abc import Iterable, Sequence

import regex

from keras_transformer.requests.strings import literal

NUMBERS = 9  # A sentence's placeholders count from 1 to this, and then from 1 again.
PLAIN, OPENING, CLOSING, HINTED = "_", "[ ", "]", "= "  # After the number. T5 knows no "<".
HINT_END = "|"
PLACEHOLDER = r"[0-9]{0,8}[1-9](?:[_\]]|\[ ?|= [^|=]*\|)"  # As a model may write one.

# Those that TensorFlow's RE2 and Python's `regex` both know by these names.
_SCRIPTS = (
    "Latin Greek Cyrillic Armenian Georgian Hebrew Arabic Syriac Thaana Devanagari Bengali "
    "Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Tibetan Ethiopic Cherokee "
    "Mongolian Hangul Thai Lao Khmer Myanmar Han Hiragana Katakana"
)
SCRIPTS = tuple(_SCRIPTS.split())
_OWN_SHARE = 0.02  # Of a corpus's letters.
_OWN_SIGN = 0.002  # Of its sentences.
_PLAIN_SIGNS = ".,?!'’-\ufffd"

_UNSPACED = "".join(rf"\p{{{script}}}" for script in SCRIPTS[SCRIPTS.index("Thai") :])
LETTER = rf"[^\P{{L}}{_UNSPACED}]"  # Of a script that has spaces.
WORD = rf"{LETTER}(?:{LETTER}|\p{{M}})*|\p{{L}}\p{{M}}*"  # Without spaces, a word is one letter.

# Python's patterns backtrack, so a repeat that can fail needs a bound, unless it stops at whatever
# begins its pattern. RE2 spells bounds out, and has room only for small ones.
OPENING_TAG = r"<[A-Za-z][\w:.-]*(?: [^<>]*)?/?> *|<[0-9]{1,2}/?> *"
CLOSING_TAG = r" {0,8}</[\w:.-]+ ?>"
TAGS = {OPENING: OPENING_TAG, CLOSING: CLOSING_TAG}
NUMBER = "[$€£¥]?[0-9][0-9:.,/-]{0,9}%?"  # A span that is just this has its shape as a hint.
_IN_A_URL = r"[!#-&*-;=?-Z\\^_a-z|~\p{Latin}]|\([\w%-]*\)"
_END_OF_A_URL = r"[#$%&+/-9=A-Z_a-z~\p{Latin}-]|\([\w%-]*\)"
_ENDINGS = (
    "com org net edu gov io co uk eu info pdf txt csv json xml html md py js exe zip png jpg docx "
    "xlsx"
)
_CODE = "[A-Za-z]{0,32}[0-9][0-9A-Za-z]*"
_SYMBOL = "[©®™\u2190-\u21ff\u2300-\u23ff\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff]"
_SPANS = [
    OPENING_TAG,
    CLOSING_TAG,
    "<!--[^<>]*-->|&[A-Za-z]{2,10};|&#[0-9A-Fa-fx]{1,7};|`[^`]+`",
    rf"\b(?i:(?:https?|s?ftp|file)://|www\.|mailto:)(?:{_IN_A_URL})*(?:{_END_OF_A_URL})",
    r"\b[\w.%+-]{1,64}@[\w-]{1,63}(?:\.[\w-]+)+",  # An e-mail address.
    rf"\b(?:[\w-]{{1,63}}[./]){{0,4}}[\w-]{{1,63}}\.(?:{_ENDINGS.replace(' ', '|')})\b(?:/[\w-]+)*",
    r"\B(?:~?(?:/[\w.-]{0,63}\w){2,}|[@#]\w+|--[a-z][\w-]*)|\b[A-Z]:\\[\w.\\-]*\w",
    r"\{\{[^{}]+\}\}|[$%]?\{[^{} ]*\}|\$[A-Za-z_]\w*",
    r"%(?:[0-9]{1,2}\$|\(\w+\))?[-+#]?[0-9]{0,3}(?:\.[0-9]{1,2})?l?l?[sdifuxXegc@]|%[0-9%]",
    r"\b[A-Za-z0-9]{1,40}(?:_[A-Za-z0-9]+)+",  # A name from a program.
    rf"[$€£¥+]?(?:\b[A-Z]{{1,8}}[-/]){{0,3}}{_CODE}(?:[-/:.,]{_CODE}|[-/][A-Z]{{2,8}}\b)*%?",
    r"\p{Nd}+",
    f"{_SYMBOL}(?:{_SYMBOL}|[\ufe0f\u200d\u20e3\U000e0020-\U000e007f])*",
]


def span_pattern(own_scripts: tuple[str, ...], own_signs: str = "") -> str:
    """Where the source language's scripts or signs are given, all others are spans too."""
    word = rf"{foreign_letter(own_scripts)}(?:[^\P{{L}}{_any_of(own_scripts)}]|\p{{M}})*"
    signs = rf"[^\p{{L}}\p{{M}}\p{{Nd}}\p{{Z}}\p{{Cc}}\p{{Cf}}\p{{Co}}{literal(own_signs)}]"
    others = {f"{word}(?: {word})*": own_scripts, rf"\*{{2,3}}|{signs}": own_signs}
    return "|".join([*_SPANS, *(pattern for pattern, wanted in others.items() if wanted)])


def foreign_letter(own_scripts: tuple[str, ...]) -> str:
    return rf"[^\P{{L}}\p{{Common}}{_any_of(own_scripts)}]" if own_scripts else r"\x00"


def _any_of(scripts: Iterable[str]) -> str:
    return "".join(rf"\p{{{script}}}" for script in scripts)


def scripts_of(texts: Iterable[str]) -> tuple[str, ...]:
    """The scripts in which a language is written, from a sample of it."""
    letters = collections.Counter(regex.findall(r"[^\P{L}\p{Common}]", " ".join(texts)))
    counts = collections.Counter[str]()
    for letter, count in letters.items():
        counts[next((s for s in SCRIPTS if regex.match(rf"\p{{{s}}}", letter)), "")] += count
    own = [
        script for script, count in counts.most_common() if count >= _OWN_SHARE * letters.total()
    ]
    return () if "" in own else tuple(own)


def signs_of(texts: Sequence[str]) -> str:
    """The punctuation and symbols that a model can have learned, from a sample of its sources."""
    counts = collections.Counter(regex.findall(r"[\p{P}\p{S}]", " ".join(texts)))
    frequent = (sign for sign, count in counts.items() if count >= _OWN_SIGN * len(texts))
    return "".join(sorted({*_PLAIN_SIGNS, *frequent}))
