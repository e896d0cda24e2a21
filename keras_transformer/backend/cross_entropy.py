"""Label-smoothed cross-entropy, which on a small model is much of a training step's cost."""

from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor


def cross_entropy(labels: Tensor, logits: Tensor, smoothing: float = 0.0) -> Tensor:
    """Per position, in float32. The smoothed mass is spread over the whole vocabulary."""
    rows = ops.cast(ops.reshape(logits, (-1, logits.shape[-1])), "float32")
    compute = _tensorflow if NAME == "tensorflow" else portable
    losses = compute(ops.reshape(ops.cast(labels, "int32"), (-1,)), rows, smoothing)
    return ops.reshape(losses, ops.shape(logits)[:-1])


def portable(labels: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    picked = ops.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    expected = (1 - smoothing) * picked + smoothing * ops.mean(logits, axis=1)
    return ops.logsumexp(logits, axis=1) - expected


def _tensorflow(labels: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    """The same, with a gradient that reuses the softmax and builds no one-hot matrix."""
    import tensorflow as tf

    cells = tf.stack([tf.range(tf.shape(labels)[0]), labels], axis=1)

    @tf.custom_gradient
    def loss(logits: Tensor) -> tuple[Tensor, Tensor]:
        probs = tf.nn.softmax(logits)
        # Read off the likeliest token, whose probability cannot underflow.
        log_sum = tf.reduce_max(logits, 1) - tf.math.log(tf.reduce_max(probs, 1))
        expected = (1 - smoothing) * tf.gather_nd(logits, cells)
        if smoothing:
            expected += smoothing * tf.reduce_mean(logits, 1)

        def gradient(upstream: Tensor) -> Tensor:
            spread = (probs - smoothing / logits.shape[1]) * upstream[:, None]
            return tf.tensor_scatter_nd_sub(spread, cells, (1 - smoothing) * upstream)

        return log_sum - expected, gradient

    return loss(logits)
