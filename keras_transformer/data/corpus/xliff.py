"""XLIFF 1.2 and 2: its pairs, and its untranslated entries."""

import html
import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from keras_transformer.data.corpus import markup
from keras_transformer.data.corpus.lines import marked_encoding
from keras_transformer.data.corpus.markup import Element, name_of, plain_text
from keras_transformer.data.corpus.reader import Choices, File, Reader
from keras_transformer.data.corpus.records import Units, read_units
from keras_transformer.errors import InputError
from keras_transformer.translation.filling import Edit, Entry

_UNITS = ("trans-unit", "segment")  # What holds a source and its target, in 1.2 and in 2.
_FOR_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
_FOR_REVIEW_2 = {"state": "initial", "subState": "mt:needs-review"}
_NOT_BEGUN = ("new", "needs-translation", "initial")

_TAG = re.compile(
    r"""<!--.*?-->|<!\[CDATA\[.*?]]>|<\?.*?\?>|(?P<tag><(?![!?])(?:[^>"']++|"[^"]*"|'[^']*')*+>)""",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_STAND_IN = re.compile(r"(</?[a-z]\d+/?>)")


def read_xliff(file: File, choices: Choices) -> Reader:
    return read_units(file, partial(units, file), choices, " and no mark that it needs review")


def units(file: File) -> Units:
    for unit in markup.elements(file, *_UNITS):
        if not _is_translatable(unit) or _is_untranslated(unit):
            continue
        source = _inherited(unit, "source-language", "srcLang").lower() or "source"
        target = unit.find("{*}target")
        language = _inherited(unit, "target-language", "trgLang") or target.get(markup.XML_LANG, "")
        language = "target" if language.lower() in ("", source) else language.lower()
        texts = {source: plain_text(unit.find("{*}source")), language: plain_text(target)}
        is_draft = _state(unit) in _NOT_BEGUN or _state(unit).startswith("needs-")
        yield unit.sourceline, None if is_draft else texts


def _inherited(element: Element, *names: str) -> str:
    values = (node.get(name) for node in (element, *element.iterancestors()) for name in names)
    return next(filter(None, values), "")


def _state(unit: Element) -> str:
    """XLIFF 1.2 has it on the target, and XLIFF 2 on the segment."""
    return unit.find("{*}target").get("state") or unit.get("state", "")


def _is_translatable(unit: Element) -> bool:
    source = unit.find("{*}source")
    if unit.get("restype") == "x-gettext-domain-header":  # A converted PO file's header.
        return False
    return source is not None and _inherited(unit, "translate") != "no" and not _is_empty(source)


def _is_empty(element: Element) -> bool:
    has_codes = any(name_of(inner) not in ("mrk", "g") for inner in element.iterdescendants())
    return not has_codes and not plain_text(element).strip()


def _is_untranslated(unit: Element) -> bool:
    """Its target is absent or empty, or is a copy of the source on which work has not begun."""
    if (target := unit.find("{*}target")) is None or _is_empty(target):
        return True
    not_begun = _state(unit) in _NOT_BEGUN
    is_copy = plain_text(target) == plain_text(unit.find("{*}source"))
    return not_begun and is_copy and unit.get("subState") != _FOR_REVIEW_2["subState"]


class _Span(NamedTuple):
    """Where an element and its content lie in the text of the file."""

    start: int
    content: int
    content_end: int
    end: int


class XliffDocument:
    """An XLIFF file to fill in.

    lxml would spell the whole file anew, so each target is written into the file's own text. The
    model sees inline elements as short tags, such as `<g1>bold</g1>` and `<x2/>`.
    """

    def __init__(self, file: File, data: bytes) -> None:
        from lxml import etree

        try:
            root = etree.fromstring(data, etree.XMLParser(**markup.SAFE_PARSING))
            facts = root.getroottree().docinfo
            self._encoding = marked_encoding(data) or facts.encoding
            self.text = data.decode(self._encoding)
        except (etree.XMLSyntaxError, LookupError, UnicodeError) as error:
            raise markup.not_xml(file, error) from None
        if facts.internalDTD is not None and facts.internalDTD.entities():
            raise InputError(f"{file} declares entities; write their text out, to fill it in")
        self._spans = dict(_spans(self.text, etree.iterwalk(root, events=("start", "end"))))
        units = root.iter(*(f"{{*}}{name}" for name in _UNITS))
        self.entries = [
            self._entry(u) for u in units if _is_translatable(u) and _is_untranslated(u)
        ]

    def encode(self, text: str) -> bytes:
        return text.encode(self._encoding, "xmlcharrefreplace")

    def _entry(self, unit: Element) -> Entry:
        # A source that a tool has divided into sentences gets a target that is divided likewise.
        source = [*unit.findall("{*}source"), *unit.findall("{*}seg-source")][-1]
        marks = source.findall(".//{*}mrk[@mtype='seg']")
        slots = [_innermost(slot) for slot in marks or [source]]
        codes: dict[str, str] = {}
        literal = "".join(source.itertext())
        numbers = (n for n in count(1) if f"{n}>" not in literal and f"{n}/>" not in literal)
        texts = [self._with_stand_ins(slot, codes, numbers) for slot in slots]
        return Entry(unit.sourceline, texts, partial(self._edits, unit, source, slots, codes))

    def _with_stand_ins(self, slot: Element, codes: dict[str, str], numbers: Iterator[int]) -> str:
        """The text to translate. `codes` gets the XML for which each short tag stands."""
        text = slot.text or ""
        for child in slot:
            span, number = self._spans[child], next(numbers)
            if _wraps_text(child):
                codes[f"<g{number}>"] = self.text[span.start : span.content]
                codes[f"</g{number}>"] = self.text[span.content_end : span.end]
                text += f"<g{number}>{self._with_stand_ins(child, codes, numbers)}</g{number}>"
            else:  # One half of a pair is written as a tag that may not move.
                tag = f"<x{number}/>" if name_of(child) in ("x", "ph") else f"<c{number}>"
                codes[tag] = self.text[span.start : span.end]
                text += tag
            text += child.tail or ""
        return text

    def _edits(
        self,
        unit: Element,
        source: Element,
        slots: list[Element],
        codes: dict[str, str],
        texts: list[str],
    ) -> list[Edit]:
        """The target is the source's own XML, with the translations in place of its `slots`."""
        span = self._spans[source]
        content, done = "", span.content
        for slot, text in zip(slots, texts, strict=True):
            parts = (codes.get(part) or html.escape(part, False) for part in _STAND_IN.split(text))
            content += self.text[done : self._spans[slot].content] + "".join(parts)
            done = self._spans[slot].content_end
        content += self.text[done : span.content_end]
        if name_of(unit) == "segment":
            return [self._marked(unit, _FOR_REVIEW_2), self._target(unit, source, content, {})]
        unapproved = (
            [self._marked(unit, {"approved": "no"})] if unit.get("approved") == "yes" else []
        )
        return [*unapproved, self._target(unit, source, content, _FOR_REVIEW_1)]

    def _marked(self, element: Element, attributes: dict[str, str]) -> Edit:
        start, end, *_ = self._spans[element]
        return start, end, _with(self.text[start:end], attributes)

    def _target(self, unit: Element, source: Element, content: str, marks: dict[str, str]) -> Edit:
        """In place of the unit's target, or else after its source and indented like it."""
        old = unit.find("{*}target")
        prefix = (unit if old is None else old).prefix
        name = f"{prefix}:target" if prefix else "target"
        if old is not None:
            start, _, opening = self._marked(old, marks)
            return start, self._spans[old].end, f"{opening}{content}</{name}>"
        start, *_, end = self._spans[source]
        before = self.text[self._spans[unit].content : start]
        indent = before[len(before.rstrip()) :]
        return end, end, f"{indent}{_with(f'<{name}>', marks)}{content}</{name}>"


def _spans(text: str, events: Iterator[tuple[str, Element]]) -> Iterator[tuple[Element, _Span]]:
    """Pairs the parser's elements with the tags of the text, which come in the same order."""
    tags = (match for match in _TAG.finditer(text) if match["tag"])
    opened = []
    for event, element in events:
        if event == "start":
            opened.append(next(tags))
        elif (opening := opened.pop())[0].endswith("/>"):
            yield element, _Span(*opening.span(), opening.end(), opening.end())
        else:
            yield element, _Span(*opening.span(), *next(tags).span())


def _wraps_text(element: Element) -> bool:
    is_protected = element.get("translate") == "no" or element.get("mtype") == "protected"
    return name_of(element) in ("g", "pc", "mrk") and not is_protected and not _is_empty(element)


def _innermost(slot: Element) -> Element:
    """Tags around the whole text need not pass through the model."""
    while len(slot) == 1 and _wraps_text(slot[0]) and not (slot.text or slot[0].tail):
        slot = slot[0]
    return slot


def _with(tag: str, attributes: dict[str, str]) -> str:
    """A start tag, or an empty element's, as a start tag with these attributes set."""
    kept = _ATTRIBUTE.sub(lambda found: "" if found[1] in attributes else found[0], tag)
    added = "".join(f' {name}="{value}"' for name, value in attributes.items())
    return f"{kept.removesuffix('>').removesuffix('/').rstrip()}{added}>"
