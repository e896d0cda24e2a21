"""Terms that must be translated in one way: checked once, and found in a batch of sentences."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.data.corpus.lines import nfc
from keras_transformer.errors import InputError
from keras_transformer.requests.strings import (
    MARK,
    Strings,
    as_strings,
    compiled,
    literal,
    running_total,
    sums_by,
)
from keras_transformer.translation import sentences
from keras_transformer.translation.spans import LETTER, TIE, Spans

Terms = tuple[tuple[str, str], ...]

MOST_TERMS, _MOST_CHARACTERS, _MOST_ATOMS = 50_000, 200, 24
_BLANKS = "[ \t\u00a0\u202f\u3000]+"
# What a term is made of, beside spans. "Can't" is one word, and "l'eau" and "Tom's" are two.
_ATOM = (
    r"(?i:[cdjlmnst]|qu|[dn]?[ae]ll|sull|un)['’]|(?i:(?:let|it|s?he|that|what|who|t?here)?['’]s)\b"
    rf"|(?:{LETTER}|\p{{M}})+(?:['’](?:[A-RT-Za-rt-z]|[sS][A-Za-z])[A-Za-zÀ-ɏ]*)?"
    rf"|{_BLANKS}|(?s:.)\p{{M}}*"
)
_ANY_SPANS = Spans()


class _Checked(tuple):
    """Options are copied often, and need not check their terms each time."""


def as_terms(given: Any) -> Terms:
    """From a dict or from pairs. A blank pair is skipped, and one that repeats another too."""
    if isinstance(given, _Checked):
        return given
    pairs = given.items() if isinstance(given, Mapping) else () if given is None else given
    if isinstance(pairs, str | bytes) or not isinstance(pairs, Iterable):
        raise InputError(
            f"`glossary` must be a dict, or pairs as from `read_pairs`. Received: {given!r:.60}"
        )
    terms: dict[str, str] = {}
    for source, target in filter(any, map(_tidy, pairs)):
        if not (source and target):
            raise InputError(f"The glossary's term {source or target!r} has nothing beside it.")
        if terms.setdefault(source, target) != target:
            raise InputError(
                f"The glossary gives {source!r} as {terms[source]!r} and as {target!r}. Keep one."
            )
        if len(terms) > MOST_TERMS:
            raise InputError(f"A glossary may have {MOST_TERMS:,} terms.")
    return _Checked(terms.items()) if terms else ()


def _tidy(pair: Any) -> tuple[str, str]:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    if not (is_pair and all(isinstance(side, str) for side in pair)):
        raise InputError(f"A glossary holds pairs of strings. Received: {pair!r:.60}")
    source, target = (" ".join(nfc(side).split()) for side in pair)
    too_long = max(len(source), len(target)) > _MOST_CHARACTERS
    if too_long or (len(source) > _MOST_ATOMS and len(_atoms(source, _ANY_SPANS)) > _MOST_ATOMS):
        raise InputError(
            f"The glossary's {source!r:.60} is too long for a term, which may have "
            f"{_MOST_ATOMS // 2} words and {_MOST_CHARACTERS} characters."
        )
    if compiled(r"[\p{Cc}\p{Cs}]").search(source + target):
        raise InputError(f"The glossary's {source!r} or {target!r} holds a control character.")
    return source, target


@functools.lru_cache(maxsize=8)
def atom_pattern(spans: Spans) -> str:
    """Matches all of a text, bit by bit: a span in the first group, or else in the second."""
    return f"({spans.pattern})|({_ATOM})"


def _atoms(term: str, spans: Spans) -> list[str]:
    found = compiled(atom_pattern(spans)).findall(spans.tied_text(term))
    return [(span or other).replace(TIE, "") for span, other in found]


def with_units_untied(texts: Tensor, terms: Terms, spans: Spans, strings: Strings) -> Tensor:
    """A unit that the glossary lists is a term, and no part of its number."""
    if not (units := _units(terms, spans)):
        return texts
    return strings.replace(texts, rf"{TIE}( (?:{units})(?:$|[^\p{{L}}/]))", "\\1")


@functools.lru_cache(maxsize=4)
def _units(terms: Terms, spans: Spans) -> str:
    words = (source for source, _ in terms if len(source) <= 6)
    return "|".join(literal(word) for word in words if spans.tied_text(f"1 {word}")[1] == TIE)


def rejoined(marked: Tensor, terms: Terms, strings: Strings) -> Tensor:
    """Without the marks of `sentences.marked` that stand within a term, as in "Yahoo! Mail"."""
    if not (stops := _stops_within(terms)):
        return marked
    xp, cut = library_of(marked), strings.cut(marked)
    within = strings.look_up(_around_stops(cut.pieces, strings), stops) >= 0
    goes_on = strings.finds(strings.shifted(cut.pieces), r"^\p{Ll}")  # "Jeopardy! is fun."
    within |= goes_on & (strings.look_up(_last_words(cut.pieces, strings), stops) >= 0)
    begins = (cut.places > 0) & ~xp.pad(within, [[1, 0]])[:-1]
    return cut.joined(strings.take(["", MARK], xp.array(begins, "int32")) + cut.pieces)


def _last_words(pieces: Tensor, strings: Strings) -> Tensor:
    last = strings.replace(
        pieces, r"(?s)^(?:.*[^\p{L}\p{N}])?([\p{L}\p{N}]+[^\p{L}\p{N}]*)$", "\\1"
    )
    return strings.lower(last)


def _around_stops(pieces: Tensor, strings: Strings) -> Tensor:
    """Each piece's last word, and the next one's first."""
    first = strings.replace(strings.shifted(pieces), r"(?s)([\p{L}\p{N}]+).*", "\\1")
    return _last_words(pieces, strings) + strings.lower(first)


@functools.lru_cache(maxsize=4)
def _stops_within(terms: Terms) -> tuple[str, ...]:
    strings, has_a_sign = Strings(), compiled(r"[^\p{L}\p{N} ,'’-]").search
    sources = [source for source, _ in terms if has_a_sign(source)]
    cut = strings.cut(sentences.marked(as_strings(map(str.title, sources)), strings))
    inner = _around_stops(cut.pieces, strings)[:-1][cut.places[1:] > 0]
    final = _last_words(as_strings(f"{x} " for x in sources if x[-1] in ".!?"), strings)
    return tuple(sorted({stop.decode() for stop in (*inner, *final)}))


class Found(NamedTuple):
    """For each atom of a batch."""

    term: Tensor  # The number of the term that begins here, or -1.
    within: Tensor  # Whether it is a later part of a term.


def find(terms: Terms, spans: Spans, atoms: Tensor, strings: Strings) -> Found:
    """Of two that overlap, the earlier term wins, and then the longer. `MARK` parts sentences."""
    xp = library_of(atoms)
    atoms = strings.replace(strings.replace(atoms, f"^{_BLANKS}$", " "), "’", "'")
    term, length = xp.zeros_like(strings.sizes(atoms)) - 1, xp.zeros_like(strings.sizes(atoms))
    for tables, following in zip(_tables(terms, spans), (strings.lower(atoms), atoms), strict=True):
        so_far = following
        for size, (beginnings, numbers) in enumerate(tables, 1):
            entry = strings.look_up(so_far, beginnings)
            whole = xp.take(np.array([-1, *numbers], "int32"), entry + 1, axis=0)
            better = (whole >= 0) & (length <= size)
            term, length = xp.where(better, whole, term), xp.where(better, size, length)
            following = strings.shifted(following)
            so_far = strings.where(entry >= 0, so_far + following, MARK.encode())
    # A term that is itself overlapped takes nothing from the next one.
    length = xp.where(_within(xp.where(_within(length), 0, length)), 0, length)
    length = xp.where(_within(length), 0, length)
    return Found(xp.where(length > 0, term, -1), _within(length))


def _within(lengths: Tensor) -> Tensor:
    """Whether a stretch that begins earlier covers each place."""
    xp = library_of(lengths)
    count, begins = xp.shape(lengths)[0], xp.array(lengths > 0, "int32")
    lasts = xp.arange(count, dtype="int32") + lengths - begins
    return running_total(begins - sums_by(begins, lasts, count)) > 0


_Table = tuple[tuple[str, ...], tuple[int, ...]]


@functools.lru_cache(maxsize=4)
def _tables(terms: Terms, spans: Spans) -> tuple[list[_Table], list[_Table]]:
    """For the terms in any case, and for those as written: for n = 1, 2, ... their first n atoms.

    Beside each stands the number of the term that it completes, or -1. Case counts in an acronym,
    and in a term that is also listed in another case.
    """
    spellings = collections.Counter(source.lower() for source, _ in terms)
    kinds: tuple[dict[int, dict[str, int]], ...] = ({}, {})
    for number, (source, _) in enumerate(terms):
        is_acronym = source.isupper() and len(source) <= 4
        as_written = is_acronym or (spellings[source.lower()] > 1 and source != source.lower())
        atoms = _atoms(source.replace("’", "'"), spans)
        atoms = atoms if as_written else [atom.lower() for atom in atoms]
        for size in range(1, len(atoms) + 1):
            kinds[as_written].setdefault(size, {}).setdefault("".join(atoms[:size]), -1)
        kinds[as_written][len(atoms)]["".join(atoms)] = number
    loose, exact = ([(tuple(x), tuple(x.values())) for x in kind.values()] for kind in kinds)
    return loose, exact
