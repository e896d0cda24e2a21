"""Makes a shortlist for a model, and tries it on some pairs."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.replay.inputs import pad_rows
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.errors import InputError
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.serving.graph.search.shortlisted import Lexicon, Shortlisted, as_a_product
from keras_transformer.translation.shortlist import Shortlist, learn_shortlist
from keras_transformer.translation.spans import NUMBERS, RESERVED

_TRIED_PAIRS, _TRIED_TOKENS = 48, 24
_LEAST_LISTED = 0.85  # Of the tokens that the model finds likeliest.
_REST_WEIGHTS = np.arange(0, 40, 0.02)


def shortlisted(model: Seq2Seq, options: DecodingOptions, pairs: Any, device: str) -> Shortlisted:
    _check_model(model, options)
    replay, intake = model.replay, model.intake
    tokenizers: Any = intake.source_tokenizer, intake.tokenizer
    own = intake.search_options(options)
    always = [*replay.ids, *own.banned_tokens, *own.end_tokens, *own.blank_ids]
    if options.protect_spans:  # No corpus shows the placeholders that the model must write.
        marks = [f"{n + 1}{sign}" for n in range(NUMBERS) for sign in RESERVED]
        always += tokenizers[1].encode([" ".join(f"{x}{x}" for x in marks)])[0]
    shortlist = learn_shortlist(pairs, tokenizers, replay.graph.vocab_size, always)
    return Shortlisted(replay, shortlist, _weight_of_the_rest(replay, shortlist), device)


def _check_model(model: Seq2Seq, options: DecodingOptions) -> None:
    intake, translator = model.intake, model.translator
    if not (
        intake.translates and translator.engine.trims_sources and model.replay.verdict.cacheable
    ):
        raise InputError(
            "A shortlist needs a model that translates from text to text, masks its padding and "
            "decodes with a cache."
        )
    is_told = intake.instruction.ids(options) or translator.assets.languages.tags_both_sides
    if is_told or getattr(intake.tokenizer, "target_start", ()) or options.stop:
        raise InputError("A shortlist cannot go with `stop`, or with tokens that open each output.")
    if not _ends_in_a_product(model.replay):
        raise InputError("A shortlist needs logits that come straight from a matrix product.")


def _ends_in_a_product(replay: Replay) -> bool:
    body, head = replay.without_head()
    if (width := body.graph.vocab_size) >= replay.graph.vocab_size:
        return False
    rows = np.random.default_rng(0).normal(size=(4, width)).astype("float32")
    own, (kernel, bias) = (
        np.asarray(head(tf.constant(rows[None]))[0], "float32"),
        as_a_product(replay),
    )
    return bool(np.abs(rows @ kernel + bias - own).max() <= 0.02 * np.abs(own).max())


def _weight_of_the_rest(replay: Replay, shortlist: Shortlist) -> float:
    """What to add to the mean of the logits that are not common, to stand for those left out.

    With it, the log-probabilities along some pairs are the model's own, on average.
    """
    log_probs, is_listed = _tried(replay, shortlist)
    share = np.take_along_axis(is_listed, log_probs.argmax(1)[:, None], axis=1).mean()
    if share < _LEAST_LISTED:
        raise InputError(
            f"A shortlist from these pairs holds only {share:.0%} of the tokens that the model "
            "would write. Give more of its training text, with the source's language first."
        )
    listed = (np.exp(log_probs) * is_listed).sum(1)
    rest = np.exp(log_probs[:, shortlist.prior >= 0].mean(1) + _REST_WEIGHTS[:, None])
    return float(_REST_WEIGHTS[np.abs(np.log(listed + rest).mean(1)).argmin()])


def _tried(replay: Replay, shortlist: Shortlist) -> tuple[np.ndarray, np.ndarray]:
    """For each token of some targets, `[tokens, vocab]`: the model's prediction, and the list."""
    sources, targets = zip(*shortlist.pairs[:_TRIED_PAIRS], strict=True)
    longest, pad_id = min(_TRIED_TOKENS, replay.max_target_length or 2**31), replay.source.pad_value
    source = pad_rows([row[: replay.source.max_length] for row in sources], pad_id, "int32")
    labels = pad_rows([row[:longest] for row in targets], replay.ids.pad_id, "int32")
    logits = replay.logits({"source": tf.constant(source)}, labels)
    is_listed = np.tile(shortlist.prior < 0, (len(source), 1))
    own = Lexicon.of(shortlist).own_tokens(source, pad_id, shortlist.own)
    np.put_along_axis(is_listed, own.numpy(), True, axis=1)
    real = labels != replay.ids.pad_id
    log_probs = tf.nn.log_softmax(tf.cast(logits, tf.float32)).numpy()
    return log_probs[real], is_listed[real.nonzero()[0]]
