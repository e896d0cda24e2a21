"""The paper's learning-rate schedule."""

from typing import Any

import keras
from keras import ops

from keras_transformer.backend.tensors import Tensor
from keras_transformer.errors import check_positive
from keras_transformer.layers.base import register


@register
class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Rises linearly to a peak, then falls with the inverse square root of the step.

    Args:
        peak: The highest rate. The paper's is `(d_model * warmup_steps) ** -0.5`.
        warmup_steps: The update at which it is reached.
    """

    def __init__(self, peak: float, warmup_steps: int = 4000) -> None:
        check_positive(warmup_steps=warmup_steps)
        self.peak = peak
        self.warmup_steps = warmup_steps

    def __call__(self, step: Tensor) -> Tensor:
        # Keras counts updates from 0, and the paper from 1.
        progress = (ops.cast(step, "float32") + 1) / self.warmup_steps
        return self.peak * ops.minimum(progress, ops.rsqrt(progress))

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "warmup_steps": self.warmup_steps}
