"""XLIFF 1.2 and 2: a unit's segments, which of them are finished, and their pairs."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from keras_transformer.data.corpus import markup
from keras_transformer.data.corpus.markup import Element, name_of, plain_text
from keras_transformer.data.corpus.reader import Choices, File, Reader
from keras_transformer.data.corpus.records import Records, read_records

UNITS = ("trans-unit", "unit")  # In 1.2 and in 2.
MARKS = ".//{*}mrk[@mtype='seg']"  # The segments of a unit of 1.2.
FOR_REVIEW = "mt:needs-review"

_NOT_BEGUN = ("new", "needs-translation", "initial")
_UNCHECKED = re.compile(r"fuzzy|suggestion|id-match|leveraged-mt|rejected|needs-")


class Segment(NamedTuple):
    holder: Element  # What has a <source> and a <target>: a <trans-unit>, or a <segment> of 2.
    source: Element
    target: Element  # None if there is none.

    def status(self, *names: str) -> str:
        """XLIFF 1.2 has these attributes on the target, and XLIFF 2 on the segment."""
        nodes = (*self.holder.findall("{*}target"), self.holder)
        return next((node.get(name) for node in nodes for name in names if node.get(name)), "")

    @property
    def is_untranslated(self) -> bool:
        """Its target is absent or empty, or is a copy of the source on which work has not begun."""
        if self.target is None or is_empty(self.target):
            return True
        not_begun = self.status("state") in _NOT_BEGUN and self.status("subState") != FOR_REVIEW
        return not_begun and plain_text(self.target) == plain_text(self.source)

    @property
    def is_draft(self) -> bool:
        """A fuzzy match or a suggestion is one until somebody has approved it."""
        if (state := self.status("state")) in _NOT_BEGUN or state.startswith("needs-"):
            return True
        approved = state in ("final", "signed-off", "reviewed") or self.status("approved") == "yes"
        return not approved and bool(_UNCHECKED.search(self.status("state-qualifier", "subState")))


def segments(unit: Element) -> Iterator[Segment]:
    """Those that are meant to be translated."""
    # The second is the header of a PO file that was converted.
    if inherited(unit, "translate") == "no" or unit.get("restype") == "x-gettext-domain-header":
        return
    for holder in unit.findall("{*}segment") or [unit]:
        source, target = holder.find("{*}source"), holder.find("{*}target")
        marks, done = (
            holder.findall(f"{{*}}seg-source/{MARKS}"),
            holder.findall(f"{{*}}target/{MARKS}"),
        )
        found = [(source, target)]
        if marks and (done or Segment(holder, source, target).is_untranslated):
            by_id = {mark.get("mid", n): mark for n, mark in enumerate(done)}
            found = [(mark, by_id.get(mark.get("mid", n))) for n, mark in enumerate(marks)]
        yield from (Segment(holder, a, b) for a, b in found if a is not None and not is_empty(a))


def inherited(element: Element, *names: str) -> str:
    values = (node.get(name) for node in (element, *element.iterancestors()) for name in names)
    return next(filter(None, values), "")


def is_empty(element: Element) -> bool:
    has_codes = any(name_of(inner) not in ("mrk", "g", "") for inner in element.iterdescendants())
    return not has_codes and not plain_text(element).strip()


def read_xliff(file: File, choices: Choices) -> Reader:
    rule = " and no mark that it needs review"
    return read_records(file, partial(units, file), choices, rule, units=True)


def units(file: File) -> Records:
    for unit in markup.elements(file, *UNITS):
        for segment in (x for x in segments(unit) if not x.is_untranslated):
            source = inherited(unit, "source-language", "srcLang").lower() or "source"
            target = inherited(unit, "target-language", "trgLang") or segment.status(
                markup.XML_LANG
            )
            target = "target" if target.lower() in ("", source) else target.lower()
            codes = _codes(unit, segment)
            texts = {
                source: plain_text(segment.source, codes),
                target: plain_text(segment.target, codes),
            }
            yield segment.holder.sourceline, None if segment.is_draft else texts


def _codes(unit: Element, segment: Segment) -> dict[Element, str]:
    """What each placeholder stands for. A target's often has only the id of the source's."""
    data = {item.get("id"): item.text for item in unit.iterfind("{*}originalData/{*}data")}
    codes, by_id = {}, dict[str, str]()
    for code in (x for side in segment[1:] for x in side.iter("{*}x", "{*}ph")):
        own = (
            data.get(code.get("dataRef")) or code.text or code.get("equiv-text") or code.get("disp")
        )
        # Angular puts its name for the placeholder in `equiv`, such as INTERPOLATION.
        equivalent = re.sub(r"^[A-Z][A-Z_\d]*$", "", code.get("equiv", ""))
        is_layout = code.get("ctype") in ("lb", "pb", "image") or code.get("type") in (
            "fmt",
            "image",
        )
        unknown = equivalent or ("" if is_layout else f"{{{len(by_id) + 1}}}")
        first = by_id.setdefault(code.get("id"), own or unknown)
        codes[code] = own or first
    return codes
