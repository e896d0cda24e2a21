"""XML, read a piece at a time; and two forms that are written in it: TMX and WMT's test sets.

The parser opens no other file or address, and libxml2 stops entities that multiply.
"""

import html
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

from keras_transformer.data.corpus.lines import LONGEST_LINE
from keras_transformer.data.corpus.reader import Choices, File, Reader
from keras_transformer.data.corpus.records import Units, read_units
from keras_transformer.errors import DataWarning, InputError, cause

Element: TypeAlias = Any
Segments = Iterator[tuple[str, str]]
"""One side of a test set: the id and the text of each segment."""

SAFE_PARSING = {
    "resolve_entities": "internal",
    "load_dtd": False,
    "no_network": True,
    "huge_tree": False,
    "remove_comments": True,
    "remove_pis": True,
}
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

_LARGEST_UNIT = 10_000_000  # In bytes; also libxml2's limit for one text.
# Inline elements whose content is the code of the original document, such as `<b>` or `%s`.
_FORMATTING = {"bpt", "ept", "it", "ut", "bx", "ex", "sc", "ec"}
_PLACEHOLDERS = {"ph", "x", "cp"}
_SGML_TAG = re.compile(r"<(doc|seg)\b([^<>]*)>|</seg\s*>", re.IGNORECASE)
_SGML_ID = re.compile(r"""\b(?:doc)?id\s*=\s*["']?([^"'\s]*)""", re.IGNORECASE)


def elements(file: File, *names: str) -> Iterator[Element]:
    """Each element with one of these names, in any namespace. Earlier ones are then forgotten."""
    from lxml import etree

    parser = etree.XMLPullParser(tag=[f"{{*}}{name}" for name in names], **SAFE_PARSING)
    pending, line = 0, 1
    try:
        for chunk in file.chunks():
            parser.feed(chunk)
            pending += len(chunk)
            for _, element in parser.read_events():
                yield element
                pending, line = 0, element.sourceline
                _forget_before(element)
            if pending > _LARGEST_UNIT:
                raise InputError(
                    f"{file}: no <{names[0]}> ends within {_LARGEST_UNIT:,} bytes of line {line}, "
                    "which is the limit; check how it was written"
                )
        parser.close()
    except etree.XMLSyntaxError as error:
        raise not_xml(file, error) from None


def not_xml(file: File, error: Exception) -> InputError:
    return InputError(f"{file} cannot be read as XML ({cause(error)}); mend it, or export it again")


def _forget_before(element: Element) -> None:
    for node in (element, *element.iterancestors()):
        while node.getprevious() is not None:
            del node.getparent()[0]


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def plain_text(element: Element) -> str:
    """A segment's words, with placeholders such as `%s` but without formatting."""
    if not len(element):
        return element.text or ""
    # A NUL, which XML cannot hold, marks where a line break or an image has been left out.
    return re.sub(r"(?<=[^\s\0])\0+(?=\w)", " ", "".join(_texts(element))).replace("\0", "")


def _texts(element: Element) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if name_of(child) in _PLACEHOLDERS:
            code = child.text or child.get("equiv-text") or child.get("equiv") or ""
            yield "\0" if not code or code.startswith(("<", "\\", "{\\")) else code
        elif name_of(child) not in _FORMATTING:
            yield from _texts(child)
        yield child.tail or ""


def read_tmx(file: File, choices: Choices) -> Reader:
    return read_units(file, partial(_tmx_units, file), choices)


def _tmx_units(file: File) -> Units:
    """The language that the file calls its source comes first."""
    source = ""
    for element in elements(file, "tu", "header"):
        if name_of(element) == "header":
            source = element.get("srclang", "").lower()
            continue
        texts: dict[str, str] = {}
        for variant in element.iterchildren("{*}tuv"):
            language = (variant.get(XML_LANG) or variant.get("lang", "")).lower()  # TMX 1.1
            for segment in variant.iterchildren("{*}seg"):
                texts.setdefault(language, plain_text(segment))
        first = [language for language in texts if source and language.startswith(source)]
        yield element.sourceline, dict.fromkeys(first, "") | texts


def read_wmt(file: File, choices: Choices) -> Reader:
    """A second reference is a column such as `de:B`, which is read only if it is asked for."""
    _, first = next(_wmt_units(file, extras=True), (0, None))
    extras = [name for name in first or () if ":" in name]
    if extras and not choices.has_names:
        advice = f"choose another with --columns {next(iter(first or ()))} {extras[0]}"
        warnings.warn(f"{file}: only the first reference is read; {advice}", DataWarning, 2)
    return read_units(file, partial(_wmt_units, file, choices.has_names), choices)


def _wmt_units(file: File, extras: bool) -> Units:
    for document in elements(file, "doc"):
        sides: dict[str, dict[str, Element]] = {}
        for side in (*document.iterchildren("src"), *document.iterchildren("ref")):
            name = side.get("lang") or side.tag
            if name in sides:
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
    """WMT's older sets are not XML, and no parser takes them: a bare `&` or `<` is text."""
    document = key = ""
    text: str | None = None  # Of the segment that is open.
    for number, line in enumerate(file.lines(), 1):
        start = 0
        for tag in _SGML_TAG.finditer(line):
            if (text is None) == (tag[1] is None):
                raise InputError(f"{file}, line {number}: each <seg> needs one </seg>")
            if text is not None:
                whole, text = text + line[start : tag.start()], None
                yield key, re.sub(r"&#?\w{1,30};", lambda m: html.unescape(m[0]), whole.strip())
            elif tag[1].lower() == "doc":
                document = "".join(_SGML_ID.findall(tag[2]))
            else:
                key, text, start = f"{document} {''.join(_SGML_ID.findall(tag[2]))}", "", tag.end()
        if text is not None:
            text += f"{line[start:]} "
            if len(text) > LONGEST_LINE:
                break
    if text is not None:
        raise InputError(
            f"{file}: the <seg> {key!r} is not closed within {LONGEST_LINE:,} characters"
        )
