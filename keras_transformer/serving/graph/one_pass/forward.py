"""Runs a model on rows of unequal lengths, so that no row's outputs depend on the others."""

import warnings
from typing import Any

import tensorflow as tf
from keras import ops

from keras_transformer.backend.packed import weights_read_once
from keras_transformer.backend.tf.loops import in_pieces
from keras_transformer.decoding.engine import at_once
from keras_transformer.errors import DecodingWarning
from keras_transformer.serving.graph.one_pass.calling import Outputs
from keras_transformer.serving.graph.one_pass.replies import blanked
from keras_transformer.serving.graph.one_pass.trial import Trial
from keras_transformer.tokenizers.tf.templates import Framed

_STRIDE = 16  # Rows are padded to a multiple of this. Any less, and pieces get too small.
_CLEAR_EFFECT = 0.1  # Of padding. Half precision stays below it.


class Forward:
    """Gives the outputs of those `names`.

    Attributes:
        least: A shorter row is padded to this.
        ignores_padding: If not, a row is padded no further, whatever its neighbours.
        shapes: Of a row of each output.
    """

    def __init__(self, trial: Trial, names: list[str]) -> None:
        effect, self.caller, self.most = trial.padding_effect(names), trial.caller, trial.most
        trained_at = min(trial.usual_width or 0, trial.most) if effect else 0
        self.least = max(trial.least, trained_at)
        self.ignores_padding = not effect and self.least < self.most
        self.shapes = {name: trial.shapes[name] for name in names}
        self.by_token = trial.by_token & {*names}
        if effect > _CLEAR_EFFECT and not trial.usual_width:
            warnings.warn(
                "Padding changes this model's outputs, so the export reads each text without any, "
                "as the model would read it alone. If it was trained on padded batches, let it "
                "mask the padding, or give its `Input` the length that it was trained at.",
                DecodingWarning,
                stacklevel=5,
            )

    def in_pieces(self, ids: Framed) -> Outputs:
        """A few rows at a time, which are padded to the same width."""
        with_weights = weights_read_once(self.caller.model)

        def on_piece(piece: Framed) -> Outputs:
            width = ops.max(self._widths(piece), initial=self.least)
            with with_weights(ops.sum(width - piece.lengths)):
                return self.whole(piece, width)

        return in_pieces(on_piece, ids, self._widths(ids), *at_once(1), only_equal=True)

    def _widths(self, ids: Framed) -> tf.Tensor:
        """What each row is padded to, whatever its neighbours."""
        stride = _STRIDE if self.ignores_padding else 1
        return tf.minimum(-(-tf.maximum(ids.lengths, self.least) // stride) * stride, self.most)

    def whole(self, ids: Framed, width: Any = None) -> Outputs:
        """All the rows as one batch."""
        fixed = self.most if self.least == self.most else None
        width = fixed or (ops.max(ids.lengths, initial=self.least) if width is None else width)
        outputs = self.caller(ids, width)
        return {name: self._at_full_size(name, outputs[name], ids.lengths) for name in self.shapes}

    def _at_full_size(self, name: str, output: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Always one shape: a server that splits a request has to join the answers again."""
        shape = self.shapes[name]
        if self.ignores_padding and name in self.by_token:  # How much padding there is varies.
            output = blanked(output, tf.sequence_mask(lengths, tf.shape(output)[1]))
        room = [[0, size - tf.shape(output)[axis]] for axis, size in enumerate(shape, 1)]
        return tf.ensure_shape(tf.pad(output, [[0, 0], *room]), [None, *shape])
