"""What each token adds to a text, learned by asking the tokenizer to decode it."""

import re
from typing import NamedTuple

from keras_transformer.errors import InputError
from keras_transformer.tokenizers.base import BaseTokenizer

_BYTE = re.compile(rb"<0x([0-9A-F]{2})>")


class Spellings(NamedTuple):
    """UTF-8 bytes, by id. Many tokenizers drop the space that a text would begin with."""

    first: list[bytes | None]  # None for a token after which the text has still not begun.
    later: list[bytes]


def plain_token(tokenizer: BaseTokenizer) -> int:
    """A token of letters or digits, which no cleaning of a text removes; a word's first, if any."""
    for pattern in (r"▁[^\W_]+", r"[^\W_]+"):
        for token in range(tokenizer.vocab_size):
            if (
                re.fullmatch(pattern, tokenizer.pieces([token])[0])
                and tokenizer.decode([[token]])[0]
            ):
                return token
    raise InputError("`stop` needs a tokenizer that has a token of letters or digits.")


def spellings_of(tokenizer: BaseTokenizer, size: int) -> Spellings:
    """For `size` ids, of which those beyond the tokenizer's add nothing."""
    plain, ids = plain_token(tokenizer), range(tokenizer.vocab_size)
    head, twice = tokenizer.decode([[plain], [plain, plain]])
    tail = twice.removeprefix(head)

    def as_bytes(token: int, text: str) -> bytes:
        """Part of a character decodes as U+FFFD, but its piece spells the bytes out."""
        if "\ufffd" not in text:
            return text.encode()
        piece = tokenizer.pieces([token])[0].replace("▁", " ").encode()
        piece = piece if text[0].isspace() else piece.lstrip()
        return _BYTE.sub(lambda byte: bytes.fromhex(byte[1].decode()), piece)

    first = [
        None if text in (head, "") else as_bytes(token, text.removesuffix(tail))
        for token, text in enumerate(tokenizer.decode([[token, plain] for token in ids]))
    ]
    later = [
        as_bytes(token, text.removeprefix(head).removesuffix(tail))
        for token, text in enumerate(tokenizer.decode([[plain, token, plain] for token in ids]))
    ]
    spare = size - len(ids)
    return Spellings(first + [None] * spare, later + [b""] * spare)
