"""How far int8 moves a `Seq2Seq`'s predictions, when it is given the same tokens to go on from.

Whole answers say less: after one near tie, a search may end anywhere.
"""

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend import loops
from keras_transformer.backend.tensors import Tensor
from keras_transformer.decoding.replay.inputs import pad_rows
from keras_transformer.errors import ExportError
from keras_transformer.model.options import DecodingOptions
from keras_transformer.model.seq2seq import Seq2Seq
from keras_transformer.model.speech import read_wav
from keras_transformer.status import Status

Arrays = dict[str, np.ndarray]

_MOST_NATS = 0.25
_MOST_TOKENS = 32


def divergence(
    model: Seq2Seq, options: DecodingOptions, inputs: Arrays, answers: Arrays
) -> dict[str, float]:
    """Along the model's own answers to those inputs. Call it within `stored_weights`."""
    source, labels, real = _batch(model, options, inputs, answers)

    def logits(batch: tuple[dict[str, Tensor], Tensor]) -> Tensor:
        return model.replay.logits(*batch)

    with keras.device("cpu:0"):
        batch = tree.map_structure(ops.convert_to_tensor, (source, labels))
        with keras.StatelessScope(initialize_variables=False):  # The model's own weights.
            own = _log_probs(logits(batch))[real]
        rounded = _log_probs(loops.compile_inference(logits, model)(batch))[real]
    nats = float((np.exp(own) * (own - rounded)).sum(1).mean())
    if not nats <= _MOST_NATS:
        raise ExportError(
            f"In int8, the predictions diverge from the model's by {nats:.3g} nats a token, and "
            f"the limit is {_MOST_NATS}. Nothing was published. Export this model in float32."
        )
    return {"divergence": nats, "agreement": float(np.mean(own.argmax(1) == rounded.argmax(1)))}


def head_inputs(
    model: Seq2Seq, options: DecodingOptions, inputs: Arrays, answers: Arrays
) -> dict[int, np.ndarray]:
    """By the `id` of the layer that gives the logits, rows that it multiplies.

    They follow those answers, and then random tokens, so that there are always enough.
    """
    (source, labels, real), replay = _batch(model, options, inputs, answers), model.replay
    most = min(_MOST_TOKENS, replay.max_target_length or _MOST_TOKENS)
    tokens = np.random.default_rng(0).integers(replay.graph.vocab_size, size=(len(labels), most))
    tokens[:, : labels.shape[1]][real] = labels[real]
    with keras.device("cpu:0"):
        batch = tree.map_structure(ops.convert_to_tensor, (source, tokens.astype("int32")))
        hidden = ops.convert_to_numpy(ops.cast(replay.without_head()[0].logits(*batch), "float32"))
    return {
        id(x.operation): hidden.reshape(-1, hidden.shape[-1]) for x in replay.graph.head()[1][:1]
    }


def _batch(
    model: Seq2Seq, options: DecodingOptions, inputs: Arrays, answers: Arrays
) -> tuple[Arrays, np.ndarray, np.ndarray]:
    source, (labels, real) = _source(model, options, inputs), _labels(model, options, answers)
    rows = np.arange(len(labels))
    return {name: array[rows % len(array)] for name, array in source.items()}, labels, real


def _source(model: Seq2Seq, options: DecodingOptions, inputs: Arrays) -> Arrays:
    replay = model.replay
    if (front_end := replay.source.front_end) is not None:
        return {"source": read_wav(inputs["audio"][0], front_end.sample_rate)[None]}
    if not replay.source.takes_ids or model.source_tokenizer is None:
        return replay.sample
    texts = [text.decode() for text in inputs["text"]]
    ids = [ids for ids, _ in model.translator.source_ids(texts, options)]
    return {"source": pad_rows(ids, replay.source.pad_value, replay.source.inputs["source"].dtype)}


def _labels(
    model: Seq2Seq, options: DecodingOptions, answers: Arrays
) -> tuple[np.ndarray, np.ndarray]:
    """The ids of each answer, and where they are not padding."""
    if model.tokenizer is None:
        rows = [row[row != model.pad_id] for row in answers["tokens"]]
    else:
        texts = [text.decode(errors="replace") for text in answers["text"]]
        instruction = model.intake.instruction.ids(options)
        rows = [[*instruction, *ids, model.end_id] for ids in model.tokenizer.encode(texts)]
    most = min(_MOST_TOKENS, model.replay.max_target_length or _MOST_TOKENS)
    labels = pad_rows([row[:most] for row in rows], model.pad_id, "int32")
    return labels, (labels != model.pad_id) & (answers["status"] != Status.EMPTY)[:, None]


def _log_probs(logits: Tensor) -> np.ndarray:
    """Finite, even for a token that the model rules out."""
    return np.maximum(ops.convert_to_numpy(ops.log_softmax(ops.cast(logits, "float32"))), -1e4)
