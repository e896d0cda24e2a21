"""Search compiled by XLA, for a server that answers one sentence at a time.

XLA compiles anew for each shape, so a sentence is padded to one of a few lengths. Whatever fits
none of them, and every batch, takes the ordinary search, which is the faster one for those.
"""

import numpy as np
import tensorflow as tf

from keras_transformer.backend import kernels, loops
from keras_transformer.decoding.engine import Engine, Job
from keras_transformer.decoding.replay.inputs import extents
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.loop import Outcome
from keras_transformer.decoding.search.task import SearchOptions

_LENGTHS = (16, 32, 64)


def compiled_lengths(replay: Replay) -> np.ndarray:
    """The source lengths that each cost one compilation."""
    return np.unique(np.minimum(_LENGTHS, replay.source.max_length or _LENGTHS)).astype("int32")


def compiled_search(
    engine: Engine, capacities: np.ndarray, job: Job, options: SearchOptions
) -> Outcome:
    """What `engine.search` gives. `capacities` are the length caps of the `compiled_lengths`."""
    lengths = compiled_lengths(engine.replay)
    # The compiled loop begins on an empty cache, so it takes a tokenizer's opening step by step.
    job = job._replace(rows={name: x for name, x in job.rows.items() if name != "read_length"})
    source, pad_id = job.source["source"], engine.replay.source.pad_value
    extent = tf.reduce_max(extents(source, pad_id))
    fits = (extent <= lengths) & (job.steps_needed <= capacities)

    @tf.function(jit_compile=True, autograph=False)
    def search(job: Job, capacity: tf.Tensor) -> Outcome:
        with loops.tracing_for_xla(), kernels.tuned("xla"):
            return engine.search_whole(job, options, capacity, capacity)

    def one_sentence() -> Outcome:
        bucket = tf.argmax(fits)
        room = [[0, 0], [0, tf.gather(lengths, bucket) - extent]]
        padded = {"source": tf.pad(source[:, :extent], room, constant_values=pad_id)}
        alone = tf.nest.map_structure(_one_row, Job(padded, job.rows))
        found, steps = search(alone, tf.gather(capacities, bucket))
        return Outcome(
            found._replace(tokens=found.tokens[:, :, : job.rows["stop_length"][0]]), steps
        )

    applies = tf.equal(tf.shape(source)[0], 1) & tf.reduce_any(fits)
    return tf.cond(applies, one_sentence, lambda: engine.search(job, options))


def _one_row(tensor: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tensor, [1, *tensor.shape[1:]])
