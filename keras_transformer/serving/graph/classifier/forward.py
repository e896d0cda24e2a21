"""Runs a model on rows of unequal lengths, so that no row's outputs depend on the others."""

import dataclasses
import warnings

import keras
import tensorflow as tf
from keras import ops

from keras_transformer.backend import kernels
from keras_transformer.backend.packed import weights_in_use
from keras_transformer.backend.tf.loops import in_pieces
from keras_transformer.decoding.engine import at_once
from keras_transformer.errors import DecodingWarning
from keras_transformer.requests.rows import Ids
from keras_transformer.serving.graph.classifier.calling import Caller, Outputs
from keras_transformer.serving.graph.classifier.trial import Trial

_ROUNDING, _HALF_ROUNDING = 1e-4, 0.1  # Of `Trial.padding_effect`.


@dataclasses.dataclass(frozen=True)
class Forward:
    caller: Caller
    pad_id: int
    least: int  # A shorter row is padded to this.
    most: int
    ignores_padding: bool  # If not, a row is padded no further, whatever its neighbours.
    shapes: dict[str, tuple[int, ...]]  # Of a row of each output that is served.
    by_token: frozenset[str]

    @classmethod
    def of(cls, caller: Caller, pad_id: int, trial: Trial, names: list[str]) -> "Forward":
        effect, least = trial.padding_effect(names), trial.least
        if effect > _ROUNDING:
            least = min(max(least, trial.usual_width or 0), trial.most)
        if effect > _HALF_ROUNDING and not trial.usual_width:
            warnings.warn(
                "Padding changes this model's outputs, so the export reads each text without any, "
                "as the model would read it alone. If it was trained on padded batches, let it "
                "mask the padding, or give its `Input` the length that it was trained at.",
                DecodingWarning,
                stacklevel=5,
            )
        ignores = effect <= _ROUNDING and least < trial.most
        shapes = {name: trial.shapes[name] for name in names}
        return cls(caller, pad_id, least, trial.most, ignores, shapes, trial.by_token & {*names})

    def in_pieces(self, ids: Ids) -> Outputs:
        """A few rows of like length at a time; of equal length, if padding would change them."""
        # Read once, out here: pieces that touched variables would have to wait for each other.
        weights = [(weight, ops.copy(weight)) for weight in weights_in_use(self.caller.model)]

        def on_piece(piece: Ids) -> Outputs:
            with keras.StatelessScope(weights, initialize_variables=False), kernels.tuned("search"):
                return self.whole(piece)

        sizes = tf.maximum(ids.lengths, self.least)
        return in_pieces(on_piece, ids, sizes, *at_once(1), only_equal=not self.ignores_padding)

    def whole(self, ids: Ids) -> Outputs:
        """All the rows as one batch."""
        fixed = self.most if self.least == self.most else None
        padded = ids.padded(self.pad_id, fixed or ops.max(ids.lengths, initial=self.least))
        outputs = self.caller(tf.ensure_shape(padded, [None, fixed]), ids.lengths)
        return {name: self._at_full_size(name, outputs[name], ids.lengths) for name in self.shapes}

    def _at_full_size(self, name: str, output: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Always one shape: a server that splits a request has to join the answers again."""
        shape = self.shapes[name]
        if self.ignores_padding and name in self.by_token:  # How much padding there is varies.
            output = blanked(output, tf.sequence_mask(lengths, tf.shape(output)[1]))
        room = [[0, size - tf.shape(output)[axis]] for axis, size in enumerate(shape, 1)]
        return tf.ensure_shape(tf.pad(output, [[0, 0], *room]), [None, *shape])


def blanked(values: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    """Zero or "" wherever `kept`, which has the first axes of `values`, is false."""
    spare_axes = (None,) * (values.shape.rank - kept.shape.rank)
    return tf.where(kept[..., *spare_axes], values, tf.zeros([], values.dtype))
