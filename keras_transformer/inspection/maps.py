"""One sentence's attention weights, and the two ways to read them: word alignments and plots."""

import dataclasses
import itertools
import numbers
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_transformer.errors import InputError, check_choice
from keras_transformer.inspection.recording import KINDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    "encoder": "Encoder self-attention",
    "decoder": "Decoder self-attention",
    "cross": "Cross-attention",
}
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


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AttentionMaps:
    """The result of `attention_maps`.

    The weights are lists with one `[heads, queries, keys]` array for each time that an attention
    ran, so `maps.cross[layer][head]` is one map. A row of `decoder` or `cross` shows where the
    model looks as it writes that piece of `target`.

    Attributes:
        source: The source's pieces. Without a tokenizer, its ids or positions, as strings.
        target: The target's pieces, with the end token. A decoder-only model's prompt comes first.
        decoder_input: What the decoder reads: the start token, then `target` less its last piece.
        translation: The target's text, less any prompt; None without a tokenizer.
        encoder: `source` by `source`.
        decoder: `target` by `decoder_input`.
        cross: `target` by `source`.
    """

    source: list[str]
    target: list[str]
    decoder_input: list[str]
    translation: str | None
    encoder: list[np.ndarray] = dataclasses.field(repr=False)
    decoder: list[np.ndarray] = dataclasses.field(repr=False)
    cross: list[np.ndarray] = dataclasses.field(repr=False)
    _source_words: list[Word] = dataclasses.field(repr=False)
    _target_words: list[Word] = dataclasses.field(repr=False)

    def alignments(self, layer: int = -1, head: int | str = "mean") -> list[Alignment]:
        """For each target word, the source word that gets most of its cross-attention.

        Weights are summed over a source word's pieces and averaged over a target word's.

        Args:
            layer: An index into `cross`.
            head: One head's index, or `"mean"` for the average of all.
        """
        weights = _of_head(self._layer("cross", layer), head)
        labels, words = _fitted(self.source, weights.shape[1]), self._source_words
        if labels != self.source:
            words = single_pieces(labels, range(len(labels)))
        return align(weights, words, self._target_words)

    def plot(
        self,
        path: str | Path | None = None,
        kind: str = "cross",
        layer: int = -1,
        head: int | str | None = None,
    ) -> "Figure":
        """Draws one layer as labelled heat maps, and returns the matplotlib figure.

        Args:
            path: Where to write it; the suffix sets the format, such as `.png`, `.svg` or `.pdf`.
            kind: `"cross"`, `"encoder"` or `"decoder"`.
            layer: An index into that kind's weights.
            head: One head's index, or `"mean"`. By default, each head gets a panel.
        """
        from keras_transformer.inspection import heat_map

        weights = self._layer(kind, layer)
        heads: Sequence[int | str] = range(len(weights)) if head is None else [head]
        panels = {_head_title(one, len(weights)): _of_head(weights, one) for one in heads}
        rows = _fitted(self.source if kind == "encoder" else self.target, weights.shape[1])
        keys = _fitted(self.decoder_input if kind == "decoder" else self.source, weights.shape[2])
        title = f"{_TITLES[kind]}, layer {layer % len(getattr(self, kind))}"
        figure = heat_map.draw(title, panels, readable(rows), readable(keys))
        if path is not None:
            heat_map.save(figure, path)
        return figure

    def _layer(self, kind: str, layer: int) -> np.ndarray:
        check_choice("kind", kind, KINDS)
        if not getattr(self, kind):
            present = ", ".join(repr(other) for other in KINDS if getattr(self, other))
            raise InputError(f"The model shows no {kind!r} attention. It has: {present or 'none'}.")
        return _pick("layer", getattr(self, kind), layer)


def _of_head(weights: np.ndarray, head: int | str) -> np.ndarray:
    return weights.mean(axis=0) if head == "mean" else _pick("head", weights, head, ', or "mean"')


def _head_title(head: int | str, count: int) -> str:
    return f"mean of {count} heads" if isinstance(head, str) else f"head {head % count}"


def _pick(name: str, items: Any, index: Any, other_choices: str = "") -> np.ndarray:
    if not (isinstance(index, numbers.Integral) and -len(items) <= int(index) < len(items)):
        raise InputError(
            f"`{name}` must be from 0 to {len(items) - 1}, or count back from -1{other_choices}. "
            f"Received: {index!r}"
        )
    return items[index]


def _fitted(pieces: list[str], size: int) -> list[str]:
    """Past a layer that changes the length, such as a strided convolution, only positions count."""
    return pieces if len(pieces) == size else list(map(str, range(size)))


# From pieces to words and labels.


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
