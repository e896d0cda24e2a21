"""What must come through a translation unchanged, and the placeholders that stand in for it.

    Press <b>Save</b> at 10:45, {name}.    is read by the model as
    Press 1[ Save2] at 3= 00:00|, 4_.      and answered with
    Pulsa 1[ Guardar2] a las 3_, 4_.

The signs of a placeholder are spans themselves, so no text can pass for one. Between `=` and `|`
stands a hint, from which the model chooses the words around: a number's shape, or a term.
A term is also written out in the answer, where the glossary's own spelling then takes its place.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.requests.strings import Strings, as_strings, literal
from keras_transformer.translation import number_formats

NUMBERS = 9  # A sentence's placeholders count from 1 to this, and then from 1 again.
PLAIN, OPENING, CLOSING, HINTED = "_", "[ ", "]", "= "  # After the number. T5 knows no "<".
HINT_END = "|"
RESERVED = "_[]=|*"  # Those signs, and Markdown's.

# Those that TensorFlow's RE2 and Python's `regex` both know by these names.
_SCRIPTS = (
    "Latin Greek Cyrillic Armenian Georgian Hebrew Arabic Syriac Thaana Devanagari Bengali "
    "Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Tibetan Ethiopic Cherokee "
    "Mongolian Hangul Thai Lao Khmer Myanmar Han Hiragana Katakana"
)
SCRIPTS = tuple(_SCRIPTS.split())
_UNSPACED = "".join(rf"\p{{{script}}}" for script in SCRIPTS[SCRIPTS.index("Thai") :])
LETTER = rf"[^\P{{L}}{_UNSPACED}]"  # Of a script that has spaces.
WORD = rf"{LETTER}(?:{LETTER}|\p{{M}})*|\p{{L}}\p{{M}}*"  # Without spaces, a word is one letter.

# Python's patterns backtrack, so a repeat that can fail needs a bound, unless it stops at whatever
# begins its pattern. RE2 spells bounds out, and has room only for small ones.
OPENING_TAG = r"<[A-Za-z][\w:.-]*(?: [^<>]*)?/?> *|<[0-9]{1,2}/?> *"
CLOSING_TAG = r" {0,8}</[\w:.-]+ ?>"
TAGS = {OPENING: OPENING_TAG, CLOSING: CLOSING_TAG}
COMMENT = r"<!--(?:[^<]|<[^!])*?-->|<[!?][A-Za-z][^<>]*>"  # Also <!DOCTYPE html> and <?xml?>.
_MARKUP = f"{OPENING_TAG}|{CLOSING_TAG}|{COMMENT}|&[A-Za-z]{{2,10}};|&#[0-9A-Fa-fx]{{1,7}};|`[^`]+`"

# To RE2, `\w` and `\b` know only ASCII. Each `\p{L}` costs it over a thousand instructions, and at
# 17,000 it falls back on a slow matcher. So an address's letters are given as rough ranges.
_ACCENTED = "À-ɏ"
_W, _START = rf"\w{_ACCENTED}", rf"(?:\b|[{_ACCENTED}])"
_MOST_LETTERS = (
    f"{_W}\u0300-\u05ff\u0620-\u06d3\u0900-\u0963\u0966-\u0dff\u1e00-\u1fff\uac00-\ud7a3"
)
_UNSPACED_LETTERS = "\u0e00-\u10ff\u3040-\u9fff"
_ENDINGS = (
    "com org net edu gov io co uk eu de fr nl ru jp cn br app dev info pdf txt csv json xml html "
    "md py js exe zip png jpg docx xlsx"
)
_ENDING = rf"\.(?:{_ENDINGS.replace(' ', '|')})\b"
_EMAIL = rf"{_START}(?:[{_W}][{_W}.%+'-]{{0,47}})@[{_W}-]+(?:\.[{_W}-]+)+"
_PATHS_AND_HANDLES = (
    rf"\B(?:~?(?:/[{_W}.-]*[{_W}]){{2,}}|[@#][{_MOST_LETTERS}]+|--[a-z][\w-]*)",
    rf"\b[A-Z]:\\[{_W}.\\-]*[{_W}]",
)
_VARIABLES = (
    r"\{\{[^{}]+\}\}|[$%]?\{[^{} ]*\}|\$[A-Za-z_]\w*",
    r"%(?:[0-9]{1,2}\$|\(\w+\))?[-+#]?[0-9]{0,3}(?:\.[0-9]{1,2})?l?l?[sdifuxXegc@]|%[0-9%]",
    rf"{_START}[A-Za-z0-9{_ACCENTED}]{{1,40}}(?:_[A-Za-z0-9{_ACCENTED}]+)+",
)
_QUOTE = "['\"‘’“”„«»]"
_QUOTED = (
    rf"{_QUOTE}(?:{'|'.join(_VARIABLES[:2])}|[$€£¥]?[0-9][0-9:.,/-]*%?"
    rf"|(?:~?/|--|[\w:./+-]{{0,40}}(?:[@#_\\]|://|{_ENDING}))[!#-&(-;=?-~{_ACCENTED}]*){_QUOTE}"
)
_CODE = "[A-Za-z]{0,32}[0-9][0-9A-Za-z]*"
_SYMBOL = "[©®™\u2190-\u21ff\u2300-\u23ff\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff]"
_EMOJI = (
    f"(?:[0-9#*]\ufe0f?\u20e3|{_SYMBOL}|[\u203c-\u3299]\ufe0f)"
    f"(?:{_SYMBOL}|[\ufe0f\u200d\u20e3\U000e0020-\U000e007f])*"
)

_UNITS = (
    "[kcdmµμn]?m[²³23]? [kmµμ]?g mcg [cdm]?[lL] [mµμn]?s min h hrs? t ha mi ft yd oz lbs? gal tsp "
    "tbsp [kKMGTP]i?B [kKMG]b(?:ps|it)? [kMG]?Hz [kMGm]?Wh? [km]?V mAh? [kM]?Ω [hkM]?Pa psi k?J "
    "k?cal m?mol Nm dB mph kph rpm fps [dp]pi px pt ppm hp °[CF]? % [$€£¥] USD EUR GBP JPY CHF"
)
_UNIT = f"(?:{_UNITS.replace(' ', '|')})(?:/(?:h|s|min|[dm]?[lL]|kg|m[²³]))?"
_HALF_OF_A_DAY = r"(?i:[ap]\.m\.|[ap]m)"
_LABELS = "version|release|section|chapter|figure|table|step|item|article|clause|rule"
_NO_LABELS = "About|Around|Only|Just|Over|Under|Nearly|Almost|Some|Add|Use|Take|The|It's|That's"
_GAP, _WORD_END = f"[{number_formats.SPACES}]", r"($|[^\p{L}\p{N}'’])"
# RE2 cannot look around a match, so this mark is first put wherever that would be needed.
TIE = "\x01"
_BEFORE_A_UNIT = (rf"([0-9])({_GAP}{_UNIT}|°[CF]?){_WORD_END}", f"\\1{TIE}\\2\\3")
_TIES = (
    (rf"([0-9])({_GAP}(?:(?i:[ap]\.m\.|pm)|AM)){_WORD_END}", f"\\1{TIE}\\2\\3"),
    (rf"([0-9])({_GAP}am)($|[.,;!?]| [a-z])", f"\\1{TIE}\\2\\3"),  # Not "um 5 am Bahnhof".
    # "Python 3.11" and "section 2.1" are no amounts, and keep their point in any language.
    (
        rf"((?:[A-Z][A-Za-z']{{1,20}}|{_LABELS}) )([0-9]{{1,2}}\.[0-9]{{1,2}}(?:$|[^0-9%{TIE}]))",
        f"\\1{TIE}\\2",
    ),
    (rf"\b((?:{_NO_LABELS}) ){TIE}", "\\1"),
)
_TIED_UNIT = rf"{TIE}{_GAP}?(?:(?i:[ap]\.m\.)|[A-Za-zµμΩ°²³23%$€£¥]+(?:/[a-zL]{{1,3}}\b[²³]?)?)"

# A corpus may show that its targets rewrite a kind. A span is of the first kind that it fits.
_KINDS = {
    "quotes": f"^{_QUOTE}.",
    "markup": "^ *[<&`](?s:.)",
    "emoji": f"^{_EMOJI}",
    "times": f"^[0-9]{{1,2}}(?:(?::[0-9]{{2}})+|[0-9:.]{{0,3}}{TIE}?{_GAP}?{_HALF_OF_A_DAY})$",
    "percent": "[0-9]%$",
    "units": f".{TIE}",
    "currency": "^[$€£¥][0-9]",
    "dates": "^[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}$",
    "small_numbers": "^[0-9]{1,2}$",
    "numbers": r"^[^\p{L}%{]*\p{Nd}$",
    "ordinals": "^[0-9][0-9.,]*[a-z]{1,2}$",  # Also "1990s" and "5k".
    "handles": "^[@#].",
    "addresses": r".[/@\\]|\.[a-z]{2,4}$",
    "variables": "^[{%$-].|._",
    "codes": "[0-9]",
    "names": r"\p{L}",
}
KINDS = tuple(_KINDS)
# Without the protection of one of these, the number or the span beside it still has its own.
_TRIMMINGS = ("quotes", "percent", "units", "currency")


class Span(NamedTuple):
    kind: str  # Blank for a sign.
    value: str
    hint: str


@dataclasses.dataclass(frozen=True)
class Spans:
    """What one model's spans are. `DecodingOptions` describes the fields."""

    scripts: tuple[str, ...] = ()
    signs: str = ""
    letters: str | None = None
    left_to_model: tuple[str, ...] = ()
    number_format: number_formats.Formats = ()

    @functools.cached_property
    def pattern(self) -> str:
        """For text that is `tied`."""
        bare = "|".join([_EMAIL, self._urls(), *_PATHS_AND_HANDLES, *_VARIABLES, self._codes()])
        word = rf"{self.foreign_letter}(?:[^\P{{L}}{_any_of(self.scripts)}]|\p{{M}})*"
        signs = rf"[^\p{{L}}\p{{M}}\p{{Nd}}\p{{Z}}\p{{Cc}}\p{{Cf}}\p{{Co}}{literal(self.signs)}]"
        wanted = {
            _QUOTED: "quotes" not in self.left_to_model,
            rf"{_MARKUP}|{_EMOJI}|{bare}|\p{{Nd}}+": True,
            f"{word}(?: {word})*": self.scripts,
            self._names(): self.letters is not None,
            rf"\*{{2,3}}|{signs}": self.signs,
        }
        return "|".join(pattern for pattern, is_wanted in wanted.items() if is_wanted)

    @functools.cached_property
    def pattern_with_words(self) -> str:
        """One group for a span, and one for a word."""
        return f"({self.pattern})|({WORD})"

    @functools.cached_property
    def unprotected(self) -> list[str]:
        """The kinds that `pattern` finds, but that the model is to read."""
        return [x for x in KINDS if x in self.left_to_model and x not in _TRIMMINGS]

    @property
    def foreign_letter(self) -> str:
        return rf"[^\P{{L}}\p{{Common}}{_any_of(self.scripts)}]" if self.scripts else r"\x00"

    def _urls(self) -> str:
        """Also file names. In a language without spaces, the next word is no part of one."""
        is_spaced = self.scripts and not any(script in _UNSPACED for script in self.scripts)
        letters = _MOST_LETTERS + (_UNSPACED_LETTERS if is_spaced else "")
        last = rf"[#$%&+/=~{letters}-]|\([!#-'*-;=?-~]*\)|\[[\w%,-]*\]|\{{\w*\}}"
        name = rf"{_START}(?:[{_W}-]{{1,24}}[./]){{0,3}}[{_W}-]{{1,48}}{_ENDING}"
        opening = r"\b(?i:[a-z][a-z0-9+]{1,9}://|www\.|mailto:)"
        rest = rf"(?:[!'*,.:;?@\\^|]|{last})*(?:{last})"
        return rf"{opening}{rest}|{name}(?:[/?#]{rest}|/)?"

    def _codes(self) -> str:
        """Anything with a digit."""
        sign = "[+]" if "currency" in self.left_to_model else "[$€£¥+]"
        percent = "" if "percent" in self.left_to_model else "%?"
        marks = "\u00a0\u202f" + "".join(map(number_formats.group_marks, self.number_format[:1]))
        more = rf"[-/:.,]{_CODE}|[-/][A-Z]{{2,8}}\b|[{marks}][0-9]{{3}}\b"
        start = rf"{TIE}?{sign}?(?:\b[A-Z]{{1,8}}[-/]){{0,3}}"
        return f"{start}{_CODE}(?:{more})*{percent}(?:{_TIED_UNIT})?"

    def _names(self) -> str:
        """A word with a capital, and with a letter that the model has seldom had to read."""
        small = f"a-z{(self.letters or '').lower()}"
        capital = "A-Z" + "".join(x.upper() for x in self.letters or "" if len(x.upper()) == 1)
        start = rf"[{capital}][{capital}{small}]{{0,15}}[^\P{{Ll}}{small}]"
        start += rf"|[{capital}]{{0,12}}[^\P{{Lu}}{capital}]"
        return rf"(?:\b[DO]['’])?(?:{start})[{_MOST_LETTERS}]*"

    def tied(self, texts: Tensor, strings: Strings) -> Tensor:
        units = [] if "units" in self.left_to_model else [_BEFORE_A_UNIT]
        return strings.replace_each(texts, [*units, *_TIES])

    def kinds(self, spans: Tensor, strings: Strings) -> Tensor:
        """Each span's place in `KINDS`, or -1 for a sign."""
        xp, kinds = library_of(spans), strings.sizes(spans) * 0 - 1
        for place, pattern in reversed(list(enumerate(_KINDS.values()))):
            kinds = xp.where(strings.finds(spans, pattern), place, kinds)
        return kinds

    def protects(self, spans: Tensor, strings: Strings) -> Tensor:
        protects = strings.sizes(spans) >= 0
        kinds = self.kinds(spans, strings) if self.unprotected else None
        for kind in self.unprotected:
            protects &= kinds != KINDS.index(kind)
        return protects

    def values(self, spans: Tensor, strings: Strings) -> Tensor:
        """As the answer is to hold them."""
        suffix = f"%|{TIE}?{_GAP}?{_UNIT}|[kKMx]|bn"
        return untied(number_formats.converted(spans, self.number_format, suffix, strings), strings)

    def hints(self, spans: Tensor, strings: Strings) -> Tensor:
        """The shape of each number, without its unit. Other spans have none."""
        shapes = strings.replace(spans, f"^{TIE}|{TIE}.*", "")
        is_number = strings.finds(shapes, "^[$€£¥]?[0-9][0-9:.,/-]{0,9}%?$")
        return strings.only(strings.replace(shapes, "[0-9]", "0"), is_number)

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (It is small, and never changes.)
    def described(self, span: str) -> Span:
        one = as_strings([span]), Strings()
        (kind,), (value,), (hint,) = self.kinds(*one), self.values(*one), self.hints(*one)
        return Span((*KINDS, "")[kind], value.decode(), hint.decode())

    def tied_text(self, text: str) -> str:
        """`tied`, for one string."""
        if not any(map(str.isdigit, text)):
            return text
        return self.tied(as_strings([text]), Strings())[0].decode()


def untied(texts: Tensor, strings: Strings) -> Tensor:
    return strings.replace(texts, TIE, "")


def _any_of(scripts: Iterable[str]) -> str:
    return "".join(rf"\p{{{script}}}" for script in scripts)
