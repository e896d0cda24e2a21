"""gettext's PO files, which polib parses."""

import codecs
import gettext
import re
from dataclasses import replace
from functools import partial
from typing import Any

from keras_transformer.data.corpus.lines import blaming
from keras_transformer.data.corpus.reader import Choices, File, Reader
from keras_transformer.data.corpus.records import Records, read_records
from keras_transformer.errors import InputError

CHARSET = re.compile(r"(Content-Type:[^\n\"]*charset=\s*)([\w.:-]+)")
ASCII = ("CHARSET", "ASCII", "US-ASCII")  # A template leaves the first to be replaced.
BYTE_ESCAPES = re.compile(r"(?:\\(?:[0-7]{1,3}|x[0-9a-fA-F]{2}|a))+")
_NOT_LINE_ENDS = re.compile("[\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class Catalog:
    """A whole file: its `lines`, polib's `entries` that are in use, and its `header`'s fields."""

    def __init__(self, file: File) -> None:
        import polib

        self._file, self.encoding = file, _encoding(file)
        self.lines = list(replace(file, encoding=self.encoding).lines())
        with blaming(file.name, "PO"):
            parsed = polib.pofile("".join(map(self._for_polib, enumerate(self.lines, 1))))
        self.entries = [entry for entry in parsed if entry.msgid and not entry.obsolete]
        self.header = {name.strip().lower(): value for name, value in parsed.metadata.items()}
        try:  # A template has no rule for plurals yet, and gets English's.
            rule = self.header.get("plural-forms", "").partition("plural=")[2].strip("; ")
            self.singular, self.plural = map(gettext.c2py(rule), (1, 5))
        except (ValueError, ArithmeticError):
            self.singular, self.plural = 0, 1

    def texts(self, entry: Any) -> tuple[list[str], list[str]]:
        """The singular and any plural, and each `msgstr`."""
        sources = filter(None, [entry.msgid, entry.msgid_plural])
        targets = entry.msgstr_plural.values() or [entry.msgstr]
        unescaped = partial(BYTE_ESCAPES.sub, self.decoded)
        return list(map(unescaped, sources)), list(map(unescaped, targets))

    def _for_polib(self, numbered: tuple[int, str]) -> str:
        """polib takes only some spellings of a comment, and misses a string that is cut short."""
        number, line = numbered[0], numbered[1].strip()
        if line.startswith("#") and not re.match(r'#~ +(msg|")', line):
            return "#, fuzzy\n" if re.match(r"#[,=].*\bfuzzy\b", line) else "#. comment\n"
        if line and not line.endswith('"'):
            raise InputError(f"{self._file}, line {number} is not valid PO: {line[:60]!r}; mend it")
        # It leaves escapes of bytes as they are, so backslashes go through it in that spelling.
        # So do the characters at which it would end a line.
        line = _NOT_LINE_ENDS.sub(self._escaped, line.replace("\\\\", "\\134"))
        return f"{line}\n"

    def _escaped(self, found: re.Match[str]) -> str:
        return "".join(f"\\{byte:03o}" for byte in found[0].encode(self.encoding))

    def decoded(self, escapes: re.Match[str]) -> str:
        with blaming(self._file.name, f"PO with the escapes {escapes[0][:60]}"):
            spelled = codecs.decode(escapes[0], "unicode_escape").encode("latin-1")
            return spelled.decode(self.encoding)


def read_po(file: File, choices: Choices) -> Reader:
    return read_records(file, partial(units, file), choices, " and no mark of `fuzzy`", units=True)


def units(file: File) -> Records:
    catalog = Catalog(file)
    source, target = (catalog.header.get(name) for name in ("x-source-language", "language"))
    languages = source if source and source != target else "source", target or "target"
    for entry in catalog.entries:
        sources, targets = catalog.texts(entry)
        if any(targets) and entry.fuzzy:
            yield entry.linenum or 1, None
            continue
        # A language with one form for all numbers gives one pair: that of the singular.
        forms = dict.fromkeys([catalog.singular, catalog.plural] if sources[1:] else [0])
        for text, form in zip(sources, forms, strict=False):
            if any(targets[form : form + 1]):
                yield entry.linenum or 1, dict(zip(languages, (text, targets[form]), strict=True))


def _encoding(file: File) -> str:
    declared = CHARSET.search(file.whole()[: 1 << 16].decode("latin-1"))
    if file.encoding or not declared or declared[2].upper() in ASCII:
        return file.encoding or "utf-8"
    try:
        return codecs.lookup(declared[2]).name
    except LookupError:
        raise InputError(f"{file}: unknown charset {declared[2]!r}; give --encoding") from None
