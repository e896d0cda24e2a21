"""Running text for a language model, streamed as short passages whatever its lines are like."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_transformer.data.corpus.lines import BOM, as_text, nfc, not_text
from keras_transformer.data.corpus.reader import File
from keras_transformer.errors import InputError

END = ""
"""Follows the last passage of each file."""

_LONGEST = 1000
_LOOK_AHEAD = 100  # Accents that are yet to be read may still change the last characters.
# No token runs from a word on into a space, so a text that is cut there keeps its tokens.
_PASSAGE = re.compile(
    rf"(?s).{{0,{_LONGEST - 1}}}\S(?= )|.{{0,{_LONGEST - 1}}}\S(?=\n)|.{{1,{_LONGEST}}}"
)


class PlainText:
    """Text that is read afresh on each pass and never held in memory.

    `read_text` makes one. Iterating over it gives passages of up to 1,000 characters, which join
    into the text, and an empty string where a file ends.
    """

    def __init__(self, read: Callable[[], Iterator[str]], name: str) -> None:
        self._read, self._name = read, name

    def __iter__(self) -> Iterator[str]:
        return self._read()

    def __repr__(self) -> str:
        return f"<PlainText of {self._name}>"


def read_text(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], *, encoding: str | None = None
) -> PlainText:
    """Opens text files, plain or compressed, to train or score a language model on.

    Spaces and line breaks are kept. Every line break becomes LF, and accents are composed.

    Args:
        path: A file, or a list of them. Each is a document, which the end token follows.
        encoding: The encoding of files with no byte-order mark. The default is UTF-8.

    Raises:
        InputError: A file cannot be read, is not text, or is blank.
    """
    paths: Sequence[Any] = path if isinstance(path, list | tuple) else [path]
    if not (files := [File.find(each, encoding) for each in paths]):
        raise InputError("expected one or more paths of text files")
    for file in files:
        if not any(passage.strip() for passage in _passages(file)):
            raise InputError(f"{file} holds no text")

    def read() -> Iterator[str]:
        for file in files:
            yield from _passages(file)
            yield END

    return PlainText(read, ", ".join(map(str, files)))


def _passages(file: File) -> Iterator[str]:
    """They depend on the text alone, not on the chunks in which it arrives."""
    text = ""
    for chunk in _chunks(file):
        text, at = nfc(text + chunk), 0
        while len(text) - at > _LONGEST + _LOOK_AHEAD:
            yield (passage := _PASSAGE.match(text, at)[0])  # type: ignore[index]
            at += len(passage)
        text = text[at:]
    yield from _PASSAGE.findall(text)


def _chunks(file: File) -> Iterator[str]:
    line = 1
    with file.open() as stream, as_text(stream, file.encoding, None) as text:
        while chunk := text.read(1 << 16):
            if bad := re.search("[\0\ud800-\udfff]", chunk):  # UTF-16 with no mark has NULs.
                raise not_text(file.name, line + chunk.count("\n", 0, bad.start()), text.encoding)
            line += chunk.count("\n")
            yield chunk.replace(BOM, "")  # Files joined with `cat` have a mark at each seam.


def split(text: PlainText, offset: int) -> tuple[PlainText, PlainText]:
    """What comes before and after the start of the line, or else the word, at that character."""

    def halves() -> Iterator[tuple[bool, str]]:
        passed = 0
        for passage in text:
            if passed <= offset < passed + len(passage):
                head = passage[: offset - passed]
                cut = head.rfind("\n") + 1 or (head.rfind(" ") if " " in head else len(head))
                yield from [(False, head[:cut])] if cut else []
                yield True, passage[cut:]
            else:
                yield passed > offset, passage
            passed += len(passage)

    def half(is_second: bool) -> PlainText:
        return PlainText(lambda: (x for side, x in halves() if side == is_second), repr(text))

    return half(False), half(True)
