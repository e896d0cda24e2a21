"""An `EncoderBlock` whose products and norms run on real tokens alone.

Only attention needs rows of one length. Heads have to be copied for it anyway, and that copy adds
the padding, as the copy back drops it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_transformer.backend.packed import padded_positions, stand_in
from keras_transformer.layers.attention import attend
from keras_transformer.layers.blocks import EncoderBlock
from keras_transformer.layers.blockwise import LONG, attend_by_length
from keras_transformer.layers.masks import Mask, along
from keras_transformer.serving.graph.prepared.blocks import Sublayer, sublayers
from keras_transformer.serving.graph.prepared.products import kernel_of

_UNUSUAL = ("rotary_base", "sliding_window", "attention_axes", "qk_norm", "use_gate")


def is_usual(block: EncoderBlock) -> bool:
    has_groups = block.num_key_value_heads not in (None, block.num_heads)
    return not (has_groups or any(getattr(block, name) for name in _UNUSUAL))


def on_real_tokens(block: EncoderBlock, longest: int, inputs: tf.Tensor, **given: Any) -> Any:
    """In place of the block's `call`. The padding at a row's end gets its last token's output."""
    real = given.get("inputs_mask") if given.get("mask") is None else given["mask"]
    asks_more = given.get("attention_mask") is not None or given.get("return_attention_scores")
    if real is None or asks_more or inputs.shape.rank != 3 or padded_positions() is None:
        return EncoderBlock.call(block, inputs, **given)
    tokens = _Tokens(tf.cast(real, tf.bool))
    x = tf.gather(tf.reshape(inputs, (-1, inputs.shape[2])), tokens.places)
    attention, network = sublayers(block)
    mix = functools.partial(
        _mixed, block.self_attention, tokens, given.get("attention_bias"), longest
    )
    x = _through(
        attention, x, lambda parts: [mix(at, len(parts), *x) for at, x in enumerate(parts)]
    )
    x = _through(network, x, lambda parts: [_hidden(block.feed_forward, *x) for x in parts])
    return tf.gather(x, tokens.rows)


def _through(sublayer: Sublayer, x: tf.Tensor, between: Callable[[list[Any]], Any]) -> tf.Tensor:
    """`between` goes from the entering projections' outputs to the last one's input, in parts."""
    rows, (last,) = sublayer.residual.enter(x), sublayer.others[0]
    entered = (stand_in(kernel_of(each)).in_parts(rows) for each in sublayer.entering)
    parts = between(list(zip(*entered, strict=True)))
    return sublayer.residual(x, stand_in(kernel_of(last)).of_parts(parts))


def _hidden(network: Any, inner: tf.Tensor, *gate: tf.Tensor) -> tf.Tensor:
    return network._activate(*gate) * inner if gate else network._activate(inner)


def _mixed(
    layer: Any, tokens: "_Tokens", bias: Any, longest: int, at: int, parts: int, *rows: tf.Tensor
) -> tf.Tensor:
    """Attention in that part of the heads, from the rows of its queries, keys and values."""
    count = layer.num_heads // parts
    queries, keys, values = (tokens.as_heads(x, count) for x in rows)
    scale = keys.shape[-1] ** -0.5 if layer.scale is None else layer.scale
    if bias is not None and parts > 1:
        bias = along(bias, tf.range(at * count, (at + 1) * count), axis=1)
    heads, mask = (queries * scale, keys, values), Mask(padding=tokens.real[:, None, None])
    if longest > LONG:
        return tokens.as_rows(
            attend_by_length(attend, heads, mask, bias, (0.0, None), False), count
        )
    return tokens.as_rows(attend(*heads, *mask.terms(None, None, bias))[0], count)


class _Tokens:
    """Each row's positions up to its last real one, and at least its first.

    Or all of them, unless the mask hides just the padding: a model that masks unknown words, say,
    may still read their outputs.

    Attributes:
        places: `[tokens]`, in the flattened batch.
        rows: `[batch, time]`, among the tokens.
    """

    def __init__(self, real: tf.Tensor) -> None:
        self.real, self._time = real, tf.shape(real)[1]
        ones = tf.cast(real, tf.int32)
        hides_more = tf.reduce_sum(1 - ones) != padded_positions()
        to_come = tf.cumsum(ones, axis=1, reverse=True)
        kept = tf.reshape((to_come > 0) | (tf.range(self._time) == 0) | hides_more, [-1])
        self.places = tf.cast(tf.where(kept)[:, 0], tf.int32)
        self.rows = tf.reshape(tf.cumsum(tf.cast(kept, tf.int32)) - 1, tf.shape(real))

    def as_heads(self, rows: tf.Tensor, count: int) -> tf.Tensor:
        """From `[tokens, count * dim]` to `[batch, count, time, dim]`."""
        cells = self.rows[:, None] * count + np.arange(count)[:, None]
        return tf.gather(tf.reshape(rows, (-1, rows.shape[1] // count)), cells)

    def as_rows(self, heads: tf.Tensor, count: int) -> tf.Tensor:
        dim, time = heads.shape[-1], self._time
        first = self.places // time * (count * time) + self.places % time
        by_token = tf.gather(tf.reshape(heads, (-1, dim)), first[:, None] + tf.range(count) * time)
        return tf.reshape(by_token, (-1, count * dim))
