"""gettext's PO files: their pairs, and their untranslated entries.

Babel reads and writes each entry. It is given one at a time, so that a large file streams and a
file that is filled in keeps every other byte.
"""

import codecs
import gettext
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

from keras_transformer.data.corpus.lines import LONGEST_LINE, marked_encoding
from keras_transformer.data.corpus.reader import Choices, File, Reader
from keras_transformer.data.corpus.records import Units, read_units
from keras_transformer.errors import DataWarning, InputError, cause
from keras_transformer.translation.filling import Edit, Entry

_CHARSET = r"(Content-Type:[^\n\"]*charset=\s*)([\w.:-]+)"
_ASCII = ("CHARSET", "ASCII", "US-ASCII")  # A template leaves the first to be replaced.
_STATEMENT = re.compile(r'(msgctxt|msgid|msgid_plural|msgstr(?:\[\d\])?|)\s*("(?:[^"\\]|\\.)*+")')


@dataclass(frozen=True)
class _Message:
    """One entry. `lines` are its own, by number, from its comments to its last `msgstr`."""

    lines: dict[int, str]
    sources: list[str]  # The singular, and perhaps the plural. The header's is empty.
    targets: list[str]

    def line_of(self, *starts: str) -> int | None:
        """The first line that starts in one of these ways."""
        return next((n for n, line in self.lines.items() if line.startswith(starts)), None)

    @property
    def line(self) -> int:
        return self.line_of("msgid") or 0

    @property
    def is_fuzzy(self) -> bool:
        return any(re.match(r"#[,=].*\bfuzzy\b", line) for line in self.lines.values())


def read_po(file: File, choices: Choices) -> Reader:
    return read_units(file, partial(units, file), choices, " and no mark of `fuzzy`")


def units(file: File) -> Units:
    languages, form_for = ["source", "target"], _plural_rule("")
    for message in _messages(file, replace(file, encoding=_encoding(file)).lines()):
        if not message.sources[0]:
            if message.line_of("msgctxt") is None:
                header = message.targets[0]
                source, target = _field(header, "X-Source-Language"), _field(header, "Language")
                languages = [
                    source if source and source != target else "source",
                    target or "target",
                ]
                form_for = _plural_rule(header)
        elif any(message.targets) and message.is_fuzzy:
            yield message.line, None
        else:
            # A language with one form for all numbers gives one pair: that of the singular.
            forms = [form_for(1), form_for(5)] if len(message.sources) > 1 else [0]
            for source, form in zip(message.sources, dict.fromkeys(forms), strict=False):
                if target := "".join(message.targets[form : form + 1]):
                    yield message.line, dict(zip(languages, (source, target), strict=True))


class PoDocument:
    """A PO file to fill in. An entry that is filled is marked `fuzzy`."""

    def __init__(self, file: File, data: bytes) -> None:
        self._file = file
        self._encoding = marked_encoding(data) or _encoding(file)
        for _ in replace(file, encoding=self._encoding).lines():  # Names a line that is not text.
            pass
        self.text = data.decode(self._encoding)
        lines = io.StringIO(self.text, newline="").readlines()
        self._starts = [0, 0, *accumulate(map(len, lines))]  # By line number.
        self._newline = "".join(re.findall(r"[\r\n]+", "".join(lines[:1]))) or "\n"
        messages = list(_messages(file, (line.lstrip("\ufeff") for line in lines)))
        singular = _plural_rule("".join(m.targets[0] for m in messages[:1]))(1)
        self.entries = [
            Entry(message.line, _sources(message, singular), partial(self._edits, message))
            for message in messages
            if message.sources[0] and not any(message.targets)
        ]

    def _edits(self, message: _Message, targets: list[str]) -> list[Edit]:
        from babel.messages.pofile import normalize

        keywords = (
            [f"msgstr[{n}]" for n in range(len(targets))] if message.sources[1:] else ["msgstr"]
        )
        text = "".join(f"{k} {normalize(t)}\n" for k, t in zip(keywords, targets, strict=True))
        span = self._starts[message.line_of("msgstr") or 0], self._starts[max(message.lines) + 1]
        edits = [(*span, text.replace("\n", self._newline))]
        if message.is_fuzzy:
            return edits
        if flags := message.line_of("#,"):
            at = self.text.index("#,", self._starts[flags]) + 2
            return [*edits, (at, at, " fuzzy,")]
        at = self._starts[message.line_of("#|", "msg") or 0]
        at += self.text.startswith("\ufeff", at)
        return [*edits, (at, at, f"#, fuzzy{self._newline}")]

    def encode(self, text: str) -> bytes:
        """In the file's own encoding, unless that lacks a letter of the translations."""
        declared = re.search(_CHARSET, text)
        is_template = declared and declared[2].upper() in _ASCII
        try:
            return text.encode("ascii" if is_template else self._encoding)
        except UnicodeEncodeError:
            if not is_template:
                message = f"{self._file}: {self._encoding} lacks some letters, so UTF-8 is written"
                warnings.warn(message, DataWarning, stacklevel=2)
            return re.sub(_CHARSET, r"\1UTF-8", text, count=1).encode()


