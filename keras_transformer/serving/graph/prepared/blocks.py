"""A block's weights, prepared; and what its layers use in place of their own."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_transformer.backend.packed import packed
from keras_transformer.backend.tensors import nested_layers
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.base import Dropout
from keras_transformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.projection import Projection
from keras_transformer.layers.residual import Residual, RMSNormalization
from keras_transformer.serving.graph.prepared.products import (
    Norm,
    joined,
    joint_products,
    kernel_of,
)

# Joining and folding make a copy of the kernels. A wider block would gain too little for that.
_WIDEST_TO_COPY = 512

_PARTS = (
    *(EncoderBlock, DecoderBlock, MultiHeadAttention, FeedForward, Projection),
    *(Residual, RMSNormalization, keras.layers.LayerNormalization, Dropout),
)

Block = EncoderBlock | DecoderBlock
Group = Sequence[Projection]  # They read the same rows.


class Sublayer(NamedTuple):
    residual: Residual
    entering: Group
    others: Sequence[Group]


def can_prepare(layer: keras.Layer) -> bool:
    """A subclass, or a part that was put in later, may use its weights in any way."""

    def is_plain(part: keras.Layer) -> bool:
        # int8 replaces a projection's `call`, which its block does not use.
        has_its_call = isinstance(part, Projection) or "call" not in vars(part)
        return type(part) in _PARTS and part.dtype_policy.name == "float32" and has_its_call

    return isinstance(layer, Block) and layer.built and all(map(is_plain, nested_layers(layer)))


def sublayers(block: Block) -> Iterator[Sublayer]:
    def of(layer: keras.Layer, *names: str) -> Group:
        return [getattr(layer, f"{x}_dense") for x in names if hasattr(layer, f"{x}_dense")]

    own, cross, network = block.self_attention, block.cross_attention, block.feed_forward
    entering = of(own, "query", "key", "value", "gate")
    yield Sublayer(block.self_attention_residual, entering, [of(own, "output")])
    if cross:
        others = [of(cross, "key", "value"), of(cross, "output")]
        yield Sublayer(block.cross_attention_residual, of(cross, "query", "gate"), others)
    yield Sublayer(
        block.feed_forward_residual, of(network, "inner", "gate"), [of(network, "output")]
    )


class PreparedBlock:
    """`make` gives a norm for each residual, and the products for each group of projections."""

    def __init__(self, block: Block, side_by_side: bool) -> None:
        self.block, self._side_by_side = block, side_by_side
        self._sublayers = list(sublayers(block))
        self._copies = block.feed_forward.output_dense.units <= _WIDEST_TO_COPY
        is_float = not any(packed(kernel_of(x.entering[0])) for x in self._sublayers)
        self._folds = self._copies and is_float and block.norm_first
        # Each group, with the residual whose `enter` gives its rows, if one does.
        self._groups: list[tuple[Group, Residual | None]] = [
            (part, residual if group is entering else None)
            for residual, entering, others in self._sublayers
            for group in (entering, *others)
            for part in ([group] if self._copies else [[x] for x in group])
        ]

    def make(self) -> tuple[list[Norm], list[Any]]:
        norms = [Norm() if self._folds else _norm_of(x.residual) for x in self._sublayers]
        return norms, [self._products(*each) for each in self._groups]

    def _products(self, group: Group, residual: Residual | None) -> list[Any]:
        before = _norm_of(residual) if residual and self._folds else Norm()
        is_even = not any(x % 2 for x in (self.block.num_heads, *(x.units for x in group)))
        by_columns = self._copies and residual is not None and is_even
        return joint_products(group, before, self._side_by_side, by_columns)

    def stand_ins(self, made: Callable[[], Any]) -> Iterator[tuple[Any, Any]]:
        """For its kernels and its parts, given a function that gives what `make` has made."""
        for at, (residual, *_) in enumerate(self._sublayers):
            rest = functools.partial(_pick, made, 0, at)
            yield residual, {"_normalize": functools.partial(_normalize, residual, rest)}
        if self.block.activation == "gelu":
            yield self.block.feed_forward, {"_activate": _gelu}
        for at, (group, _) in enumerate(self._groups):
            joint = _Joint(functools.partial(_pick, made, 1, at), [x.units for x in group])
            yield from ((kernel_of(x), Share(joint, place)) for place, x in enumerate(group))


def _pick(made: Callable[[], Any], kind: int, at: int) -> Any:
    return made()[kind][at]


def _norm_of(residual: Residual) -> Norm:
    norm = residual.norm
    own = [norm.scale] if isinstance(norm, RMSNormalization) else [norm.gamma, norm.beta]
    return Norm(*(tf.convert_to_tensor(x) for x in own if x is not None))


def _normalize(residual: Residual, rest: Callable[[], Norm], x: tf.Tensor) -> tf.Tensor:
    if not isinstance(residual.norm, RMSNormalization):
        x -= tf.reduce_mean(x, -1, keepdims=True)
    mean_square = tf.reduce_mean(tf.square(x), -1, keepdims=True)
    return rest()(x * tf.math.rsqrt(mean_square + residual.norm.epsilon))


def _gelu(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own takes `erfc`, which is slower."""
    return (tf.math.erf(x * 0.5**0.5) + 1.0) * 0.5 * x


class _Joint:
    """A group's products. They are traced once for the rows that its projections give in turn."""

    def __init__(self, products: Callable[[], list[Any]], widths: list[int]) -> None:
        self.products, self._widths = products, widths
        self._found: dict[Any, list[Sequence[tf.Tensor]]] = {}

    def __call__(self, rows: tf.Tensor) -> list[Sequence[tf.Tensor]]:
        """For each product, each projection's columns."""
        source = (rows.op.inputs[0] if rows.op.type == "Reshape" else rows).ref()
        if source not in self._found:
            parts = [product(rows) for product in self.products()]
            widths = [width // len(parts) for width in self._widths]
            self._found[source] = [tf.split(x, widths, 1) if widths[1:] else [x] for x in parts]
        return self._found[source]


class Share(NamedTuple):
    """One projection of a group, as a `Packed`. Its bias is in the product already."""

    joint: _Joint
    place: int

    def product(self, bias: Any = None) -> Callable[[tf.Tensor], tf.Tensor]:
        return lambda rows: joined(self.in_parts(rows))

    def in_parts(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """Its columns: all together, or in halves that can go on side by side."""
        return [columns[self.place] for columns in self.joint(rows)]

    def of_parts(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """For a projection that is alone in its group, from rows that come in such parts."""
        (product,) = self.joint.products()
        return product(*parts)
