"""How a language writes its numbers. A format is an example of it, such as "1.234,5"."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import regex

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import InputError
from keras_transformer.requests.strings import Strings, as_strings

Formats = tuple[str, ...]  # The source's and the target's; or none, to leave numbers as they are.

SPACES = " \u00a0\u202f"
_PARKED = "\x02"  # Stands for one separator while the other takes its place.
# Where a corpus fits several, the first one wins.
_GROUPED = ("1,234.5", "1.234,5", "1'234.5", "1’234.5")
_SPACED = tuple(f"1{space}234{point}5" for point in ",." for space in SPACES)
_FORMATS = (*_GROUPED, *_SPACED, "1234.5", "1234,5")
# One that opens with `spans.TIE` is a label, and fits no format.
_WRITTEN = regex.compile(rf"\x01?[0-9]+(?:[.,][0-9]+|['’{SPACES}][0-9]{{3}}(?![0-9]))*")


def as_formats(given: Any) -> Formats:
    formats = tuple(given) if isinstance(given, list | tuple) else (given,)
    if formats and not (len(formats) == 2 and all(one in _FORMATS for one in formats)):
        raise InputError(
            "`number_format` is 1234.5 as the source writes it and as the target does, such as "
            f"('1,234.5', '1.234,5'). Received: {given!r:.60}"
        )
    return formats


def group_marks(example: str) -> str:
    """What may stand between thousands. Writers use one kind of space for another."""
    mark = example[1:-5]
    return SPACES if mark.isspace() else mark


def converted(values: Tensor, formats: Formats, suffix: str, strings: Strings) -> Tensor:
    """With the target's separators in place of the source's. "12500" has none, and gets none.

    Only a number or a range in the source's format changes, so "1.2.3" and "3,4" stay in English.
    """
    if not formats:
        return values
    source, target = formats
    number = f"[$€£¥+]?{_number(source)}"
    applies = strings.finds(values, f"^{number}(?:-{number})?(?:{suffix})?$")
    swap = [(f"{_group(source)}([0-9])", f"{_PARKED}\\1"), (f"[{source[-2]}]", target[-2])]
    new = strings.replace_each(values, [*swap, (_PARKED, target[1:-5])])
    return strings.where(applies, new, values)


def _number(example: str, decimals: str = "[0-9]+") -> str:
    whole = f"[1-9][0-9]{{0,2}}(?:{_group(example)}[0-9]{{3}})+|[0-9]+"
    return f"(?:{whole})(?:[{example[-2]}](?:{decimals}))?"


def _group(example: str) -> str:
    return f"[{group_marks(example) or _PARKED}]"


def formats_of(pairs: Iterable[tuple[str, str]], so_far: Formats = ()) -> Formats:
    """Those that write the most of these pairs' numbers as their targets do."""
    shapes = collections.Counter(itertools.chain.from_iterable(map(_same_numbers, pairs)))
    sources, targets = (as_strings(shape[side] for shape in shapes) for side in (0, 1))
    counts, strings = np.array(list(shapes.values())), Strings()

    def read(example: str) -> int:
        """Three digits after a separator are more likely thousands than decimals."""
        return counts[strings.finds(sources, f"^{_number(example, '[0-9]{1,2}')}$")].sum()

    def written(formats: Formats) -> int:
        return counts[converted(sources, formats, "", strings) == targets].sum()

    source = max(_FORMATS, key=read)
    return max([so_far, (), *((source, target) for target in _FORMATS)], key=written)


def _same_numbers(pair: tuple[str, str]) -> Iterable[tuple[str, str]]:
    """The shapes of each number that has a separator in the source, and stands in the target."""
    source, target = ({regex.sub(r"\D", "", x): x for x in _WRITTEN.findall(y)} for y in pair)
    for digits, written in source.items():
        if written != digits and digits in target:
            one, other = (regex.sub(r"(?!^0)\d", "1", x) for x in (written, target[digits]))
            yield one, other.lstrip("\x01")
