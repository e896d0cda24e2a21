"""What is wrong with a corpus: repeats, copies, absurd lengths, and dev sentences within it."""

import array
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from keras_transformer.data.corpus.reader import Pair
from keras_transformer.data.skipped import Skipped

_ABSURD = 3  # Times the corpus's usual ratio of lengths, either way.
_SLACK = 8  # Characters added to both sides, since "No." may well become "Ni hablar."


class Flaws:
    """Reads the pairs once, and keeps 13 bytes of each. A pair counts under its first flaw."""

    def __init__(self, pairs: Iterable[Pair], dev_pairs: Iterable[Pair] = ()) -> None:
        dev = {bare(source) for source, _ in dev_pairs}
        digests, ratios, kinds = array.array("Q"), array.array("f"), bytearray()
        previous = None
        for pair in pairs:
            source, target = map(bare, pair)
            is_copy, in_dev = bool(source) and source == target, bool(source) and source in dev
            # A corpus's weight gives the very same object again, and that is no flaw.
            kinds.append(in_dev + 2 * is_copy + 4 * (pair is previous))
            text = "\0".join(pair).encode(errors="replace")
            digests.append(int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()))
            ratios.append(math.log((len(target) + _SLACK) / (len(source) + _SLACK)))
            previous = pair
        flags, logs = np.frombuffer(kinds, "uint8"), np.frombuffer(ratios, "float32")
        usual = np.median(logs) if len(logs) else 0.0
        self.in_dev = flags & 1 > 0
        self._flaws = {
            "with a dev sentence as the source": self.in_dev,
            "with the source copied as the target": flags & 2 > 0,
            "with an absurd ratio of lengths": abs(logs - usual) > math.log(_ABSURD),
            "repeating an earlier pair": _repeats(np.frombuffer(digests, "uint64"), flags & 4 > 0),
        }
        self.sound = np.ones(len(flags), bool)
        for flawed in self._flaws.values():
            flawed &= self.sound
            self.sound &= ~flawed

    def report(self) -> str:
        """Empty if there is nothing to say."""
        parts = []
        for words, flawed in self._flaws.items():
            first = Skipped()
            for at in np.flatnonzero(flawed)[:10]:
                first.add(at + 1)
            parts += [f"{flawed.sum():,} {words} (pair {first})"] if first.count else []
        return f"Of {len(self.sound):,} training pairs: {'; '.join(parts)}." if parts else ""


def selected(pairs: Iterable[Pair], wanted: np.ndarray) -> Iterator[Pair]:
    """Reads on to the end, where a change in the text shows."""
    return itertools.compress(pairs, itertools.chain(wanted, itertools.repeat(True)))


def bare(text: str) -> str:
    """What two spellings of one sentence have in common."""
    return " ".join(text.casefold().split())


def _repeats(digests: np.ndarray, by_weight: np.ndarray) -> np.ndarray:
    repeated = np.ones(len(digests), bool)
    repeated[np.unique(digests, return_index=True)[1]] = False
    return repeated[~by_weight][np.cumsum(~by_weight) - 1]
