"""Merges pieces into words, and links each target word to a source word."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

__all__ = ["Alignment"]

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Word(NamedTuple):
    text: str
    positions: list[int]


class Alignment(NamedTuple):
    """A target word, and the source word that it attends to most.

    Attributes:
        source, target: The two words.
        source_index, target_index: Their places among their sentences' words, from 0.
        weight: The share of the target word's attention that the source word gets.
    """

    source: str
    target: str
    source_index: int
    target_index: int
    weight: float


def merge_pieces(pieces: Sequence[str], content: Sequence[int]) -> list[Word]:
    """The words of the pieces at the `content` positions. A piece with "▁" opens a word."""
    groups: list[list[int]] = []
    for at in content:
        if not groups or pieces[at].startswith("▁"):
            groups.append([])
        groups[-1].append(at)
    words = [Word(_spell([pieces[at] for at in group]), group) for group in groups]
    return [word for word in words if word.text]


def single_pieces(pieces: Sequence[str], content: Sequence[int]) -> list[Word]:
    """Where there is no text, each position stands for a word."""
    return [Word(pieces[at], [at]) for at in content]


def _spell(pieces: list[str]) -> str:
    return _bytes_of(pieces).decode(errors="replace").replace("▁", " ").strip()


def _bytes_of(pieces: list[str]) -> bytes:
    """A character that came in bytes, as "<0xC3>" and "<0xA9>", is put together again."""
    parts = _BYTE.split("".join(pieces))  # Text and hexadecimal digits take turns.
    return b"".join(bytes.fromhex(p) if at % 2 else p.encode() for at, p in enumerate(parts))


def readable(pieces: Sequence[str]) -> list[str]:
    """The pieces, with each byte named by its character: "$", or "é 1/2" and "é 2/2"."""
    labels: list[str] = []
    for in_bytes, group in itertools.groupby(pieces, lambda piece: bool(_BYTE.fullmatch(piece))):
        run = list(group)
        labels += _byte_labels(run) if in_bytes else run
    return labels


def _byte_labels(pieces: list[str]) -> list[str]:
    try:
        text = _bytes_of(pieces).decode()
    except UnicodeDecodeError:
        return pieces
    sizes = [(character, len(character.encode())) for character in text]
    return [f"{c} {at + 1}/{size}" if size > 1 else c for c, size in sizes for at in range(size)]


def align(weights: np.ndarray, source: list[Word], target: list[Word]) -> list[Alignment]:
    """`weights` is `[target pieces, source pieces]`."""
    links = []
    for target_index, word in enumerate(target if source else ()):
        per_piece = weights[word.positions].mean(axis=0)
        per_word = [float(per_piece[candidate.positions].sum()) for candidate in source]
        best = int(np.argmax(per_word))
        links.append(Alignment(source[best].text, word.text, best, target_index, per_word[best]))
    return links
