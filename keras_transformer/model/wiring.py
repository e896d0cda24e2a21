"""Checks that a user's graph, tokenizers and special ids fit together."""

from typing import Any

import keras
from keras import tree

from keras_transformer.decoding.replay.graph import producer
from keras_transformer.decoding.replay.inputs import first_embedding, table_size
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.errors import InputError
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.model.assets import TextAssets
from keras_transformer.text.tokenizers.keras_nlp import as_tokenizer

_DEFAULT_IDS = {"pad_id": 0, "start_id": 2, "end_id": 3}


def with_assets(outputs: Any, **given: Any) -> keras.KerasTensor:
    """The logits behind a `TextAssets` layer. An earlier one's settings hold unless replaced."""
    logits = _single_output(outputs)
    given = {name: value for name, value in given.items() if value is not None}
    earlier: dict[str, Any] = {}
    if isinstance((call := producer(logits)).operation, TextAssets):
        if not given:
            return logits
        names = (*_DEFAULT_IDS, "tokenizer", "source_tokenizer", "decoding")
        earlier = {name: getattr(call.operation, name) for name in names}
        logits = call.inputs[0]
    _refuse_probabilities(logits)
    for name in given.keys() & {"tokenizer", "source_tokenizer"}:
        given[name] = as_tokenizer(given[name])
    own = {name: getattr(given["tokenizer"], name) for name in _DEFAULT_IDS if "tokenizer" in given}
    return TextAssets(**{**_DEFAULT_IDS, **earlier, **own, **given})(logits)


def _single_output(outputs: Any) -> keras.KerasTensor:
    flat = tree.flatten(outputs)
    shapes = [getattr(tensor, "shape", tensor) for tensor in flat]
    symbolic = len(flat) == 1 and isinstance(flat[0], keras.KerasTensor)
    if not symbolic or len(shapes[0]) != 3 or shapes[0][-1] is None:
        raise InputError(
            f"The output must be one tensor of logits [batch, time, vocabulary]. Received: {shapes}"
        )
    return flat[0]


def _refuse_probabilities(logits: keras.KerasTensor) -> None:
    last = producer(logits).operation
    softmax = getattr(last, "activation", None) is keras.activations.softmax
    if softmax or type(last).__name__ == "Softmax":
        raise InputError(f"The output must be logits: take the softmax off '{last.name}'.")


def check_assets(assets: TextAssets, replay: Replay) -> None:
    graph = replay.graph
    for name in _DEFAULT_IDS:
        value, tokenizer = getattr(assets, name), assets.tokenizer
        if not 0 <= value < graph.vocab_size:
            raise InputError(f"{name}={value} is out of range for {graph.vocab_size} logits.")
        if tokenizer is not None and getattr(tokenizer, name) != value:
            raise InputError(f"{name}={value}, but the tokenizer's is {getattr(tokenizer, name)}.")
    if assets.pad_id == assets.end_id:
        raise InputError(f"pad_id and end_id must differ. Both are {assets.pad_id}.")
    if assets.tokenizer is not None and assets.tokenizer.vocab_size > graph.vocab_size:
        raise InputError(
            f"The tokenizer has {assets.tokenizer.vocab_size} entries, "
            f"but the model gives only {graph.vocab_size} logits."
        )
    _check_embedding(first_embedding(graph.target_calls), assets.tokenizer, assets.pad_id)
    source_tokenizer = assets.source_tokenizer or assets.tokenizer
    if replay.source.takes_ids and source_tokenizer is not None:
        _check_embedding(replay.source.embedding, source_tokenizer, source_tokenizer.pad_id)


def _check_embedding(embedding: Any, tokenizer: Any, pad_id: int) -> None:
    if embedding is None:
        return
    if tokenizer is not None and tokenizer.vocab_size > table_size(embedding):
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size} entries, but layer '{embedding.name}' "
            f"has only {table_size(embedding)}."
        )
    if isinstance(embedding, TokenEmbedding) and embedding.pad_id not in (None, pad_id):
        raise InputError(
            f"Layer '{embedding.name}' masks id {embedding.pad_id}, but the padding is id "
            f"{pad_id}. Give the layer and the model the same `pad_id`."
        )
