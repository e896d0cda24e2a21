"""From sound to the frames that a speech model reads."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Shape, Tensor
from keras_transformer.errors import InputError, check_positive
from keras_transformer.layers.base import BaseLayer, register

_QUIETEST = 1e-10  # Silence has no logarithm.
_RANGE = 8.0  # Powers of ten that are kept below a recording's peak.
# Slaney's mel scale is linear up to the knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _LOG_PER_MEL = 1000.0, 15.0, np.log(6.4) / 27


@register
class LogMel(BaseLayer):
    """Whisper's front end: the loudness in each band of the mel scale, frame by frame.

    A `Seq2Seq` whose source goes through this layer reads WAV files, also in its export.

    Args:
        num_mels: The number of bands, which reach up to half the `sample_rate`.
        sample_rate: Samples in a second of the input.
        seconds: Every recording is padded with silence to this length. A longer one is an error.
        frame_length: Samples in a frame.
        frame_step: Samples from one frame to the next.

    Takes `[batch, samples]` between -1 and 1, and returns
    `[batch, seconds * sample_rate // frame_step, num_mels]`. There is no mask: a model learns
    that the padding is silence.
    """

    def __init__(
        self,
        num_mels: int = 80,
        *,
        sample_rate: int = 16_000,
        seconds: int = 30,
        frame_length: int = 400,
        frame_step: int = 160,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})  # Half precision cannot hold samples.
        check_positive(num_mels=num_mels, sample_rate=sample_rate, seconds=seconds)
        check_positive(frame_length=frame_length, frame_step=frame_step)
        self.num_mels = num_mels
        self.sample_rate = sample_rate
        self.seconds = seconds
        self.frame_length = frame_length
        self.frame_step = frame_step
        self.num_samples = seconds * sample_rate
        self.num_frames = self.num_samples // frame_step
        if not frame_step <= frame_length <= self.num_samples:
            raise InputError(
                f"`frame_length` must be from frame_step={frame_step} to the {self.num_samples} "
                f"samples of a recording. Received: {frame_length}"
            )

    def samples_in(self, frames: int) -> int:
        """How many samples there are up to the end of so many frames."""
        return self.num_samples if frames >= self.num_frames else frames * self.frame_step

    def build(self, samples_shape: Shape) -> None:
        self.compute_output_shape(samples_shape)

    def call(self, samples: Tensor) -> Tensor:
        self.compute_output_shape(samples.shape)
        silence = [[0, 0], [0, self.num_samples - ops.shape(samples)[1]]]
        samples = ops.pad(ops.cast(samples, "float32"), silence)
        samples = ops.reshape(samples, (-1, self.num_samples))
        real, imaginary = ops.stft(samples, self.frame_length, self.frame_step, self.frame_length)
        power = (ops.square(real) + ops.square(imaginary))[:, : self.num_frames]
        logs = ops.log10(ops.maximum(ops.matmul(power, self._filters()), _QUIETEST))
        logs = ops.maximum(logs, ops.max(logs, axis=(1, 2), keepdims=True) - _RANGE)
        return ops.cast(logs / 4 + 1, self.compute_dtype)  # Speech then lies about -1 to 1.

    def _filters(self) -> np.ndarray:
        """`[frequencies, num_mels]`: triangles of equal area, evenly spaced in mels."""
        hertz = np.fft.rfftfreq(self.frame_length, 1 / self.sample_rate)[:, None]
        edges = _to_hertz(np.linspace(0, _to_mels(self.sample_rate / 2), self.num_mels + 2))
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        return (np.maximum(triangles, 0) * 2 / (high - low)).astype("float32")

    def compute_mask(self, samples: Tensor, previous_mask: Tensor = None) -> None:
        return None

    def compute_output_spec(self, samples: Tensor) -> Tensor:
        return keras.KerasTensor(self.compute_output_shape(samples.shape), self.compute_dtype)

    def compute_output_shape(self, samples_shape: Shape) -> Shape:
        if len(samples_shape) != 2 or (samples_shape[1] or 0) > self.num_samples:
            raise InputError(
                f"'{self.name}' takes `[batch, samples]`, with at most {self.num_samples} samples "
                f"({self.seconds} s). Received shape: {tuple(samples_shape)}"
            )
        return samples_shape[0], self.num_frames, self.num_mels


def _to_mels(hertz: float) -> float:
    above = np.log(max(hertz / _KNEE_HERTZ, 1)) / _LOG_PER_MEL
    return min(hertz / _KNEE_HERTZ, 1) * _KNEE_MELS + above


def _to_hertz(mels: np.ndarray) -> np.ndarray:
    above = np.exp(np.maximum(mels - _KNEE_MELS, 0) * _LOG_PER_MEL)
    return np.minimum(mels / _KNEE_MELS, 1) * _KNEE_HERTZ * above
