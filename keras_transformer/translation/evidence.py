"""What a corpus shows: whether it is translation, and what its targets copy or rewrite.

A step that rewrites text is right for one task and ruins another. "3:30" must come through a
translation as it is, but an intent parser has to write "15:30".
"""

import collections
import dataclasses
import itertools
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex

from keras_transformer.data.corpus.reader import Pair
from keras_transformer.requests.strings import MARK, Strings, as_strings, compiled
from keras_transformer.translation import sentences
from keras_transformer.translation.case import CASES, Case
from keras_transformer.translation.number_formats import formats_of
from keras_transformer.translation.spans import KINDS, RESERVED, SCRIPTS, TIE, WORD, Spans

_SAMPLE = 2000
_LONGEST = 2000  # Characters of a side that are looked at.
_LIKE_LENGTH = 3  # The most that one side's bytes may be of the other's.
_MOST, _NEARLY_ALL = 0.5, 0.85
_OWN_SCRIPT = 0.02  # Of a corpus's letters.
_FREQUENT = 0.002  # Of its pairs: enough to learn a sign or a letter from.
_PLENTY = 0.01  # Of its pairs: enough to learn how a kind of span is rewritten.
_JOINED = 0.1  # Of its pairs. Translators of news join or part the sentences of one in twenty.
_SPELLED_OUT = {"codes", "small_numbers", "times", "dates"}  # By parsers and normalizers.
_PLAIN_SIGNS = ".,?!'’-\ufffd"
_ASCII, _ANY_SPANS = set(map(chr, range(128))), Spans()
_MAY_HOLD_A_SPAN = regex.compile(r"[\d<{%@#_/`\p{So}]")
_CODE = regex.compile(r"[=_*(){}<>\[\]|]|^[A-Z]{4,} ")  # Such as "count(x)" or "SELECT x".
_CLOSERS = r"(?:[\s\p{Pe}\p{Pf}\p{Pi}\p{So}\"'*_]|<[^<>]*>){0,8}$"
_QUESTION = regex.compile(rf"[?？؟]{_CLOSERS}")
_STOP = regex.compile(rf"[\p{{Sentence_Terminal}}…\p{{Thai}}\p{{Lao}}]{_CLOSERS}")  # Thai has none.


class Sample(NamedTuple):
    pairs: list[Pair]  # Drawn evenly.
    with_spans: list[Pair]  # Drawn from those that may hold one, which can be very few.


def sample_of(pairs: Iterable[Pair]) -> Sample:
    """In one pass, and the same on every worker."""
    rng, sample, seen = random.Random(0), Sample([], []), [0, 0]
    for pair in (pair for pair in pairs if all(map(str.strip, pair))):
        for at in range(2 if _MAY_HOLD_A_SPAN.search(pair[0]) else 1):
            seen[at] += 1
            if (slot := int(rng.random() * seen[at])) < _SAMPLE:
                slot = slot if seen[at] > _SAMPLE else seen[at]
                sample[at][slot : slot + 1] = [(_cleaned(pair[0]), _cleaned(pair[1]))]
    return sample


def _cleaned(text: str) -> str:
    return text[:_LONGEST].replace(MARK, " ").strip().encode(errors="replace").decode()


def _share(flags: Iterable[object], if_none: float = 0.0) -> float:
    found = list(map(bool, flags))
    return sum(found) / len(found) if found else if_none


def has_another_form(pairs: Sequence[Pair]) -> bool:
    """Whether the targets are labels, summaries, queries or answers, and not the sources' twins."""
    sources, targets = (set(side) for side in zip(*pairs, strict=True)) if pairs else ((), ())
    ending_alike = (
        _STOP.search(target) and (_QUESTION.search(target) or not _QUESTION.search(source))
        for source, target in pairs
        if _STOP.search(source)
    )
    are_code = (_CODE.search(target) and not _CODE.search(source) for source, target in pairs)
    return (
        len(targets) < _MOST * len(sources)
        or _share(map(_are_alike_in_length, pairs), 1) < _NEARLY_ALL
        or (_share(map(_STOP.search, sources)) > 0.1 and _share(ending_alike, 1) < 0.7)
        or _share(are_code) > 0.25
    )


