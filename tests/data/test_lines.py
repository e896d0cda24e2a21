import bz2
import gzip
import io
import lzma
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_transformer.data.corpus.lines import read_lines
from keras_transformer.errors import InputError

LINES = ["Grüße", "", "猫 😀"]
TEXT = "Grüße\n\n猫 😀\n"
FORMS = {
    "clean": TEXT.encode(),
    "no final newline": TEXT.rstrip().encode(),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CRLF written in text mode on Windows": TEXT.replace("\n", "\r\r\n").encode(),
    "decomposed": TEXT.replace("ü", "u\u0308").encode(),
    "marked files joined": "\ufeffGrüße\n\n\ufeff猫 😀\n".encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "xz members": lzma.compress(TEXT.encode()[:3]) + lzma.compress(TEXT.encode()[3:]),
    "bzip2 members": bz2.compress(TEXT.encode()[:3]) + bz2.compress(TEXT.encode()[3:]),
    "gzip of UTF-16": gzip.compress(TEXT.encode("utf-16")),
    "gzip members": gzip.compress(TEXT.encode()[:3]) + gzip.compress(TEXT.encode()[3:]) + b"\0\0",
    **{
        f"marked {codec}": f"\ufeff{TEXT}".encode(codec)
        for codec in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
}


class Trickle(io.BytesIO):
    """A pipe that delivers a few bytes at a time."""

    def readinto(self, buffer):
        return super().readinto(memoryview(buffer)[:7])

    def seekable(self):
        return False


def read(data, encoding=None, stream=io.BytesIO):
    return list(read_lines(stream(data), "in.txt", encoding))


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_lines(form, stream):
    assert read(FORMS[form], stream=stream) == LINES


@pytest.mark.parametrize("character", "\u2028\u2029\x85\f\v\x1c\r")
def test_only_a_line_feed_ends_a_line(character):
    assert read(f"a{character}b\nc\n".encode()) == [f"a{character}b", "c"]


def test_carriage_returns_end_lines_in_a_file_with_no_line_feed_but_not_on_a_pipe():
    assert read(b"a\rb\r") == ["a", "b"]
    assert read(b"a\rb", stream=Trickle) == ["a\rb"]


@pytest.mark.parametrize(("data", "lines"), [(b"", []), (b"\xef\xbb\xbf", []), (b"\n\n", ["", ""])])
def test_blank_lines_count_and_an_empty_file_has_none(data, lines):
    assert read(data) == lines


@pytest.fixture(params=["gzip", "lzma", "bz2", "backports.zstd"])
def compress(request):
    return pytest.importorskip(request.param).compress


def test_a_later_stream_that_cannot_be_read_is_not_dropped_in_silence(compress):
    first, second = compress(b"one\n"), compress(b"two\n")
    assert read(first + second) == ["one", "two"]
    with pytest.raises(InputError, match="damaged"):
        read(first + b"X" + second[1:])


def test_what_inflates_to_many_chunks_is_read_whole(compress):
    assert read(compress(TEXT.encode() * 50_000)) == LINES * 50_000


@pytest.mark.parametrize(("data", "line"), [(b"\n", ""), (b"P\n", "P")])
def test_a_line_is_yielded_while_the_pipe_is_still_open(data, line):
    reader, writer = os.pipe()
    stream, pipe = os.fdopen(reader, "rb", buffering=0), os.fdopen(writer, "wb", buffering=0)
    with stream, ThreadPoolExecutor() as pool, pipe:
        pipe.write(data)
        assert pool.submit(lambda: next(read_lines(stream, "pipe"))).result(timeout=10) == line


@pytest.mark.parametrize("rest", [b"caf\xe9\nmore\n", b"caf\xc3"])
def test_a_bad_byte_is_located_after_the_earlier_lines_were_yielded(rest):
    lines = read_lines(io.BytesIO("é\n".encode() * 30_000 + rest), "in.txt")
    assert [next(lines) for _ in range(30_000)] == ["é"] * 30_000
    with pytest.raises(InputError, match="in.txt, line 30001: .*--encoding"):
        next(lines)


@pytest.mark.parametrize("codec", ["cp1252", "utf-16-le", "utf-16-be"])
def test_an_unmarked_encoding_must_be_named(codec):
    data = ("café\n" if codec == "cp1252" else "cafe\n").encode(codec)
    with pytest.raises(InputError, match="in.txt, line 1: .*--encoding"):
        read(data)
    assert read(data, codec) == [data.decode(codec).rstrip()]


def test_a_stray_nul_is_not_taken_for_utf16():
    assert read(b"a\nb\0c\n") == ["a", "b\0c"]


def test_a_byte_order_mark_overrides_the_named_encoding():
    assert read(TEXT.encode("utf-16"), "cp1252") == LINES


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(InputError, match=f"unknown encoding '{encoding}'"):
        read(b"a\n", encoding)


@pytest.mark.parametrize("ending", [b"", b"not the end"])
def test_a_truncated_or_damaged_file_is_refused(compress, ending):
    with pytest.raises(InputError, match="in.txt cannot be read .* truncated or damaged"):
        read(compress(TEXT.encode() * 99)[:-8] + ending)


def test_a_zip_archive_is_refused_by_name():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("spa.txt", TEXT)
    with pytest.raises(InputError, match="zip archive"):
        read(buffer.getvalue())
