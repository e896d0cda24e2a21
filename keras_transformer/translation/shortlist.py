"""Learns from parallel text which few tokens a sentence's translation is likely to need."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.data.corpus.pairs import as_pairs
from keras_transformer.errors import InputError
from keras_transformer.tokenizers.base import BaseTokenizer, frame_sources, frame_targets
from keras_transformer.tokenizers.sentencepiece import reservoir
from keras_transformer.translation.alignment import first_pairs, probabilities

_FEWEST_PAIRS, _MOST_PAIRS, _MOST_CELLS = 1000, 200_000, 32_000_000
_MOST_TOKENS = 256  # On either side of a pair.
_LEAST_VOCABULARY, _STRIDE = 512, 64
_COMMON_SHARE, _OWN_SHARE, _MOST_COMMON, _MOST_OWN = 1 / 8, 1 / 32, 2048, 1024
_PER_TOKEN = 64
_ROUNDS = 2  # More make the alignment surer, and so leave a word fewer of its forms.
_PRIOR = 1e-3  # The score of the most frequent token that no source token calls for.


class Shortlist(NamedTuple):
    """A sentence may use the `common` tokens, and the `own` others that score highest for it.

    Attributes:
        common: Sorted ids.
        candidates, scores: `[source vocab, n]`: what each token of a source adds to which ids.
        prior: `[vocab]`: what each id starts with. It is far below 0 for a common one.
        pairs: The ids that those scores were learned from.
    """

    common: np.ndarray
    own: int
    candidates: np.ndarray
    scores: np.ndarray
    prior: np.ndarray
    pairs: list[tuple[list[int], list[int]]]

    def card(self) -> dict[str, int]:
        return {"common": len(self.common), "own": self.own, "pairs": len(self.pairs)}


def learn_shortlist(
    pairs: Any, tokenizers: Sequence[BaseTokenizer], vocab_size: int, always: Iterable[int]
) -> Shortlist:
    """`tokenizers` are the source's and the target's. The ids in `always` are among the common."""
    if vocab_size < _LEAST_VOCABULARY:
        raise InputError(f"A shortlist gains nothing with under {_LEAST_VOCABULARY} tokens.")
    sample = _sample(pairs, tokenizers)
    counts = np.bincount([token for _, row in sample for token in row], minlength=vocab_size)
    always = sorted({*always})
    counts[always] = counts.max() + 1
    size = _rounded(max(min(vocab_size * _COMMON_SHARE, _MOST_COMMON), 2 * len(always)))
    common = np.sort(np.argsort(-counts, kind="stable")[:size]).astype("int32")
    own = _rounded(min(vocab_size * _OWN_SHARE, _MOST_OWN))
    if len(common) + own > vocab_size:
        raise InputError("A shortlist would leave no token out, since it holds the banned ones.")
    counts[common] = 0
    prior = (_PRIOR * counts / max(counts.max(), 1)).astype("float32")
    prior[common] = -1e9
    aligned = first_pairs(sample, _MOST_CELLS)
    return Shortlist(common, own, *_table(aligned, tokenizers, prior >= 0), prior, aligned)


def _sample(pairs: Any, tokenizers: Sequence[BaseTokenizer]) -> list[Any]:
    """Pairs of ids, in random order."""
    texts = reservoir(as_pairs(pairs), _MOST_PAIRS, seed=0)
    random.Random(0).shuffle(texts)
    sources = frame_sources(tokenizers[0], [pair[0] for pair in texts])
    targets = frame_targets(tokenizers[1], [pair[1] for pair in texts])
    every = zip(sources, targets, strict=True)
    sample = [pair for pair in every if all(0 < len(ids) <= _MOST_TOKENS for ids in pair)]
    if len(sample) < _FEWEST_PAIRS:
        raise InputError(
            f"A shortlist needs {_FEWEST_PAIRS:,} pairs of up to {_MOST_TOKENS} tokens, and best "
            f"the model's whole training text. Received: {len(sample):,}"
        )
    return sample


def _rounded(count: float) -> int:
    return max(round(count / _STRIDE), 1) * _STRIDE


def _table(
    pairs: list[Any], tokenizers: Sequence[BaseTokenizer], is_open: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each source token, the likeliest of the open ids, and their probabilities."""
    copies = _copies(*tokenizers)
    found = zip(copies, probabilities(pairs, _ROUNDS), strict=True)
    given, made, scores = (np.concatenate(parts) for parts in found)
    order = np.lexsort((-scores, given))
    given, made, scores = (x[order[is_open[made[order]]]] for x in (given, made, scores))
    ranks = np.arange(len(given)) - np.searchsorted(given, given)
    tables = [np.zeros((tokenizers[0].vocab_size, _PER_TOKEN), x) for x in ("int32", "float32")]
    kept = ranks < _PER_TOKEN
    for table, values in zip(tables, (made, scores), strict=True):
        table[given[kept], ranks[kept]] = values[kept]
    return tables[0], tables[1]


def _copies(source: BaseTokenizer, target: BaseTokenizer) -> tuple[np.ndarray, ...]:
    """Any piece may be part of a name, which the corpus need not hold. After a quote or a dash,
    a word's first piece is written without its space.
    """
    places: dict[str, list[int]] = {}
    for token, piece in enumerate(target.pieces(range(target.vocab_size))):
        places.setdefault(piece.lstrip(" ▁Ġ"), []).append(token)
    pieces = enumerate(source.pieces(range(source.vocab_size)))
    same = [(token, x) for token, piece in pieces for x in places.get(piece.lstrip(" ▁Ġ"), ())]
    return *np.array(same, "int64").reshape(-1, 2).T, np.ones(len(same))
