"""The tokens with which Whisper's decoder is told what to do, and its choice of a language."""

import dataclasses
import functools

from keras_transformer.errors import InputError
from keras_transformer.requests.options import RequestOptions

DETECT = "auto"  # As a `language`, it undoes the model's own.
# The names that Whisper and transformers know, and that Unicode's own list spells otherwise.
_OTHER_NAMES = {
    **{"bengali": "bn", "castilian": "es", "flemish": "nl", "haitian": "ht", "javanese": "jw"},
    **{"letzeburgesch": "lb", "mandarin": "zh", "maori": "mi", "moldavian": "ro", "moldovan": "ro"},
    **{"myanmar": "my", "nynorsk": "nn", "panjabi": "pa", "pushto": "ps", "sinhalese": "si"},
    "valencian": "ca",
}


@functools.cache
def _language_code(language: str) -> str:
    """From "hi", "<|hi|>" or "Hindi"."""
    from babel import Locale

    name = language.lower().strip("<|>")
    codes = {name.lower(): code for code, name in Locale("en").languages.items()}
    return (codes | _OTHER_NAMES).get(name, name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechOptions(RequestOptions):
    language: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.language, str):
            object.__setattr__(self, "language", _language_code(self.language))


@dataclasses.dataclass(frozen=True)
class Instruction:
    """Ids between the start token and the output: a language's, a task's, and then the `rest`.

    They are forced as a prompt is, and so are neither scored, counted nor returned. Most models
    have none, and a Whisper that knows only English has only the `rest`.

    Attributes:
        languages, tasks: The id for each value of those options.
        blank_ids: Like the end token, these are banned until the output has its `min_length`.
    """

    languages: dict[str, int] = dataclasses.field(default_factory=dict)
    tasks: dict[str, int] = dataclasses.field(default_factory=dict)
    rest: tuple[int, ...] = ()
    blank_ids: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.rest) + (2 if self.languages else 0)

    def ids(self, options: SpeechOptions) -> tuple[int, ...]:
        """A language that is to be detected has the first language's id for now."""
        self.check(options)
        if not self.languages:
            return tuple(self.rest)
        language = self.languages.get(options.language or DETECT, min(self.languages.values()))
        return (language, self.tasks[options.task or "transcribe"], *self.rest)

    def check(self, options: SpeechOptions) -> None:
        known = {"language": [DETECT, *sorted(self.languages or ["en"])]}
        known["task"] = list(self.tasks or ["transcribe"])
        for name, values in known.items():
            if (value := getattr(options, name)) is None:
                continue
            if not self:
                raise InputError(f"`{name}` is only for a Whisper model. Received: {value!r}")
            if value not in values:
                listed = ", ".join(values)
                raise InputError(f"This model's `{name}` is one of {listed}. Received: {value!r}")

    def choices(self, options: SpeechOptions) -> tuple[int, ...]:
        """The languages' ids, if the model is to choose among them."""
        return tuple(self.languages.values()) if options.language in (None, DETECT) else ()
