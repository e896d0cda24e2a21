"""Search compiled by XLA, for a server that answers one sentence at a time.

XLA compiles anew for each shape, so a sentence is padded to one of a few lengths. Whatever fits
none of them, and every batch, takes the ordinary search, which is the faster one for those.
"""

from typing import Any

import tensorflow as tf

from keras_transformer.backend import kernels, loops
from keras_transformer.decoding.generator import Generator
from keras_transformer.decoding.options import DecodingOptions
from keras_transformer.decoding.replay.inputs import extents
from keras_transformer.decoding.search.task import Hypotheses

_LENGTHS = (16, 32, 64)


def compiled_lengths(generator: Generator) -> list[int]:
    """The source lengths that each cost one compilation."""
    return sorted({min(length, generator.source.max_length or length) for length in _LENGTHS})


def compiled_search(
    generator: Generator, request: dict[str, Any], options: DecodingOptions
) -> Hypotheses:
    """What `generator.search` gives."""
    lengths = compiled_lengths(generator)
    capacities = tf.constant([_capacity(generator, length, options) for length in lengths])
    source, pad_id = request["source"]["source"], generator.source.pad_value
    extent = tf.reduce_max(extents(source, pad_id))
    fits = (extent <= lengths) & (generator.steps_needed(request) <= capacities)

    def one_sentence() -> Hypotheses:
        bucket = tf.argmax(fits)
        room = [[0, 0], [0, tf.gather(lengths, bucket) - extent]]
        padded = {"source": tf.pad(source[:, :extent], room, constant_values=pad_id)}
        alone = tf.nest.map_structure(_one_row, {**request, "source": padded})
        found = _compiled(generator, options)(alone, capacities[bucket])
        return found._replace(tokens=found.tokens[:, :, : request["rows"]["max_length"][0]])

    applies = tf.equal(tf.shape(source)[0], 1) & tf.reduce_any(fits)
    return tf.cond(applies, one_sentence, lambda: generator.search(request, options))


def _compiled(generator: Generator, options: DecodingOptions) -> Any:
    def search(request: dict[str, Any], capacity: tf.Tensor) -> Hypotheses:
        with loops.tracing_for_xla(), kernels.tuned("xla"):
            return generator.search_whole(request, options, capacity, capacity)

    return tf.function(search, jit_compile=True, autograph=False)


def _capacity(generator: Generator, length: int, options: DecodingOptions) -> int:
    """The length cap of a source that fills its bucket."""
    with tf.init_scope():
        source = {"source": tf.fill([1, length], generator.source.pad_value + 1)}
        return int(generator.steps_needed(generator.request(source, None, tf.zeros(1), options)))


def _one_row(tensor: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tensor, [1, *tensor.shape[1:]])
