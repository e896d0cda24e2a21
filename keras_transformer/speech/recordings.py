"""Recordings as a caller gives them, and what a WAV file may hold. Nothing here needs Keras."""

import io
import os
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from keras_transformer.errors import InputError, as_list

Recording: TypeAlias = str | os.PathLike | bytes  # A WAV file's path, or its bytes.

MOST_BYTES = 2**25  # What is read of a file. Thirty seconds of 24-bit stereo at 96 kHz take half.
MOST_CHANNELS = 32
RATES = (4_000, 192_000)  # The least and the most samples a second.


def are_recordings(given: Any) -> bool:
    """As against arrays of samples."""
    rows = given if isinstance(given, list | tuple) else [given]
    return all(isinstance(row, Recording | bytearray) for row in rows)


def recording_list(recordings: Iterable[Recording]) -> list[Recording]:
    rows = as_list(recordings, "recordings", what := "WAV files, each a path or its bytes")
    if not are_recordings(rows):
        raise InputError(f"`recordings` must be a list of {what}. Received: {recordings!r:.60}")
    return rows


def as_files(recordings: Iterable[Recording]) -> np.ndarray:
    """Each file's bytes."""
    return np.array(list(map(_bytes_of, recording_list(recordings))), object)


def _bytes_of(recording: Recording) -> bytes:
    if isinstance(recording, bytes | bytearray):
        return bytes(recording)
    with Path(recording).expanduser().open("rb") as file:
        return file.read(MOST_BYTES + 1)  # The one byte more shows that the file goes on.


def hum(rate: int) -> bytes:
    """A WAV file to try a model on: half a second of a low note and its overtones."""
    overtones, file = np.arange(1, 12)[:, None], io.BytesIO()
    waves = np.sin(2 * np.pi * 130 * overtones * np.arange(rate // 2) / rate) / overtones
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((4000 * waves.sum(axis=0)).astype("int16").tobytes())
    return file.getvalue()
