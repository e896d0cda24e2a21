"""Label-smoothed cross-entropy, which on a small model is much of a training step's cost."""

from keras import ops

from keras_transformer.backend.tensors import NAME, Tensor


def portable(labels: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    """`[rows]` for `[rows, vocab]`. The smoothed mass is spread over the whole vocabulary."""
    picked = ops.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    expected = (1 - smoothing) * picked + smoothing * ops.mean(logits, axis=1)
    return ops.logsumexp(logits, axis=1) - expected


if NAME == "tensorflow":
    from keras_transformer.backend.tf.cross_entropy import tuned as _of_rows
else:
    _of_rows = portable


def cross_entropy(labels: Tensor, logits: Tensor, smoothing: float = 0.0) -> Tensor:
    """Per position, in float32."""
    rows = ops.cast(ops.reshape(logits, (-1, logits.shape[-1])), "float32")
    losses = _of_rows(ops.reshape(ops.cast(labels, "int32"), (-1,)), rows, smoothing)
    return ops.reshape(losses, ops.shape(logits)[:-1])
