"""The ways in which a WAV file stores a sample, and how each becomes a float between -1 and 1."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_transformer.backend.tensors import Tensor, library_of

_WHOLE, _FLOAT, _A_LAW, _MU_LAW = 1, 3, 6, 7


class Encoding(NamedTuple):
    tag: int  # Its number in the "fmt " chunk.
    width: int  # The bytes of a sample.
    dtype: str  # What those are read as.
    to_floats: Callable[[Tensor], Tensor]


def _scaled(bits: int, numbers: Tensor) -> Tensor:
    return library_of(numbers).array(numbers, "float32") / 2.0**bits


def _from_three_bytes(numbers: Tensor) -> Tensor:
    parts = library_of(numbers).reshape(_scaled(0, numbers), [-1, 3])
    signed = (parts[:, 2] + 128) % 256 - 128
    return (parts[:, 0] + parts[:, 1] * 2**8 + signed * 2**16) / 2.0**23


def _looked_up(levels: np.ndarray, codes: Tensor) -> Tensor:
    xp = library_of(codes)
    return xp.take(levels.astype("float32"), xp.array(codes, "int32"), axis=0)


def _telephone_levels() -> tuple[np.ndarray, np.ndarray]:
    """G.711's A-law and mu-law. Each is a sign, 3 bits of exponent and 4 of mantissa."""
    codes = np.arange(256)
    exponent, mantissa = np.divmod((codes ^ 0x55) % 128, 16)
    a_law = (16 * mantissa + 8 + 256 * (exponent > 0)) << np.maximum(exponent - 1, 0)
    exponent, mantissa = np.divmod((codes ^ 0xFF) % 128, 16)
    mu_law = ((8 * mantissa + 132) << exponent) - 132
    sign = np.where(codes < 128, -1, 1)
    return sign * a_law / 2**15, sign * mu_law / 2**15


_A_LAW_LEVELS, _MU_LAW_LEVELS = _telephone_levels()

ENCODINGS = (
    Encoding(_WHOLE, 1, "uint8", lambda numbers: _scaled(7, numbers) - 1),
    Encoding(_WHOLE, 2, "int16", functools.partial(_scaled, 15)),
    Encoding(_WHOLE, 3, "uint8", _from_three_bytes),
    Encoding(_WHOLE, 4, "int32", functools.partial(_scaled, 31)),
    Encoding(_FLOAT, 4, "float32", functools.partial(_scaled, 0)),
    Encoding(_FLOAT, 8, "float64", functools.partial(_scaled, 0)),
    Encoding(_A_LAW, 1, "uint8", functools.partial(_looked_up, _A_LAW_LEVELS)),
    Encoding(_MU_LAW, 1, "uint8", functools.partial(_looked_up, _MU_LAW_LEVELS)),
)