def _sources(message: _Message, singular: int) -> list[str]:
    """What to translate for each `msgstr`. A language's only form is that of the plural."""
    forms = range(len(message.targets))
    return [message.sources[0 if form == singular and len(forms) > 1 else -1] for form in forms]


def _encoding(file: File) -> str:
    declared = re.search(_CHARSET, file.head().decode("latin-1"))
    if file.encoding or not declared or declared[2].upper() in _ASCII:
        return file.encoding or "utf-8"
    try:
        return codecs.lookup(declared[2]).name
    except LookupError:
        raise InputError(f"{file}: unknown charset {declared[2]!r}; give --encoding") from None


def _field(header: str, name: str) -> str:
    return "".join(re.findall(rf"(?im)^{name}: *(.*)", header)[:1]).strip()


def _plural_rule(header: str) -> Callable[[int], int]:
    """From a number to the index of its form. A template has no rule yet, and gets English's."""
    try:
        rule = gettext.c2py(_field(header, "Plural-Forms").partition("plural=")[2].strip("; "))
        return {number: rule(number) for number in (1, 5)}.__getitem__
    except (ValueError, ArithmeticError):
        return lambda number: int(number != 1)


def _messages(file: File, lines: Iterable[str]) -> Iterator[_Message]:
    entry: dict[int, str] = {}
    length, is_whole = 0, False
    for number, line in enumerate(map(str.strip, lines), 1):
        if is_whole and line and not line.startswith(('"', "msgstr")):
            yield _parse(file, entry)
            entry, length, is_whole = {}, 0, False
        if line.startswith("#~"):  # An obsolete entry, to which the comments above belong.
            entry, length = {n: kept for n, kept in entry.items() if kept[0] != "#"}, 0
        elif line:
            if not line.startswith("#") and not _STATEMENT.fullmatch(line):
                raise InputError(f"{file}, line {number} is not valid PO: {line[:60]!r}; mend it")
            entry[number] = line
            is_whole |= line.startswith("msgstr")
            if (length := length + len(line)) > LONGEST_LINE:
                raise InputError(
                    f"{file}, line {number}: the entry is over {LONGEST_LINE:,} characters long"
                )
    if any(not line.startswith("#") for line in entry.values()):
        yield _parse(file, entry)


def _parse(file: File, entry: dict[int, str]) -> _Message:
    from babel.messages import pofile

    statements = [match.groups() for match in map(_STATEMENT.fullmatch, entry.values()) if match]
    keywords = " ".join(keyword for keyword, _ in statements if keyword)
    if not re.fullmatch(r"(msgctxt )?msgid (msgstr|msgid_plural( msgstr\[\d\])+)", keywords):
        raise InputError(f"{file}, line {min(entry)}: an entry needs one msgid and its msgstr")
    # The mark before the id stops Babel from reading a header, whose dates it may refuse.
    lines = [
        f'msgid "."\n{text}' if key == "msgid" else f"{key} {text}" for key, text in statements
    ]
    try:
        *_, message = pofile.read_po("\n".join(lines).split("\n"), _six_forms(), abort_invalid=True)
    except pofile.PoFileError as error:
        raise InputError(f"{file}, entry at line {min(entry)}: {cause(error)}") from None
    sides = message.id, message.string or ""
    ids, targets = ([side] if isinstance(side, str) else list(side) for side in sides)
    return _Message(entry, [ids[0][1:], *ids[1:]], targets[: keywords.count("msgstr")])


@cache
def _six_forms() -> Any:
    """A language with the most plural forms that any has, so that Babel takes them all."""
    from babel import Locale

    return Locale("ar")
