"""Finds out, at the first step of `fit`, whether a model is being trained on its padding."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_transformer.backend.tensors import nested_layers
from keras_transformer.errors import DecodingWarning
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.padding_probe import padding_effect, random_ids, rounding_of

_TRIAL_ROWS, _TRIAL_LENGTH = 4, 8
_CAUSE = "Raw ops and layers such as Conv1D, Reshape and EinsumDense drop the mask."


class ReportLostMask(keras.callbacks.Callback):
    """Warns if the model masks its padding, and the padding reaches the loss all the same."""

    _checked = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._checked:
            return
        self._checked, model = True, self.model
        makers = [layer for layer in nested_layers(model) if _masked_value(layer) is not None]
        unmasked = [name for (name, _), term in model._terms.latest.items() if term.unmasked]
        if makers and unmasked:
            _warn(
                f"The mask of layer '{makers[0].name}' is lost on the way to the loss of "
                f"'{unmasked[0]}', so the padding counts in it. {_CAUSE} Keep the mask, or give "
                "the loss an `ignore_class`, or use `SequenceLoss`."
            )
        elif makers and _reads_padding(model, makers[0]):
            _warn(
                f"The mask of layer '{makers[0].name}' is lost on the way to attention or pooling, "
                f"so the outputs depend on the padding. {_CAUSE}"
            )


def _warn(message: str) -> None:
    warnings.warn(message, DecodingWarning, stacklevel=2)


def _masked_value(layer: keras.Layer) -> Any:
    """What the layer takes for padding, if it makes a mask."""
    if isinstance(layer, TokenEmbedding):
        return layer.pad_id
    if isinstance(layer, keras.layers.Masking):
        return layer.mask_value
    return 0 if getattr(layer, "mask_zero", False) else None


def _reads_padding(model: keras.Model, embedding: keras.Layer) -> bool:
    """Whether padding changes the outputs of a model that reads only ids."""
    tables = [weight for weight in embedding.weights if weight.name == "embeddings"]
    width = _length_of_ids(model)
    if not tables or width < 2:
        return False
    pad_id, length = _masked_value(embedding), width // 2
    ids = random_ids(np.random.default_rng(0), (_TRIAL_ROWS, length), tables[0].shape[0], pad_id)
    # A graph refuses any length but that of its `Input`, though its layers may take others.
    call = model.call if getattr(model, "inputs", None) else model

    def run(amount: int) -> Any:
        padded = np.pad(ids, [(0, 0), (0, amount)], constant_values=pad_id)
        with keras.StatelessScope():
            return call(ops.convert_to_tensor(padded), training=False)

    try:
        return bool(padding_effect(run, [width - length], rounding_of(model)))
    except Exception:  # A model may refuse made-up ids, and that must not end its training.
        return False


def _length_of_ids(model: keras.Model) -> int:
    """A length that the model takes, if its one input is `[batch, time]`; or else 0."""
    first_call = model.get_build_config() or {}  # All that a subclassed model knows of its input.
    shape: Any = getattr(model, "input_shape", None) or first_call.get("input_shape")
    is_ids = isinstance(shape, tuple | list) and len(shape) == 2 and not tree.is_nested(shape[1])
    return (shape[1] or _TRIAL_LENGTH) if is_ids else 0
