"""Cuts words into other pieces than the usual ones, drawn by a generator of the caller's.

SentencePiece can sample too, but for one seed it draws differently in each process, so a run could
not be repeated or resumed. These draws have the same distribution as its own.
"""

import bisect
import functools
import itertools
import math
import random
from collections.abc import Iterator

from sentencepiece import sentencepiece_model_pb2

_SPACE = "▁"
_MOST_PIECES = 32  # Of a word. Text without spaces is cut there, as the work grows with its square.
_KEPT_LATTICES = 2**13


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
        self._lattice = functools.lru_cache(_KEPT_LATTICES)(self._lattice_of)
        self._dropout, self._draw = dropout, rng.random

    def __call__(self, ids: list[int]) -> list[int]:
        """Other ids for the text that `ids` spell."""
        return list(itertools.chain.from_iterable(self._by_word(ids)))

    def _by_word(self, ids: list[int]) -> Iterator[list[int]]:
        word: list[str] = []
        for token in ids:
            piece = self._pieces.get(token)
            if word and (piece is None or piece[0] == _SPACE or len(word) == _MOST_PIECES):
                yield [self._ids[part] for part in self._cut(word)]
                word = []
            if piece is None:
                yield [token]
            else:
                word.append(piece)
        yield [self._ids[part] for part in self._cut(word)]

    def _with_skipped_merges(self, usual: list[str]) -> list[str]:
        """Merges letters, the best pair first. Most words skip no merge, and need none of it."""
        parts = list("".join(usual))
        first_skip = math.log1p(-self._draw()) // math.log1p(-self._dropout)
        if first_skip >= len(parts) - len(usual):
            return usual
        scores = [self._scores.get(a + b, -math.inf) for a, b in itertools.pairwise(parts)]
        tried = 0
        while (best := max(scores, default=-math.inf)) > -math.inf:
            at = scores.index(best)
            if tried == first_skip or (tried > first_skip and self._draw() < self._dropout):
                scores[at] = -math.inf
            else:
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
                del scores[at]
                for pair in range(max(at - 1, 0), min(at + 1, len(scores))):
                    scores[pair] = self._scores.get(parts[pair] + parts[pair + 1], -math.inf)
            tried += 1
        return parts

    def _through_the_lattice(self, usual: list[str]) -> list[str]:
        word, parts, start = "".join(usual), [], 0
        lattice = self._lattice(word)
        while start < len(word):
            pieces, shares = lattice[start]
            parts.append(pieces[bisect.bisect(shares, self._draw() * shares[-1])])
            start += len(parts[-1])
        return parts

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
