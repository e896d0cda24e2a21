"""The same model from keras-nlp's layers, trained by Keras's own `fit`, with no metrics."""

import functools
from typing import Any

import keras
import keras_hub
from keras import ops

from contestants.fitting import Fitter


class Trainer(Fitter):
    def __init__(self, job: dict[str, Any], xla: bool) -> None:
        recipe = job["recipe"]
        model = _model(job["config"], job["vocab_size"])
        rate = recipe["learning_rate"] / recipe["warmup_steps"]
        model.compile(
            keras.optimizers.Adam(rate, beta_2=0.98, epsilon=1e-9),
            functools.partial(_loss, smoothing=recipe["label_smoothing"]),
            jit_compile=xla,
        )
        super().__init__(model, job["batches"])


def _model(config: dict[str, Any], vocab_size: int) -> keras.Model:
    width = config["d_model"]
    table = keras_hub.layers.ReversibleEmbedding(
        vocab_size,
        width,
        mask_zero=True,
        embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
    )

    def stack(block_type: type, depth: int, ids: Any, *memory: Any) -> Any:
        x = keras.layers.Rescaling(width**0.5)(table(ids))
        x = keras.layers.Dropout(config["dropout"])(x + keras_hub.layers.SinePositionEncoding()(x))
        for _ in range(depth):
            x = _block(block_type, config, x, ids, *memory)
        return keras.layers.LayerNormalization(epsilon=1e-5)(x) if config["norm_first"] else x

    source, target = (keras.Input((None,), dtype="int32", name=n) for n in ("source", "target"))
    memory = stack(keras_hub.layers.TransformerEncoder, config["encoder_layers"], source)
    hidden = stack(
        keras_hub.layers.TransformerDecoder, config["decoder_layers"], target, memory, source
    )
    return keras.Model({"source": source, "target": target}, table(hidden, reverse=True))


def _block(block_type: type, config: dict[str, Any], x: Any, ids: Any, *memory: Any) -> Any:
    block = block_type(
        config["ff_dim"],
        config["num_heads"],
        config["dropout"],
        normalize_first=config["norm_first"],
    )
    if memory:
        x = block(x, memory[0], encoder_padding_mask=ops.not_equal(memory[1], 0))
    else:
        x = block(x, padding_mask=ops.not_equal(ids, 0))
    # Its one rate also drops attention weights, which our presets do not.
    for part in vars(block).values():
        if isinstance(part, keras.layers.MultiHeadAttention):
            part._dropout = 0.0
    return x


def _loss(labels: Any, logits: Any, smoothing: float) -> Any:
    """Keras's own loss smooths only one-hot labels, which would cost far more."""
    labels = ops.cast(labels, "int32")
    picked = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    own = ops.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    smoothed = picked + smoothing * (own - ops.mean(logits, axis=-1))
    real = ops.cast(ops.not_equal(labels, 0), "float32")
    return ops.sum(smoothed * real) / ops.sum(real)
