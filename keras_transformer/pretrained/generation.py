"""A checkpoint's generation settings, in this package's terms."""

from typing import Any

from keras_transformer.errors import InputError
from keras_transformer.model.options import DecodingOptions
from keras_transformer.pretrained.checkpoint import Checkpoint, Settings

# Settings that would change the output and have no counterpart, with the value that turns each off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(["num_beam_groups", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "forced_decoder_ids", "force_words_ids"]),
    **dict.fromkeys(["sequence_bias", "exponential_decay_length_penalty", "stop_strings"]),
    **dict.fromkeys(["constraints", "watermarking_config"]),
}
_OFF_WHEN_SAMPLING = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
}
_STOP_RULES = {True: "when_full", False: "when_behind", "never": "proven"}


class Generation:
    """From generation_config.json, or from config.json in a checkpoint older than that file.

    Attributes:
        settings: That file's.
        end_ids: Every token that ends an output. The first is the model's `end_id`.
        target_start: The forced first token, if there is one.
    """

    handled: tuple[str, ...] = ()  # Settings that a family obeys in a way of its own.

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = self._config = checkpoint.config
        settings = self.settings = checkpoint.optional_settings("generation_config.json") or config
        settings.require(**{name: off for name, off in _OFF.items() if name not in self.handled})
        self.end_ids = self._tokens("eos_token_id")
        self.target_start: tuple[int, ...] = ()
        if "forced_bos_token_id" in settings:
            self.target_start = (self._token("forced_bos_token_id"),)
        elif settings.get("force_bos_token_to_be_generated"):
            self.target_start = (self._token("bos_token_id"),)

    @property
    def special_ids(self) -> dict[str, Any]:
        """The tokenizer's arguments."""
        pad_id, start_id = map(self._token, ("pad_token_id", "decoder_start_token_id"))
        if pad_id in self.end_ids[1:]:  # Padding is never written.
            raise self._file_of("eos_token_id").unsupported(
                "eos_token_id", "it holds the pad token"
            )
        return {"pad_id": pad_id, "start_id": start_id, "end_id": self.end_ids[0]}

    def options(self) -> DecodingOptions:
        """The model's defaults for decoding."""
        options = self._options()
        try:
            return DecodingOptions(**options)
        except InputError as error:
            raise InputError(f"{self.settings.file} is out of range here: {error}") from None

    def _options(self) -> dict[str, Any]:
        settings = self.settings
        positions = self._config.get("max_position_embeddings")
        return dict(
            beam_size=settings.get("num_beams", DecodingOptions.beam_size),
            length_penalty=settings.get("length_penalty", 1.0),
            length_formula="plain",
            stop_rule=_STOP_RULES.get(settings.get("early_stopping"), "when_behind"),
            max_length=self._max_length(positions),
            min_length=self._length("min") or DecodingOptions.min_length,
            max_source_length=positions or self._config.get("n_positions", 512),
            banned_tokens=_banned_tokens(settings, self.end_ids),
            end_tokens=self.end_ids[1:],
            no_repeat_ngram_size=settings.get("no_repeat_ngram_size") or None,
            repetition_penalty=settings.get("repetition_penalty", 1.0),
            repetition_formula="transformers",
            **_sampling(settings),
        )

    def _file_of(self, name: str) -> Settings:
        return self.settings if name in self.settings else self._config

    def _tokens(self, name: str) -> list[int]:
        given = self._file_of(name)[name]
        tokens = given if isinstance(given, list) else [given]
        if not (tokens and all(isinstance(token, int) for token in tokens)):
            raise self._file_of(name).unsupported(name, "it must be an id, or a list of ids")
        return list(dict.fromkeys(tokens))

    def _token(self, name: str) -> int:
        token, *others = self._tokens(name)
        if others:
            raise self._file_of(name).unsupported(name, "it must be a single token")
        return token

    def _length(self, bound: str) -> int:
        """Without the start token, which transformers counts; 0 if the checkpoint names none."""
        total = self.settings.get(f"{bound}_length", 0)
        return self.settings.get(f"{bound}_new_tokens", max(total - 1, 0))

    def _max_length(self, positions: int | None) -> int | None:
        length = self._length("max")
        if length and "forced_eos_token_id" in self.settings:
            if not set(self._tokens("forced_eos_token_id")) <= set(self.end_ids):
                raise self.settings.unsupported("forced_eos_token_id", "it must be an end token")
            # Stopping one short of a forced end gives the same text, and reports it as truncated.
            length -= 1
        return min(length, positions or length) or None


def _banned_tokens(settings: Settings, end_ids: list[int]) -> tuple[int, ...]:
    words = settings.get("bad_words_ids", [])
    if any(len(word) != 1 for word in words):
        raise settings.unsupported("bad_words_ids", "only single tokens can be banned")
    bad = {token for (token,) in words} - set(end_ids)  # transformers lets those through too.
    return tuple(sorted(bad.union(settings.get("suppress_tokens", []))))


def _sampling(settings: Settings) -> dict[str, Any]:
    if not settings.get("do_sample"):
        return {}
    settings.require(num_beams=1, **_OFF_WHEN_SAMPLING)
    return {
        "temperature": settings.get("temperature", 1.0),
        "top_k": settings.get("top_k", 50) or None,
        "top_p": settings.get("top_p"),
    }
