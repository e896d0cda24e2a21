"""Which word of a sentence became which word of its translation, as far as that is fairly sure.

It is IBM's model 1, learned in both directions from a sample of the corpus.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Words = Sequence[str]  # In lower case.

_MOST_CELLS = 8_000_000  # A cell is a source word and a target word of one pair.
_ROUNDS = 5
_LEAST_SCORE = 0.08
_COMMON_SHARE = 0.004  # Of all words.


class Lexicon:
    """The likely translations of each word.

    Attributes:
        common: The source's and the target's most frequent words, such as "the" and "is".
    """

    def __init__(self, pairs: Iterable[tuple[Words, Words]]) -> None:
        sample = first_pairs(pairs, _MOST_CELLS)
        sides = [[pair[side] for pair in sample] for side in (0, 1)]
        self.common = [_common(side) for side in sides]
        self._scores: dict[str, dict[str, float]] = {}
        for source_word, target_word, score in _likely(*sides) if sample else ():
            self._scores.setdefault(source_word, {})[target_word] = score

    def links(self, source: Words, target: Words) -> dict[int, int]:
        """From places in the source to places in the target, the likeliest first, each used once.

        A word that stands twice on its side has no link.
        """
        places = {word: at for at, word in enumerate(target) if target.count(word) == 1}
        candidates = [
            (-score, at, places[other])
            for at, word in enumerate(source)
            if source.count(word) == 1
            for other, score in self._scores.get(word, {word: 1.0}).items()
            if other in places
        ]
        links: dict[int, int] = {}
        for _, at, other in sorted(candidates):
            if at not in links and other not in links.values():
                links[at] = other
        return links


def _common(sentences: list[Words]) -> set[str]:
    counts = collections.Counter(itertools.chain(*sentences))
    least = max(_COMMON_SHARE * counts.total(), 2)
    # A small vocabulary has only frequent words, and half of them must be left to choose from.
    return {word for word, count in counts.most_common(len(counts) // 2) if count >= least}


def first_pairs(pairs: Iterable[Any], most_cells: int) -> list[Any]:
    """As many as have that many cells, less those with an empty side."""
    sample, cells = [], 0
    for source, target in pairs:
        if (cells := cells + len(source) * len(target)) > most_cells:
            break
        sample.append((source, target))
    return [pair for pair in sample if all(pair)]


def _likely(sources: list[Words], targets: list[Words]) -> Iterable[tuple[str, str, float]]:
    """Words that translate each other, with the geometric mean of both probabilities."""
    (source_words, target_words), (given, made), places, entries = _cells(sources, targets)
    scores = np.sqrt(_model_1(entries, given, places[1]) * _model_1(entries, made, places[0]))
    for at in np.flatnonzero(scores >= _LEAST_SCORE):
        yield source_words[given[at]], target_words[made[at]], float(scores[at])


def probabilities(pairs: list[Any], rounds: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each two ids that share a pair: the source's, the target's, and how likely that is."""
    (source_ids, target_ids), (given, made), places, entries = _cells(*zip(*pairs, strict=True))
    found = _model_1(entries, given, places[1], rounds)
    return np.take(source_ids, given), np.take(target_ids, made), found


def _cells(sources: Sequence[Any], targets: Sequence[Any]) -> tuple[Any, Any, Any, np.ndarray]:
    """By side: the words, each entry's word, and each cell's place. Then each cell's entry."""
    (source_words, source_ids, rows), (target_words, target_ids, columns) = map(
        _numbered, (sources, targets)
    )
    # For each cell, the place of its two words among all the words of their sides.
    widths = np.repeat(columns, rows)
    in_source = np.repeat(np.arange(len(source_ids)), widths)
    row_starts = np.repeat(np.cumsum(columns) - columns, rows) - (np.cumsum(widths) - widths)
    in_target = np.arange(len(in_source)) + row_starts[in_source]

    keys = source_ids[in_source] * len(target_words) + target_ids[in_target]
    keys, entries = np.unique(keys, return_inverse=True)
    words = source_words, target_words
    return words, np.divmod(keys, len(target_words)), (in_source, in_target), entries


def _numbered(sentences: Sequence[Words]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The distinct words, the number of every word in turn, and each sentence's length."""
    numbers: dict[str, int] = {}
    ids = [numbers.setdefault(word, len(numbers)) for words in sentences for word in words]
    return list(numbers), np.array(ids, "int64"), np.array(list(map(len, sentences)))


def _model_1(
    entries: np.ndarray, given: np.ndarray, explained: np.ndarray, rounds: int = _ROUNDS
) -> np.ndarray:
    """For each entry of the table, the probability of its other word, by expectation-maximization.

    Args:
        entries: Each cell's entry.
        given: Each entry's given word.
        explained: For each cell, the place of the word that the cells compete to explain.
    """
    found = np.ones(len(given))
    for _ in range(rounds):
        shares = found[entries]
        counts = np.bincount(entries, shares / np.bincount(explained, shares)[explained])
        found = counts / np.bincount(given, counts)[given]
    return found
