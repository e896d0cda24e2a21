"""A `Seq2Seq` as an export: which signatures it has, and the options that each searches with."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer.decoding.runner import Runner
from keras_transformer.errors import DataWarning, InputError, cause
from keras_transformer.layers.padding_probe import is_half
from keras_transformer.model.blueprint import write_blueprint
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.requests.limits import WORK_BUDGET
from keras_transformer.requests.strings import as_strings
from keras_transformer.serving.files import DEFAULT, LANGUAGES, SIGNATURES
from keras_transformer.serving.graph.search import signatures
from keras_transformer.serving.graph.search.compiled import CompiledSearch
from keras_transformer.serving.graph.search.divergence import divergence, head_inputs
from keras_transformer.serving.graph.search.shortlisting import shortlisted
from keras_transformer.serving.graph.strings import GraphStrings
from keras_transformer.serving.servable import TEXTS, Arrays, Servable
from keras_transformer.serving.warm_up import WarmUp
from keras_transformer.speech.intake import SoundIntake
from keras_transformer.speech.recordings import MOST_BYTES, hum
from keras_transformer.translation.languages import tag
from keras_transformer.translation.shortlist import Shortlist

_NO_SAMPLING = {"temperature": None, "top_k": None, "top_p": None}
# A model trained with label smoothing spreads a tenth of its probability over the whole vocabulary.
_USUAL_SAMPLING = {"top_k": 10}
_SMALL = 5_000_000  # Parameters.
_SHORT = 8  # Tokens to write in a warm-up, where a signature lets the request say.


class Search(Servable):
    """`given` holds arguments of `export`. Those of the export that the model came from fill in."""

    model: Seq2Seq

    def __init__(self, model: Seq2Seq, given: Mapping[str, Any]) -> None:
        translator, intake, given = model.translator, model.intake, dict(given)
        held = {"xla": False, "work_budget": WORK_BUDGET} | translator.assets.heritage.settings
        names, budget, xla = (
            given.pop(name, held.get(name)) for name in ("signatures", "work_budget", "xla")
        )
        pairs = given.pop("shortlist", None)
        sampling = _sampling(given.pop("sampling", {}), held.get("sampling"), model.decoding)
        asked, reads_text = translator.options(given), intake.source_tokenizer is not None
        default = asked.replace(n_best=1, max_source_length=translator.source_limit(asked))
        n_best = min(held.get("n_best", asked.beam_size), asked.beam_size)
        n_best = asked.n_best if "n_best" in given or asked.n_best > 1 else n_best
        self._options = dict.fromkeys(SIGNATURES, default)
        self._options["sample"] = _sampled(default, sampling)
        self._options["n_best"] = default.replace(n_best=n_best, **_NO_SAMPLING)
        self._options["with_options"] = self._options["n_best"]

        self.model, self.limits = model, translator.server_limits(default, budget)
        self._languages, tags = translator.assets.languages, translator.tags
        self._languages.require(vars(default), texts=())  # Clients may send a tag, if one will do.
        possible = {"tokens": reads_text, "chat": translator.can_chat, LANGUAGES: tags is not None}
        names = _names(names, possible)
        self._intakes = {x: translator.chatting.intake if x == "chat" else intake for x in names}
        self.inputs = {name: signatures.inputs_of(name, x) for name, x in self._intakes.items()}
        self.merges = reads_text  # A server fails the rows that it merges if their shapes differ.
        _ = model.replay.verdict  # The trial needs the model's own weights, and leaves a sample.
        self.longest_unpadded = (
            self.limits.source_tokens if translator.engine.trims_sources else None
        )
        self.by_chance = default.samples and default.seed is None
        self.near_ties = ("text", "tokens", "truncated", "status") if is_half(model) else ()
        strings = GraphStrings(intake.source_tokenizer, intake.tokenizer)
        self.modules = list(strings.graphs.values())
        self._own = translator.pipeline(self.limits)
        self._traced = dataclasses.replace(self._own, strings=strings)
        shared = signatures.SharedSearches(translator.engine, translator.engine.search)
        self._engines = dict.fromkeys(SIGNATURES, shared)
        self._compiled = CompiledSearch(model, default) if xla else None
        if self._compiled:
            shared = signatures.SharedSearches(translator.engine, self._compiled)
            self._engines |= {DEFAULT: shared, "tokens": shared}
        self._shortlist = None if pairs is None else self._take_shortlist(pairs)
        if "shortlist" in held and pairs is None:
            warnings.warn(
                "The export that this model came from had a shortlist, and the new one has none. "
                "For one, export with its pairs again.",
                DataWarning,
                stacklevel=3,
            )

    def _take_shortlist(self, pairs: Any) -> Shortlist:
        if self._compiled:
            raise InputError("The compiled search has no shortlist. Choose `xla` or `shortlist`.")
        device = "CPU:0" if self.takes_one_thread(int8=False) else ""
        engine = shortlisted(self.model, self._options[DEFAULT], pairs, device)
        self._own = dataclasses.replace(self._own, engine=Runner(engine))
        shared = signatures.SharedSearches(engine, engine.search_in_export)
        self._engines |= {DEFAULT: shared, "tokens": shared}
        self.modules.append(engine.modules)
        return engine.shortlist

    def answer(self, signature: str, inputs: Arrays) -> Arrays:
        intake, engine = self._intakes[signature], self._engines[signature]
        pipeline = dataclasses.replace(self._traced, intake=intake, engine=engine)
        pipeline = signatures.InStages(**vars(pipeline)) if intake.source_tokenizer else pipeline
        return signatures.serve(signature, inputs, pipeline, self._options[signature])

    def own_answer(self, inputs: Arrays) -> Arrays:
        return signatures.serve(DEFAULT, inputs, self._own, self._options[DEFAULT])

    def samples(self) -> Arrays:
        model, source = self.model, self._sample_source()
        count = len(next(iter(source.values())))
        ids = np.full((count, 1), model.end_id)
        blank = as_strings([""] * count) if model.tokenizer else np.full_like(ids, model.pad_id)
        source_ids = np.full_like(ids, (model.source_tokenizer or model).end_id)
        return {
            "source": source_ids,
            "prompt": source_ids,
            "length": np.ones(count),
            "prefix": blank,
            "system": blank,
            "from": blank,
            "to": blank,
            "target": as_strings(["A"] * count) if model.tokenizer else ids,
            "max_length": np.full(count, min(_SHORT, self.limits.output_tokens)),
            "length_penalty": np.full(count, self._options[DEFAULT].length_penalty),
            "seed": np.arange(count),
            **source,
        }

    def _sample_source(self) -> Arrays:
        model, source = self.model, self.model.replay.source
        if model.source_tokenizer is not None:
            is_open = self._languages.tags and not self._options[DEFAULT].to
            opening = f"{tag(self._languages.targets[0])} " if is_open else ""
            return {"text": as_strings([opening + text for text in TEXTS])}
        if source.front_end is not None:
            return {"audio": np.array([hum(source.front_end.sample_rate)], object)}
        prompts = {"prompt": np.array([[model.end_id], [model.pad_id]])}
        return source.cut(model.replay.sample, self.limits.source_tokens) or prompts

    def warm_up(self) -> list[WarmUp]:
        texts = self._compiled.sample_texts() if self._compiled else ()
        return super().warm_up() + [WarmUp(DEFAULT, {"text": as_strings([x])}) for x in texts]

    def card(self) -> dict[str, Any]:
        replay, default = self.model.replay, self._options[DEFAULT]
        card = {
            "xla": bool(self._compiled),
            "decoding": dataclasses.asdict(default),
            "n_best": self._options["n_best"].n_best,
            "sampling": {name: getattr(self._options["sample"], name) for name in _NO_SAMPLING},
            "architecture": {"vocab_size": replay.graph.vocab_size, **replay.ids._asdict()},
        }
        if self._shortlist:
            card["shortlist"] = self._shortlist.card()
        if self._languages:
            card["languages"] = self._languages.to_json()
        if isinstance(intake := self.model.intake, SoundIntake):
            window = intake.window_seconds(self.limits)
            card["audio"] = {
                "sample_rate": intake.front_end.sample_rate,
                "seconds": window * intake.most_windows(self.limits, default.beam_size),
                "window_seconds": window,
                "bytes": MOST_BYTES,
            }
        return card

    def write_model(self, folder: Path) -> list[np.ndarray]:
        try:
            return write_blueprint(self.model, folder)
        except (NotImplementedError, TypeError, ValueError) as error:
            warnings.warn(
                f"This export will not load back as a Keras model, since Keras cannot save the "
                f"model: {cause(error)}",
                stacklevel=5,
            )
            return []

    def takes_one_thread(self, int8: bool) -> bool:
        is_quick = int8 or self.model.count_params() <= _SMALL
        return is_quick and self.model.intake.source_tokenizer is not None

    def int8_samples(self) -> dict[int, np.ndarray]:
        return head_inputs(self.model, self._options[DEFAULT], self._sample_source(), self.expected)

    def int8_measures(self) -> dict[str, float]:
        return divergence(self.model, self._options[DEFAULT], self._sample_source(), self.expected)


def _names(asked: Sequence[str] | None, possible: dict[str, bool]) -> list[str]:
    offered = [name for name in SIGNATURES if possible.get(name, True)]
    if isinstance(asked, str) or set(asked or ()) - set(offered):
        raise InputError(f"`signatures` must be a list among {offered}. Received: {asked!r}")
    return [name for name in offered if asked is None or name in (DEFAULT, *asked)]


def _sampling(given: Mapping[str, Any], held: Any, earlier: DecodingOptions) -> dict[str, Any]:
    """The card's settings count only if they were chosen, and did not just follow its options."""
    if given and (given.keys() - _NO_SAMPLING.keys() or all(x is None for x in given.values())):
        raise InputError(f"`sampling` sets {list(_NO_SAMPLING)}. Received: {given!r}")
    if held is None or (usual := _sampled(earlier, {})).replace(**held) == usual:
        return dict(given)
    return {**held, **given} if given or any(held.values()) else {"temperature": 0}


def _sampled(default: DecodingOptions, sampling: dict[str, Any]) -> DecodingOptions:
    if sampling:
        return default.replace(**_NO_SAMPLING | sampling).spelled_out()
    return default if default.samples else default.replace(**_USUAL_SAMPLING)
