"""The step of a request that turns WAV files into one channel at the model's rate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_transformer.backend.tensors import Tensor, library_of
from keras_transformer.requests.rows import Ledger
from keras_transformer.requests.strings import Strings
from keras_transformer.speech.wav.encodings import ENCODINGS, Encoding
from keras_transformer.speech.wav.header import read_header
from keras_transformer.status import Status

_LOUDEST = 2.0**32  # Floats are meant to stay within 1, but some files keep an integer's scale.
_OPPOSITE = -0.5  # A correlation. That of two speakers, or of a voice and noise, is near 0.
_TRANSITION = 0.05  # The share of the band over which the low-pass falls to zero.


class Audio(NamedTuple):
    files: Tensor  # [batch]: the bytes of WAV files


def read_samples(audio: Audio, rate: int, most: int, strings: Strings, ledger: Ledger) -> Tensor:
    """`[batch, most]` samples at this `rate`, padded with silence. A long file loses its end."""
    xp, header = ledger.xp, read_header(audio.files, strings)
    ledger.skip(strings.sizes(audio.files) == 0)
    ledger.refuse(~header.readable, Status.BAD_AUDIO)
    ledger.refuse((header.count == 0) & header.incomplete, Status.AUDIO_INCOMPLETE)
    ledger.skip(header.count == 0)
    room = -(-xp.array(header.rate, "int64") * most // rate)
    count = xp.array(xp.minimum(xp.array(header.count, "int64"), room), "int32")
    ledger.note(header.incomplete, Status.AUDIO_INCOMPLETE)
    ledger.note((count < header.count) | header.too_large, Status.SOURCE_CUT)

    def of_file(data: Tensor, encoding: Tensor, channels: Tensor, own_rate: Tensor) -> Tensor:
        def decoded(known: Encoding) -> Tensor:
            return known.to_floats(strings.numbers(data, known.dtype))

        floats = _one_of(xp, encoding, [functools.partial(decoded, x) for x in ENCODINGS])
        mono = _mixed(xp.reshape(floats, [-1, channels]))
        ways = [lambda: resample(mono, own_rate, rate), lambda: mono]
        samples = _one_of(xp, own_rate == rate, ways)[:most]
        return xp.pad(samples, [[0, most - xp.shape(samples)[0]]])

    def if_wanted(values: Tensor, harmless: int) -> Tensor:
        return xp.where(ledger.wanted, values, harmless)

    sizes = if_wanted(count, 0) * header.stride
    data = strings.slice(audio.files, if_wanted(header.start, 0), sizes)
    columns = data, header.encoding, if_wanted(header.channels, 1), if_wanted(header.rate, rate)
    samples = strings.each(of_file, columns, most)
    ledger.refuse(~xp.all(xp.abs(samples) < _LOUDEST, axis=1), Status.BAD_AUDIO)  # NaN fails too.
    return samples


def _mixed(samples: Tensor) -> Tensor:
    """The mean of `[time, channels]`. One that would cancel the first loud one is inverted."""
    xp = library_of(samples)
    count = xp.array(xp.maximum(xp.shape(samples)[0], 1), "float32")
    waves = samples - xp.sum(samples, axis=0) / count
    levels = xp.sqrt(xp.sum(waves * waves, axis=0))
    lead = xp.argmax(xp.array(levels >= xp.max(levels) / 2, "int32"), axis=0)
    agreement = xp.sum(waves * xp.take(waves, lead, axis=1)[:, None], axis=0)
    is_opposite = agreement < _OPPOSITE * levels * xp.take(levels, lead, axis=0)
    return xp.mean(xp.where(is_opposite, -samples, samples), axis=1)


def resample(samples: Tensor, rate: Any, new_rate: int) -> Tensor:
    """Keeps the frequencies that both rates can hold, so nothing above them folds down.

    Padded to whole seconds, a signal has the same frequencies in its spectrum at any rate. So the
    spectrum need only be cut or lengthened, and a rate of 44,101 is as exact as one of 48,000.
    """
    xp = library_of(samples)
    own = ops.convert_to_numpy if xp is np else ops.convert_to_tensor
    count = xp.shape(samples)[0]
    seconds = (count // rate + 3) // 2 * 2  # Even, and with a pause before the signal repeats.
    spectrum = map(own, ops.rfft(xp.pad(samples, [[0, seconds * rate - count]])))

    kept = xp.minimum(rate, new_rate) * seconds // 2
    below_top = 1 - xp.array(xp.arange(kept), "float32") / xp.array(kept, "float32")
    gain = xp.sin(xp.minimum(below_top / _TRANSITION, 1.0) * (np.pi / 2)) ** 2
    gain *= new_rate / xp.array(rate, "float32")
    room = [[0, new_rate * seconds // 2 + 1 - kept]]
    resampled = own(ops.irfft(tuple(xp.pad(part[:kept] * gain, room) for part in spectrum)))
    length = -(-xp.array(count, "int64") * new_rate // xp.array(rate, "int64"))
    return resampled[: xp.array(length, "int32")]


def _one_of(xp: Any, index: Tensor, ways: Sequence[Callable[[], Tensor]]) -> Tensor:
    return ways[int(index)]() if xp is np else ops.switch(ops.cast(index, "int32"), ways)