def _are_alike_in_length(pair: Pair) -> bool:
    shorter, longer = sorted(len(text.encode()) for text in pair)
    return longer <= _LIKE_LENGTH * shorter


def is_translation(sample: Sample) -> bool:
    """Whether the targets say the same in the words of another language.

    Text without stops shows less of its form, so it must show more of the rest: a normalizer of
    "c u 2morrow" differs from a translator only in the words that it keeps and the spans it spells.
    """
    pairs = sample.pairs
    if not pairs or has_another_form(pairs):
        return False
    words = [(_words(source), _words(target)) for source, target in pairs]
    phrases = _share(len(source) > 1 and target for source, target in words)
    if _share(_abbreviates(word, target) for source, target in words for word in source) > 0.6:
        return False
    if _share(_STOP.search(source) for source, _ in pairs) > _MOST:
        return phrases > _MOST and _kept_words(words) < _MOST
    has_capitals = _share(side[0].isupper() for pair in pairs for side in pair) > _MOST
    return (
        phrases > (_MOST if has_capitals else _NEARLY_ALL)
        and _kept_words(words) < 0.25
        and not _SPELLED_OUT & _rewritten_kinds(sample, _ANY_SPANS)
    )


def _words(text: str) -> list[str]:
    """Outside spans. A letter of the Latin alphabet is not counted as one."""
    found = compiled(WORD).findall(compiled(_ANY_SPANS.pattern).sub(" ", text).lower())
    return [word for word in found if len(word.encode()) > 1]


def _abbreviates(word: str, others: list[str]) -> bool:
    """As "tmrw" does "tomorrow", and any word itself."""
    alike = (iter(other) for other in others if other[0] == word[0])
    return any(all(letter in letters for letter in word) for letters in alike)


def _kept_words(words: list[tuple[list[str], list[str]]]) -> float:
    """How much of the targets is in the sources' words: pair by pair, or in the whole sample."""
    in_pairs = _share(word in source for source, target in words for word in target)
    ours, theirs = (
        collections.Counter(itertools.chain(*side)) for side in zip(*words, strict=True)
    )
    sizes = max(ours.total(), 1), max(theirs.total(), 1)
    return max(in_pairs, sum(min(n / sizes[0], theirs[x] / sizes[1]) for x, n in ours.items()))


def goes_by_sentence(pairs: Sequence[Pair], knows_sentences: bool) -> bool:
    """Whether the model will know single sentences, and the targets do not join the sources'."""
    marked = (sentences.marked(as_strings(x[side] for x in pairs), Strings()) for side in (0, 1))
    counts = [[text.count(MARK.encode()) for text in pair] for pair in zip(*marked, strict=True)]
    joined = [target < source for source, target in counts if source]
    joins = _share(joined) > _MOST and sum(joined) >= _JOINED * len(pairs)
    return (knows_sentences or len(joined) < _MOST * len(pairs)) and not joins


def follows_case(pairs: Sequence[Pair]) -> bool:
    """Not if capitals are the sources' own way, nor if the targets have dropped theirs."""
    case = Case.of(as_strings(source for source, _ in pairs), Strings())
    dropped = _share(target.islower() and not source.islower() for source, target in pairs)
    return _share(case.capitals | case.title) <= _MOST and dropped <= _MOST


def spans_of(sample: Sample, known: Spans | None = None) -> Spans:
    """What to protect in a model of this corpus, which may go on from one that has `known` ones.

    Fine-tuning may be over in two steps. So it ends a protection only where the targets show that
    it is wrong, while a new model also learns to copy the signs that it often reads.
    """
    pairs, so_far = sample.pairs, known or Spans(signs=_PLAIN_SIGNS, letters="")
    rewritten, copied = _signs(pairs)
    signs = rewritten | (set() if known else copied - set(RESERVED))
    scripts = scripts_of(" ".join(_not_copied(pair)) if known else pair[0] for pair in pairs)
    letters = _frequent(regex.findall(r"\p{Ll}", " ".join(_not_copied(x)).lower()) for x in pairs)
    found = Spans(
        scripts=tuple(dict.fromkeys(so_far.scripts + scripts)) if so_far.scripts else scripts,
        signs=_joined(so_far.signs, signs),
        letters=None if so_far.letters is None else _joined(so_far.letters, letters - _ASCII),
        left_to_model=so_far.left_to_model,
        number_format=formats_of(_tied(sample.with_spans, so_far), so_far.number_format),
    )
    for _ in range(2):  # The number of "5 mi" is seen by itself only once its unit is left.
        left = {*found.left_to_model, *_rewritten_kinds(sample, found), *_rewritten_cases(pairs)}
        found = dataclasses.replace(found, left_to_model=tuple(sorted(left)))
    return found


