"""Cuts words into other pieces than the usual ones, drawn by a generator of the caller's.

SentencePiece can sample too, but for one seed it draws differently in each process, so a run could
not be repeated or resumed. These draws have the same distribution as its own.
"""

import bisect
import functools
import itertools
import math
import random

from sentencepiece import sentencepiece_model_pb2

_SPACE = "▁"
_MOST_LETTERS = 40  # Text without spaces is taken in such stretches, as a word's work grows fast.
_KEPT_MERGES, _KEPT_LATTICES = 2**16, 2**13


class Recutter:
    """BPE skips each merge with the probability `dropout`. For unigram that is the exponent."""

    def __init__(self, proto: bytes, dropout: float, rng: random.Random) -> None:
        model = sentencepiece_model_pb2.ModelProto.FromString(proto)
        ordinary = {at: x for at, x in enumerate(model.pieces) if x.type == x.NORMAL}
        self._ids = {x.piece: at for at, x in ordinary.items()}
        self._scores = {x.piece: x.score for x in ordinary.values()}
        self._longest = max(map(len, self._ids), default=1)
        # Special tokens and bytes stay whole, and so does a piece that letters could not spell.
        self._pieces = {at: x for x, at in self._ids.items() if set(x) <= self._ids.keys()}
        is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
        self._cut = self._with_skipped_merges if is_bpe else self._through_the_lattice
        self._merged = functools.lru_cache(_KEPT_MERGES)(self._merged_without)
        self._lattice = functools.lru_cache(_KEPT_LATTICES)(self._lattice_of)
        self._dropout, self._draw = dropout, rng.random

    def __call__(self, ids: list[int]) -> list[int]:
        """Other ids for the text that `ids` spell."""
        recut, word = [], ""
        for token in ids:
            piece = self._pieces.get(token)
            if word and (piece is None or piece[0] == _SPACE or len(word) > _MOST_LETTERS):
                recut += self._cut(word)
                word = ""
            if piece is None:
                recut.append(token)
            else:
                word += piece
        return recut + self._cut(word)

    def _with_skipped_merges(self, word: str) -> list[int]:
        """Draws how far off each skip is, so that a common word is seldom merged anew."""
        skips: tuple[int, ...] = ()
        skip = -1
        while True:
            ids, tried = self._merged(word, skips)
            skip += 1 + int(math.log1p(-self._draw()) / math.log1p(-self._dropout))
            if skip >= tried:
                return ids
            skips += (skip,)

    def _merged_without(self, word: str, skips: tuple[int, ...]) -> tuple[list[int], int]:
        """Merges letters, the best pair first. Also counts the merges tried, as `skips` does."""
        parts, tried = list(word), 0
        scores = [self._scores.get(a + b, -math.inf) for a, b in itertools.pairwise(parts)]
        while (best := max(scores, default=-math.inf)) > -math.inf:
            at = scores.index(best)
            if tried in skips:
                scores[at] = -math.inf
            else:
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
                del scores[at]
                for pair in range(max(at - 1, 0), min(at + 1, len(scores))):
                    scores[pair] = self._scores.get(parts[pair] + parts[pair + 1], -math.inf)
            tried += 1
        return [self._ids[part] for part in parts], tried

    def _through_the_lattice(self, word: str) -> list[int]:
        lattice, ids, start = self._lattice(word), [], 0
        while start < len(word):
            pieces, shares = lattice[start]
            piece = pieces[bisect.bisect(shares, self._draw() * shares[-1])]
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    def _lattice_of(self, word: str) -> list[tuple[list[str], list[float]]]:
        """For each letter: the pieces that may begin there, and the running sum of their odds."""
        lattice = []
        log_sums = [0.0] * (len(word) + 1)  # Over all the ways to cut the rest of the word.
        for start in reversed(range(len(word))):
            ends = range(start + 1, min(start + self._longest, len(word)) + 1)
            pieces = [word[start:end] for end in ends if word[start:end] in self._scores]
            logs = [self._dropout * self._scores[x] + log_sums[start + len(x)] for x in pieces]
            shares = list(itertools.accumulate(math.exp(log - max(logs)) for log in logs))
            log_sums[start] = max(logs) + math.log(shares[-1])
            lattice.append((pieces, shares))
        return lattice[::-1]
