"""What a model takes with it from the export that it was loaded from, and hands to the next one."""

import dataclasses
import hashlib
import json
import re
from typing import Any

import keras

_SETTINGS = ("signatures", "sampling", "n_best", "xla", "work_budget", "shortlist")

# `about` has no fixed form, so its entries are told apart by their words.
_CREDIT = re.compile(
    "data|corpus|corpora|credit|licen[cs]|attribution|author|copyright|source|citation|acknowledg"
    "|thanks|trained.on",
    re.I,
)
_LICENCE = re.compile(r"licen[cs]e|copyright|©|\bCC[ -]?(BY|0)", re.I)
_SCORE = re.compile(r"score|bleu|chrf|rouge|accuracy|perplexity|metric|(?<!g)loss", re.I)


@dataclasses.dataclass(frozen=True, eq=False)
class Heritage:
    """All but the decoding options, which become the model's own.

    Attributes:
        settings: The arguments of `export` that are no decoding options, such as `sampling`.
        about: The owner's facts from the card.
        weights: A digest of the weights that those facts describe. Comparing it shows any further
            training, whether by `train`, by `fit` or in a loop of the user's own.
    """

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    about: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights: str = ""

    @classmethod
    def of(cls, card: dict[str, Any], model: keras.Model) -> "Heritage":
        about = dict(card.get("about", {}))
        settings = {name: card[name] for name in _SETTINGS if name in card}
        settings |= {name: x for name, x in card.get("limits", {}).items() if name in _SETTINGS}
        if settings.get("n_best") == card["decoding"]["beam_size"]:  # It follows a new beam too.
            del settings["n_best"]
        return cls(settings, about, weights_digest(model) if about else "")

    @classmethod
    def joined(cls, members: list["Heritage"]) -> "Heritage":
        """An ensemble's: the first member's settings, and the credit of them all."""
        credits = [credit for member in members if (credit := credit_in(member.about))]
        are_alike = all(credit == credits[0] for credit in credits)
        return cls(members[0].settings, next(iter(credits), {}) if are_alike else {"data": credits})

    def __bool__(self) -> bool:
        return bool(self.settings or self.about)

    def about_for(self, model: keras.Model) -> dict[str, Any]:
        """All the facts while the weights are the export's, and after that the data's credit."""
        is_same = not self.about or weights_digest(model) == self.weights
        return self.about if is_same else credit_in(self.about)

    def to_json(self) -> str:
        """Keras would look for objects of its own in a dict, and `about` may hold anything."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Heritage":
        return cls(**json.loads(text))


def credit_in(facts: Any, is_credit: bool = False) -> Any:
    """The entries, at any depth, that name data, its makers or its terms; and never a score."""
    if isinstance(facts, dict):
        named = {name: x for name, x in facts.items() if not _SCORE.search(name)}
        kept = {k: credit_in(x, is_credit or bool(_CREDIT.search(k))) for k, x in named.items()}
        return {name: x for name, x in kept.items() if x}
    if isinstance(facts, list):
        return [kept for item in facts if (kept := credit_in(item, is_credit))]
    return facts if is_credit or _LICENCE.search(str(facts)) else None


def weights_digest(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(keras.ops.convert_to_numpy(weight).tobytes())
    return digest.hexdigest()