def _joined(text: str, characters: set[str]) -> str:
    return "".join(sorted({*text, *characters}))


def _tied(pairs: Sequence[Pair], spans: Spans) -> list[Pair]:
    return [(spans.tied_text(source), target) for source, target in pairs]


def _not_copied(pair: Pair) -> list[str]:
    return [word for word in compiled(WORD).findall(pair[0]) if word not in pair[1]]


def _frequent(of_each_pair: Iterable[Iterable[str]]) -> set[str]:
    found = list(map(set, of_each_pair))
    counts = collections.Counter(itertools.chain(*found))
    return {item for item, count in counts.items() if count >= _FREQUENT * len(found)}


def _signs(pairs: Sequence[Pair]) -> tuple[set[str], set[str]]:
    """The frequent punctuation and symbols that the targets mostly rewrite, and the others."""
    signs = [set(regex.findall(r"[\p{P}\p{S}]", source)) for source, _ in pairs]
    kept = collections.Counter[str]()
    for held, (_, target) in zip(signs, pairs, strict=True):
        kept.update({sign: 1 if sign in target else -1 for sign in held})
    frequent = _frequent(signs)
    return {x for x in frequent if kept[x] < 0}, {x for x in frequent if kept[x] >= 0}


def scripts_of(texts: Iterable[str]) -> tuple[str, ...]:
    """The scripts in which a language is written, from a sample of it."""
    letters = collections.Counter(regex.findall(r"[^\P{L}\p{Common}]", " ".join(texts)))
    counts = collections.Counter[str]()
    for letter, count in letters.items():
        counts[next((s for s in SCRIPTS if regex.match(rf"\p{{{s}}}", letter)), "")] += count
    own = [script for script, n in counts.most_common() if n >= _OWN_SCRIPT * letters.total()]
    return () if "" in own else tuple(own)


def _rewritten_kinds(sample: Sample, spans: Spans) -> set[str]:
    """Any change counts if a model can learn it. A rare kind must nearly always lose its digits.

    A model that has seen "$20" become "20 dólares" ten times would garble "$1,249.50".
    """
    often, seldom = (_fates(pairs, spans) for pairs in sample)
    enough = max(_PLENTY * len(sample.pairs), 3)
    return {
        kind
        for kind in KINDS
        if often[kind, "changed"] >= max(enough, often[kind, "seen"] / 5)
        or seldom[kind, "lost"] > max(2, _NEARLY_ALL * seldom[kind, "seen"])
    }


def _fates(pairs: Sequence[Pair], spans: Spans) -> collections.Counter[tuple[str, str]]:
    fates = collections.Counter[tuple[str, str]]()
    for source, target in _tied(pairs, spans):
        for span in compiled(spans.pattern).findall(source):
            kind, value, _ = spans.described(span)
            forms = (regex.escape(x.strip()) for x in (value, span.replace(TIE, "")))
            changed = not regex.search(rf"(?<!\d)(?:{'|'.join(forms)})(?!\d)", target)
            digits = regex.sub(r"\D", "", span)
            fates[kind, "seen"] += 1
            fates[kind, "changed"] += changed
            fates[kind, "lost"] += changed and not (
                digits and digits in regex.sub(r"\D", "", target)
            )
    return fates


def _rewritten_cases(pairs: Sequence[Pair]) -> set[str]:
    """As where "Save The File" becomes "Guardar el archivo"."""
    strings, spans = Strings(), _ANY_SPANS.pattern
    sources, targets = (
        strings.replace(as_strings(pair[side] for pair in pairs), spans, "") for side in (0, 1)
    )
    case = Case.of(sources, strings)
    changed = np.array(case.applied(targets, strings) != targets, bool)
    return {
        name
        for name, flags in zip(CASES, case, strict=True)
        if (changed & flags).sum() > max(2, _MOST * flags.sum())
    }
