"""How a chat model's conversations are written, as data: the text between one turn and the next."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_transformer.errors import InputError

ROLES = ("system", "user", "assistant")
START, ANSWER = "start", "answer"  # They stand for a role before the first turn and after the last.


class Marker(NamedTuple):
    text: str
    trims_before: bool = False  # Whether the message before it loses the blanks at its end,
    trims_after: bool = False  # and the one after it those at its start.


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """In ChatML, `markers["user", "answer"].text` is `"<|im_end|>\\n<|im_start|>assistant\\n"`.

    Attributes:
        markers: For each pair of roles that may follow each other. A default system message is
            part of the one from "start" to "user".
        takes_blanks: Whether they also hold around a blank message.
        refusal: Why there are none, if the model's template cannot be written so.
    """

    markers: dict[tuple[str, str], Marker] = dataclasses.field(default_factory=dict)
    takes_blanks: bool = True
    refusal: str = "it was not imported with a chat template"

    def check(self, roles: Sequence[str], contents: Sequence[str]) -> None:
        if not self.markers:
            raise InputError(
                f"This model cannot chat: {self.refusal}. Write the turns as its card shows them, "
                "and pass them to `translate` with `special_tokens=True`."
            )
        for at, (before, role) in enumerate(role_pairs(roles)):
            if (before, role) not in self.markers:
                where = "at the start" if before == START else f"after one from {before!r}"
                what = "an answer" if role == ANSWER else f"a message from {role!r}"
                raise InputError(
                    f"This model's chat template has no fixed way to write {what} {where} "
                    f"(index {at})."
                )
        if not (self.takes_blanks or all(content.strip() for content in contents)):
            raise InputError("This model's chat template has no fixed form for a blank message.")

    def get_config(self) -> dict[str, Any]:
        markers = [[*roles, *marker] for roles, marker in self.markers.items()]
        return {"markers": markers, "takes_blanks": self.takes_blanks, "refusal": self.refusal}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ChatFormat":
        markers = {(before, after): Marker(*rest) for before, after, *rest in config["markers"]}
        return cls(**{**config, "markers": markers})


def role_pairs(roles: Sequence[str]) -> list[tuple[str, str]]:
    """The keys of a conversation's markers, in order."""
    return list(itertools.pairwise([START, *roles, ANSWER]))
