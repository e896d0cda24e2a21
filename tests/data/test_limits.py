"""Input of any size is read in bounded memory, or refused with its file and line."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import tracemalloc
import zipfile
from functools import partial

import pytest

from keras_transformer.cli.translate import as_they_arrive
from keras_transformer.data.corpus.lines import LONGEST_LINE, CutLine, read_lines
from keras_transformer.data.corpus.pairs import read_pairs
from keras_transformer.errors import InputError

MEGABYTE = b"a" * 2**20


@contextlib.contextmanager
def within_megabytes(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("byte", [b"a", b"\0"])
def test_an_endless_line_is_refused(byte):
    stream = io.BytesIO(b"ok\nok\n" + byte * 2**23)
    with pytest.raises(InputError, match="in.txt, line 3 is longer than .* 1,048,576"):
        for _ in read_lines(stream, "in.txt"):
            pass


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, partial(lzma.compress, preset=1)]
)
@pytest.mark.parametrize("aligned", [False, True])
def test_a_compressed_gigabyte_without_a_line_break_is_refused(tmp_path, aligned, compress):
    path = tmp_path / "pairs.gz"
    path.write_bytes(compress(b"a\tb\n") + compress(MEGABYTE * 16) * 64)
    with within_megabytes(10), pytest.raises(InputError, match="pairs.gz, line 2 is longer"):
        read_pairs(path, path if aligned else None)


@pytest.mark.parametrize("ending", ["", "\n", "\r\r\n"])
@pytest.mark.parametrize("excess", [0, 1, 4, 100_000])
def test_the_limit_counts_the_characters_of_the_line_alone(ending, excess):
    data = ("\ufeff" + "é" * (LONGEST_LINE + excess) + ending).encode()
    [line] = read_lines(io.BytesIO(data), "in.txt", cut=True)
    assert line == "é" * LONGEST_LINE and isinstance(line, CutLine) == bool(excess)


def test_the_lines_after_a_cut_one_are_read():
    data = gzip.compress(b"x\n") + gzip.compress(MEGABYTE) * 50 + gzip.compress(b"\n\ny")
    with within_megabytes(10):
        lines = [line[:2] for line in read_lines(io.BytesIO(data), "in.txt", cut=True)]
    assert lines == ["x", "aa", "", "y"]


def test_a_batch_holds_few_long_lines():
    batches = list(as_they_arrive(itertools.repeat("a" * LONGEST_LINE, 40)))
    assert sum(map(len, batches)) == 40 and max(map(len, batches)) <= 5


def test_an_unclosed_quote_above_long_lines_is_refused(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_bytes(b'en,de\nx,"y\n' + (MEGABYTE[:500_000] + b",b\n") * 90)
    with within_megabytes(30), pytest.raises(InputError, match="pairs.csv, line 2: a quote is not"):
        list(read_pairs(path))
    assert next(iter(read_pairs(path, quoting=False))) == ("x", '"y')


@pytest.mark.parametrize("depth", [200, 100_000])
@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.txt"])
def test_deeply_nested_json_is_refused_with_its_line(tmp_path, name, depth):
    deep = '{"a": ' * depth + '"x"' + "}" * depth
    (tmp_path / name).write_text(f'{{"a": "x", "b": "y"}}\n\n{deep}\n')
    with pytest.raises(InputError, match="line 3: the record is nested more than 100 levels"):
        read_pairs(tmp_path / name)


@pytest.mark.parametrize(
    "row", ["a\t" * 20_000, json.dumps(dict.fromkeys(range(20_000), "a"))], ids=["tsv", "json"]
)
def test_countless_columns_are_refused(tmp_path, row):
    (tmp_path / "pairs").write_text(row)
    with pytest.raises(InputError, match="over 16,384 columns"):
        read_pairs(tmp_path / "pairs")


@pytest.mark.parametrize(
    ("start", "endless", "message"),
    [
        (b"<tmx><body><tu><tuv><seg>", MEGABYTE, "limit"),
        (b"<xliff>", b"<a b='cccccccccccccccccccccccccccccccccccccccccccccc'/>" * 20_000, "limit"),
        (b"<tmx><!--", MEGABYTE, "limit"),
        (b'msgid "a"\nmsgstr ""\n', b'"bbbbbbbbbbbbbbbbbbbbbb"\n' * 40_000, "limit of 64 MiB"),
    ],
    ids=["text", "elements", "comment", "po"],
)
def test_an_entry_without_an_end_is_refused(tmp_path, start, endless, message):
    (tmp_path / "pairs").write_bytes(gzip.compress(start) + gzip.compress(endless) * 1024)
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path / "pairs")


def test_a_workbook_that_inflates_beyond_reason_is_refused(tmp_path):
    pytest.importorskip("openpyxl")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", MEGABYTE * 20)
    with pytest.raises(InputError, match="inflates over 200 times"):
        read_pairs(tmp_path / "a.xlsx")
