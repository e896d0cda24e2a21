"""XML, read a piece at a time; and two forms that are written in it: TMX and WMT's test sets."""

import html
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from html.parser import HTMLParser
from typing import Any, TypeAlias

from keras_transformer.data.corpus.columns import find
from keras_transformer.data.corpus.lines import HEAD_SIZE
from keras_transformer.data.corpus.reader import Choices, File, Reader
from keras_transformer.data.corpus.records import Records, read_records
from keras_transformer.errors import DataWarning, InputError

Element: TypeAlias = Any
Segments = Iterator[tuple[str, str]]  # One side of a test set: the id and the text of each.

# The parser opens no other file or address, and libxml2 stops entities that multiply.
SAFE_PARSING = {"resolve_entities": "internal", "load_dtd": False, "no_network": True}
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

_LARGEST_UNIT = 10_000_000  # In bytes; also libxml2's limit for one text.
# Inline elements whose content is the code of the original document, such as `<b>` or `%s`.
_FORMATTING = {"bpt", "ept", "it", "ut", "bx", "ex", "sc", "ec"}
_PLACEHOLDERS = {"ph", "x", "cp"}


def elements(file: File, *names: str) -> Iterator[Element]:
    """Each element with one of these names, in any namespace. Earlier ones are then forgotten."""
    from lxml import etree

    parser, pending = etree.XMLPullParser(tag=[f"{{*}}{x}" for x in names], **SAFE_PARSING), 0
    with file.open("XML") as stream:
        while chunk := stream.read(HEAD_SIZE):
            parser.feed(chunk)
            for _, element in parser.read_events():
                yield element
                pending = 0
                for node in (element, *element.iterancestors()):
                    while node.getprevious() is not None and node.getparent() is not None:
                        del node.getparent()[0]
            if (pending := pending + len(chunk)) > _LARGEST_UNIT:
                limit = f"the limit of {_LARGEST_UNIT:,} bytes"
                raise InputError(f"{file}: no <{names[0]}> ends within {limit}")
        parser.close()


def name_of(node: Element) -> str:
    """Text and comments have none."""
    return tag.rpartition("}")[2] if isinstance(tag := getattr(node, "tag", ""), str) else ""


def plain_text(element: Element, codes: Mapping[Element, str] = {}) -> str:
    """A segment's words, with placeholders such as `%s` but without formatting.

    A placeholder stands for its entry in `codes`, or else for its own content.
    """
    # A NUL, which XML cannot hold, marks where a line break or an image has been left out.
    text = "".join(_texts(element, codes))
    return re.sub(r"(?<=[^\s\0])\0+(?=\w)", " ", text).replace("\0", "") if len(element) else text


def _texts(element: Element, codes: Mapping[Element, str]) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if name_of(child) in _PLACEHOLDERS:
            code = codes.get(child, child.text)
            yield "\0" if not code or code.startswith(("<", "\\", "{\\")) else code
        elif name_of(child) not in ("", *_FORMATTING):
            yield from _texts(child, codes)
        yield child.tail or ""


def read_tmx(file: File, choices: Choices) -> Reader:
    return read_records(file, partial(_tmx_units, file), choices, units=True)


def _tmx_units(file: File) -> Records:
    """The language that the unit calls its source comes first, or else the header's."""
    usual = ""
    for element in elements(file, "tu", "header"):
        if name_of(element) == "header":
            usual = element.get("srclang", "")
            continue
        texts: dict[str, str] = {}
        for segment in element.iterfind("{*}tuv/{*}seg"):
            variant = segment.getparent()
            language = variant.get(XML_LANG) or variant.get("lang", "")  # As in TMX 1.1.
            texts.setdefault(language.lower(), plain_text(segment))
        source = element.get("srclang", "").replace("*all*", "") or usual
        first = _first_languages(source, tuple(texts))
        yield element.sourceline, dict.fromkeys(first, "") | texts


@lru_cache(maxsize=1024)
def _first_languages(source: str, languages: tuple[str, ...]) -> list[str]:
    """Failing "en-US" itself, any English."""
    found = find(source, languages) or find(re.split("[-_]", source)[0], languages)
    return [languages[position] for position in found]


def read_wmt(file: File, choices: Choices) -> Reader:
    """A second reference is a column such as `de:B`, which is read only if it is asked for."""
    names = next((list(texts or ()) for _, texts in _wmt_units(file, extras=True)), [])
    if (extras := [name for name in names if ":" in name]) and not choices.names:
        advice = f"choose another with --columns {names[0]} {extras[0]}"
        warnings.warn(f"{file}: only the first reference is read; {advice}", DataWarning, 2)
    return read_records(file, partial(_wmt_units, file, bool(choices.names)), choices, units=True)


def _wmt_units(file: File, extras: bool) -> Records:
    for document in elements(file, "doc"):
        sides: dict[str, dict[str, Element]] = {}
        for side in (*document.iterchildren("src"), *document.iterchildren("ref")):
            if (name := side.get("lang") or side.tag) in sides:
                name = f"{name}:{side.get('translator', len(sides))}"
            if extras or ":" not in name:
                sides[name] = {segment.get("id"): segment for segment in side.iter("seg")}
        for key, segment in next(iter(sides.values()), {}).items():
            texts = {name: plain_text(side[key]) for name, side in sides.items() if key in side}
            yield segment.sourceline, texts


def wmt_segments(file: File, role: str) -> Segments:
    """The sources, or the first reference. A file that has only one of them gives that."""
    for document in elements(file, "doc"):
        sides = [*document.findall("src")[:1], *document.findall("ref")[:1]]
        for side in sides[:1] if role == "source" else sides[-1:]:
            if role == "target" and side.tag == "src":
                raise InputError(f"{file}, line {side.sourceline}: the document has no <ref>")
            for segment in side.iter("seg"):
                yield f"{document.get('id')} {segment.get('id')}", plain_text(segment)


def sgml_segments(file: File) -> Segments:
    file.whole()  # Refuses what is too large to hold.
    parser = _Sgml()
    parser.feed("\n".join(file.lines()))
    for key, line, text in parser.segments:
        if text is None or re.search(r"(?i)<seg\b", text):
            raise InputError(f"{file}, line {line}: each <seg> needs one </seg>")
        text = re.sub(r"&#?\w{1,30};", lambda entity: html.unescape(entity[0]), text)
        yield key, text.strip().replace("\n", " ")


class _Sgml(HTMLParser):
    """WMT's older sets are not XML: within a segment, a bare `&` or `<` is text."""

    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc]

    def reset(self) -> None:
        super().reset()
        self.segments: list[list[Any]] = []
        self._document: str | None = ""
        self._text = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._text, values = "", dict(attrs)
        if tag == "doc":
            self._document = values.get("docid") or values.get("id")
        elif tag == "seg":
            self.segments.append([f"{self._document} {values.get('id')}", self.getpos()[0], None])

    def handle_data(self, data: str) -> None:
        self._text += data

    def handle_endtag(self, tag: str) -> None:
        if tag == "seg" and self.segments and self.segments[-1][2] is None:
            self.segments[-1][2] = self._text
