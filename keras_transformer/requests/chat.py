"""A conversation as a prompt. Only the markers between its messages can hold special tokens."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.errors import InputError, check_choice
from keras_transformer.requests.intake import STRINGS, PromptIntake, Spec
from keras_transformer.requests.reading import Arrays, Text, TextReader
from keras_transformer.requests.rows import Ids
from keras_transformer.requests.strings import MARK, Strings, as_strings, literal
from keras_transformer.status import Status
from keras_transformer.tokenizers.chat import ROLES, START, ChatFormat, Marker, role_pairs

_BLANKS = r"\t-\r\x1c-\x1f\x85\p{Z}"  # What Python's `strip`, and so a template's `trim`, removes.
_LACKING, _NOTHING = -1, 0  # As a marker's place in the table.


class Turns(NamedTuple):
    contents: Tensor  # [batch, messages] of UTF-8 bytes
    markers: Tensor  # [batch, messages + 1]: the place in the table of each that stands around them


class ChatIntake(PromptIntake):
    """A chat model's second way in. It reads `Turns`."""

    def __init__(self, replay: Any, tokenizer: Any, *others: Any) -> None:
        super().__init__(replay, tokenizer, *others)
        self.format: ChatFormat = getattr(tokenizer, "chat_format", None) or ChatFormat()
        markers = self.format.markers
        self._places = {roles: place for place, roles in enumerate(markers, _NOTHING + 1)}
        self._table_of_markers = [Marker(""), *markers.values()]
        if markers:  # The template alone says whether the start token comes first.
            start = tokenizer.pairs.spellings[tokenizer.start_id].decode(errors="replace")
            openings = (x.text for (before, _), x in markers.items() if before == START)
            self.adds_start &= all(text.startswith(start) for text in openings)

    def given(self, rows: Any, as_text: bool) -> Turns:
        """One conversation."""
        is_list = isinstance(rows, Iterable) and not isinstance(rows, str | bytes | Mapping)
        messages = list(rows) if is_list else []
        if not (messages and all(map(_is_message, messages))):
            raise InputError(
                "`messages` must be a list of dicts that hold a role and a string and no more, "
                f'as in [{{"role": "user", "content": "Hello"}}]. Received: {rows!r:.80}'
            )
        roles, contents = ([message[key] for message in messages] for key in ("role", "content"))
        for role in roles:
            check_choice("role", role, ROLES)
        self.format.check(roles, contents)
        return Turns(as_strings(contents)[None], self._markers(*roles)[None])

    def inputs(self, target: str | None = None, as_ids: bool = False) -> dict[str, Spec]:
        return {"system": STRINGS, "text": STRINGS}

    def received(self, inputs: Arrays, as_ids: bool = False) -> Turns:
        """A blank "system" is none, and so leaves the model its default."""
        xp, system = library_of(inputs["text"]), inputs["system"][:, None]
        without = np.array([_NOTHING, *self._markers("user")], "int32")
        markers = xp.where(system == b"", without, self._markers("system", "user"))
        return Turns(xp.concatenate([system, inputs["text"][:, None]], axis=1), markers)

    def _markers(self, *roles: str) -> np.ndarray:
        return np.array([self._places.get(pair, _LACKING) for pair in role_pairs(roles)], "int32")

    def _read(self, given: Turns, reader: TextReader, limit: int) -> tuple[Ids, Tensor]:
        """The whole prompt is tokenized at once, since a word may begin in a marker."""
        ledger, strings, xp = reader.ledger, reader.strings, reader.ledger.xp
        ledger.refuse(xp.any(given.markers == _LACKING, axis=1), Status.BAD_INPUT)
        places, before = xp.maximum(given.markers, _NOTHING), ledger.status
        texts, *flags = zip(*self._table_of_markers, strict=True)
        marked = [text.decode() for text in self._marked(as_strings(texts), Strings())]
        trims_before, trims_after = (xp.take(np.array(x), places, axis=0) for x in flags)

        prompt, cut = strings.take(marked, places[:, 0]), False
        for at in range(given.contents.shape[1]):
            text, is_long = reader.cleaned(Text(given.contents[:, at]), True, strips=False)
            text = _trimmed(text, trims_after[:, at], trims_before[:, at + 1], strings)
            text = self._marked(text, strings) if reader.special_tokens else text
            prompt, cut = prompt + text + strings.take(marked, places[:, at + 1]), is_long | cut
        ids = reader.encoded(prompt, self.tokenizer, slice(-limit - 1, None), before, "marked")
        reader.count(Text(prompt), ids)
        return ids, cut

    def _marked(self, texts: Tensor, strings: Strings) -> Tensor:
        """With a `MARK`, which no cleaned message holds, before each special token."""
        tokens = "|".join(map(literal, self.tokenizer.control_tokens))
        return strings.replace(texts, f"({tokens})", f"{MARK}\\1") if tokens else texts


def _is_message(message: Any) -> bool:
    """Anything else in it, such as a tool call, would be dropped."""
    if not isinstance(message, Mapping):
        return False
    keys = {key for key, value in message.items() if value is not None}
    return keys == {"role", "content"} and isinstance(message["content"], str)


def _trimmed(texts: Tensor, at_start: Tensor, at_end: Tensor, strings: Strings) -> Tensor:
    texts = strings.where(at_start, strings.replace(texts, f"^[{_BLANKS}]+", ""), texts)
    return strings.where(at_end, strings.replace(texts, f"(?s)^(.*[^{_BLANKS}])?.*", r"\1"), texts)
