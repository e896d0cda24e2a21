"""Has a model use prepared weights, in whatever is traced within `weights_read_once`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_transformer.backend import kernels
from keras_transformer.backend.packed import StandIns, also_taking, offering, packed, stand_in
from keras_transformer.backend.tensors import nested_layers
from keras_transformer.layers.blocks import EncoderBlock
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.serving.graph.int8.matrix import Int8Matrix, Int8Product
from keras_transformer.serving.graph.prepared import encoder
from keras_transformer.serving.graph.prepared.blocks import (
    Block,
    PreparedBlock,
    can_prepare,
    sublayers,
)
from keras_transformer.serving.graph.prepared.loading import Prepared, reader
from keras_transformer.serving.graph.prepared.products import FloatProduct


class PreparedModel:
    """Make it where the weights are as they will be stored.

    Args:
        longest: The most positions that the encoder reads; None if their padding has an effect.
        one_thread: Whether the model will run on one thread of the CPU.

    Attributes:
        used: What has been read while tracing. The export must hold these, and makes no others.
    """

    def __init__(self, model: keras.Model, longest: int | None, one_thread: bool) -> None:
        prepared = functools.partial(Prepared, device="CPU:0" if one_thread else "")
        layers, self._longest = nested_layers(model), longest
        blocks = [PreparedBlock(x, side_by_side=not one_thread) for x in layers if can_prepare(x)]
        self._blocks = [(block, prepared(block.make)) for block in blocks]
        self._tables = [
            (table, *map(prepared, _forms_of(table, side_by_side=not one_thread)))
            for table in (x.embeddings for x in layers if _has_a_table(x))
        ]
        self._norms = list(filter(_is_a_plain_norm, layers))
        self.used: list[Prepared] = []

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        methods = [(norm, "call") for norm in self._norms]
        for block in (each.block for each, _ in self._blocks):
            methods += [(x.residual, "_normalize") for x in sublayers(block)]
            methods += [
                (block, "call"),
                (block, "start_decoding"),
                (block.feed_forward, "_activate"),
            ]
        with offering(self._stand_ins), contextlib.ExitStack() as stack:
            for layer, name in methods:
                stack.enter_context(_replaceable(layer, name))
            yield

    def _stand_ins(self) -> StandIns:
        """A layer's is a dict of functions, by the names of those that they replace."""
        read = reader(self.used)
        found: StandIns = {id(table): _Table(read, *forms) for table, *forms in self._tables}
        found |= {id(x): {"call": functools.partial(_layer_norm, x)} for x in self._norms}
        for each, prepared in self._blocks:
            own = {id(part): x for part, x in each.stand_ins(functools.partial(read, prepared))}
            found[id(each.block)] = self._methods(each.block, own)
            found |= dict.fromkeys(map(id, each.block.weights))  # None of them need be read.
        return found

    def _methods(self, block: Block, own: StandIns) -> dict[str, Any]:
        """Only the block itself sees its parts' stand-ins, each of which is wrong by itself."""

        def within(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def run(*args: Any, **kwargs: Any) -> Any:
                with also_taking(own):
                    return function(*args, **kwargs)

            return run

        def start_decoding(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            step, empty = within(type(block).start_decoding)(block, *args, **kwargs)
            return within(step), empty

        call = functools.partial(type(block).call, block)
        if self._longest and isinstance(block, EncoderBlock) and encoder.is_usual(block):
            call = functools.partial(encoder.on_real_tokens, block, self._longest)
        return {"call": within(call), "start_decoding": start_decoding}


@contextlib.contextmanager
def _replaceable(layer: keras.Layer, name: str) -> Iterator[None]:
    """Wherever the layer has a stand-in, that runs in place of this function of the layer's."""
    own, attributes = getattr(layer, name), vars(layer)
    before = {name: own} if name in attributes else {}

    @functools.wraps(own)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (stand_in(layer) or {name: own})[name](*args, **kwargs)

    attributes[name] = either
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _is_a_plain_norm(layer: keras.Layer) -> bool:
    is_keras = type(layer) is keras.layers.LayerNormalization and layer.built
    is_plain = is_keras and layer.axis == [-1] and layer.scale and not layer.rms_scaling
    return is_plain and layer.dtype_policy.name == "float32" and "call" not in vars(layer)


def _layer_norm(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    """In half the ops of Keras's own."""
    return kernels.layer_norm(tf.cast(inputs, tf.float32), layer.gamma, layer.beta, layer.epsilon)


def _has_a_table(layer: keras.Layer) -> bool:
    if not (isinstance(layer, TokenEmbedding | keras.layers.Embedding) and layer.built):
        return False
    is_ours = isinstance(layer, TokenEmbedding) and layer.dtype_policy.name == "float32"
    return is_ours or packed(layer.embeddings) is not None


def _forms_of(table: keras.Variable, side_by_side: bool) -> tuple[Callable[[], Any], ...]:
    """What makes it ready to be looked up, and to be multiplied by."""
    if isinstance(matrix := packed(table), Int8Matrix):
        return matrix.read, lambda: Int8Product.of([matrix], None)
    return (
        lambda: _Rows(tf.convert_to_tensor(table)),
        lambda: FloatProduct.of(tf.transpose(table), None, side_by_side),
    )


class _Rows(NamedTuple):
    table: tf.Tensor

    def take(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.table, ids)


class _Table(NamedTuple):
    """A `Packed`."""

    read: Callable[[Prepared], Any]
    rows: Prepared
    transposed: Prepared

    def product(self, bias: Any = None) -> Callable[[tf.Tensor], tf.Tensor]:
        return lambda rows: self.read(self.transposed)(rows)

    def take(self, ids: tf.Tensor) -> tf.Tensor:
        return self.read(self.rows).take(ids)
