"""Words that no corpus holds: misspelled ones, and invented names."""

import random
import string
from collections.abc import Sequence

_KEYBOARD = "qwertyuiop asdfghjkl zxcvbnm"


def with_a_typo(word: str, rng: random.Random) -> str:
    """Two letters swapped, or one dropped, doubled, added or missed on the keyboard."""
    at = rng.randrange(len(word))
    before, letter, after = word[:at], word[at], word[at + 1 :]
    key = _KEYBOARD.find(letter)
    near = _KEYBOARD[max(key - 1, 0) : key + 2].replace(" ", "").replace(letter, "")
    near = near if rng.random() < 0.5 else string.ascii_lowercase
    wrong = rng.choice(near if key >= 0 and near else word)
    swapped = (
        before + after[0] + letter + after[1:] if after else before[:-1] + letter + before[-1:]
    )
    middles = ("", letter * 2, wrong, letter + wrong)
    return rng.choice([swapped, swapped, *(before + middle + after for middle in middles)])


def invented(known: Sequence[str], rng: random.Random) -> str:
    """A name, from parts of the `known` words, and now and then any letters."""
    parts: list[str] = []
    for _ in range(rng.choice((1, 2, 2, 3))):
        word = rng.choice(known)
        start = rng.randrange(len(word)) if parts else 0
        parts.append(word[start : start + rng.randint(2, 5)])
        if word.isascii() and rng.random() < 0.3:
            parts.insert(rng.randrange(len(parts) + 1), rng.choice(string.ascii_lowercase))
    return "".join(parts).capitalize()
