"""WAV files, well made and not, written byte by byte."""

import struct

import numpy as np

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE


def tone(hertz, seconds=0.25, rate=16_000):
    """It fades in and out, so that all of it lies near that frequency."""
    time = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds) ** 2


def chunk(name, body, size=None):
    size = len(body) if size is None else size
    return name + struct.pack("<I", size) + body + b"\0" * (len(body) % 2)


def encoded(samples, tag, bits):
    if tag == FLOAT:
        return samples.astype(f"<f{bits // 8}").tobytes()
    whole = np.round(samples.ravel() * 2 ** (bits - 1)).astype("<i8") + 128 * (bits == 8)
    return whole.view("uint8").reshape(-1, 8)[:, : bits // 8].tobytes()


def wav(samples, rate=16_000, bits=16, tag=PCM, extensible=False, before=b"", after=b"", size=None):
    """`samples` is `[time]` or `[time, channels]`. `size` is what the header is to state."""
    channels = 1 if samples.ndim == 1 else samples.shape[1]
    stride = channels * bits // 8
    fields = EXTENSIBLE if extensible else tag, channels, rate, rate * stride, stride, bits
    form = struct.pack("<HHIIHH", *fields)
    if extensible:
        form += struct.pack("<HHIH", 22, bits, 0, tag) + bytes.fromhex(
            "000000001000800000aa00389b71"
        )
    data = chunk(b"data", encoded(samples, tag, bits), size)
    return chunk(b"RIFF", b"WAVE" + chunk(b"fmt ", form) + before + data + after)


def changed(file, at, form, value):
    new = struct.pack(form, value)
    return file[:at] + new + file[at + len(new) :]
