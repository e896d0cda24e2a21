"""Which form a file has, and which reader takes it: as a file of pairs, or as one of two sides."""

import hashlib
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from keras_transformer.data.corpus import markup
from keras_transformer.data.corpus.columns import choose_columns, meaning
from keras_transformer.data.corpus.delimited import read_delimited
from keras_transformer.data.corpus.lines import marked_encoding
from keras_transformer.data.corpus.po import read_po
from keras_transformer.data.corpus.reader import Choices, File, Pair, Reader, Skip, sample
from keras_transformer.data.corpus.records import looks_like_json, read_json_lines, read_parquet
from keras_transformer.data.corpus.tables import read_workbook
from keras_transformer.data.corpus.xliff import read_xliff
from keras_transformer.errors import InputError

Side = Callable[[], markup.Segments]
READERS: dict[str, Callable[[File, Choices], Reader]] = {
    "tsv": read_delimited,
    "csv": read_delimited,
    "jsonl": read_json_lines,
    "parquet": read_parquet,
    "xlsx": read_workbook,
    "tmx": markup.read_tmx,
    "xliff": read_xliff,
    "po": read_po,
    "wmt": markup.read_wmt,
}

_SUFFIXES = {".tmx": "tmx", ".xlf": "xliff", ".xliff": "xliff", ".po": "po", ".pot": "po"}
_ROOTS = {"tmx": "tmx", "xliff": "xliff", "dataset": "wmt"}
_ROOTS |= dict.fromkeys(("srcset", "refset", "tstset", "mteval"), "sgml")
_FIRST_TAG = re.compile(r"(?>\s|<!--.*?-->|<[?!][^>]*>|]>)*+<(?:\w+:)?([\w.-]+)[\s>/]", re.DOTALL)
_FIRST_STATEMENT = re.compile(r'(?>\s|#[^\r\n]*)*+msg(?:id|ctxt) +"')
# What is taken for a corpus but is none, by its first bytes.
_UNREADABLE = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file; save it as xlsx or CSV",
    rb"\xde\x12\x04\x95|\x95\x04\x12\xde": "a compiled catalog; make a PO file of it with msgunfmt",
    rb".{257}ustar *\0": "a tar archive; unpack it",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    rb"SQLite format 3\0": "an SQLite database, as Trados's memories are; export it as TMX or CSV",
    rb"%PDF-\d": "a PDF document; give a file of sentences",
    rb"PK\x03\x04.{26}mimetype": "an OpenDocument file or a book; save it as xlsx or CSV",
}
# What an archive holds beside its corpus. OPUS's `.ids` and `.xml` say where each line came from.
_ASIDE = re.compile(
    r"(?:^|/)(?:[._]|readme|licen[sc]e|citation)|\.(?:ids|scores)$|/$", re.IGNORECASE
)


def form_of(file: File) -> str:
    """A key of `READERS` or else "zip", "sgml" or "text". TSV, CSV and JSON Lines are text."""
    head = file.head()
    for signature, advice in _UNREADABLE.items():
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{file} is {advice}")
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "xlsx" if "[Content_Types].xml" in _members(file) else "zip"
    text = re.sub("[\0\ufeff]", "", head.decode(marked_encoding(head) or "utf-8", "ignore"))
    root = tag[1].lower() if (tag := _FIRST_TAG.match(text)) else ""
    if root in _ROOTS and (root != "dataset" or "<doc" in text):
        return _ROOTS[root]
    if root and (file.suffix in (".xml", *_SUFFIXES) or re.match(r"<\?xml[^>]*>\s*\n", text)):
        raise InputError(f"{file} is XML with the root <{root}>, not TMX, XLIFF or a WMT test set")
    return "po" if _FIRST_STATEMENT.match(text) else _SUFFIXES.get(file.suffix, "text")


def open_pairs(file: File, choices: Choices) -> Reader:
    """The reader of one file that holds both sides."""
    form = choices.file_format
    if form is not None and form not in READERS:
        raise InputError(f"unknown format {form!r}; --file-format takes {', '.join(READERS)}")
    if not form or file.head().startswith(b"PK"):
        form = found if (found := form_of(file)) == "zip" else form or found
    if form == "zip":
        return _read_archive(file, choices)
    if form == "sgml":
        raise InputError(f"{file} is one side of a test set; give both, as --source and --target")
    if form in ("text", "tsv", "csv", "jsonl"):
        if not (first := sample(filter(str.strip, file.lines()))):
            raise InputError(f"{file} is empty; give a file with sentence pairs")
        if form == "text":
            is_json = file.suffix in (".jsonl", ".ndjson", ".json") or looks_like_json(first)
            form = "jsonl" if is_json else "tsv"
    return READERS[form](file, choices)


def open_aligned(source: File, target: File) -> Reader:
    """The reader of two files, of which line n of one translates line n of the other."""
    sides = open_side(source, "source"), open_side(target, "target")
    source_lines, source_end, source_ids = _measure(sides[0])
    target_lines, target_end, target_ids = _measure(sides[1])
    if source_lines != target_lines and source_end != target_end:
        raise InputError(
            f"{source} has {source_lines} lines but {target} has {target_lines}; "
            "aligned files need one line each for every pair"
        )
    if not (source_end or target_end):
        raise InputError(f"{source} and {target} are empty; give files with sentences")
    if source_ids and target_ids and source_ids != target_ids:
        raise InputError(f"{source} and {target} do not list the same documents and segments")
    return Reader(partial(_aligned_pairs, *sides), "", None)


def open_side(file: File, role: str) -> Side:
    """What reads the sources or the targets of a file. Plain lines have no ids."""
    form = form_of(file)
    if form == "zip" and len(members := _corpus_members(file)) == 1:
        return open_side(members[0], role)
    if form == "wmt":
        return partial(markup.wmt_segments, file, role)
    if form not in ("text", "sgml"):
        raise InputError(f"{file} is a {form.upper()} file, not lines of text; give it as --pairs")
    return partial(markup.sgml_segments if form == "sgml" else _lines, file)


def _lines(file: File) -> markup.Segments:
    return (("", line) for line in file.lines())


def _measure(read: Side) -> tuple[int, int, bytes]:
    """The number of lines, that of the last one that is not blank, and a digest of any ids."""
    count, end, ids = 0, 0, b""
    for count, (key, line) in enumerate(read(), 1):
        end = count if line.strip() else end
        ids = hashlib.sha256(ids + key.encode()).digest() if key else ids
    return count, end, ids


def _aligned_pairs(sources: Side, targets: Side, skip: Skip) -> Iterator[Pair]:
    # The longer file has only blank lines left when the shorter one ends.
    return ((a, b) for (_, a), (_, b) in zip(sources(), targets(), strict=False))


def _read_archive(file: File, choices: Choices) -> Reader:
    """One file of pairs or, as from OPUS, aligned files whose suffixes are their languages."""
    members = _corpus_members(file)
    if len(members) == 1:
        return open_pairs(members[0], choices)
    sides = [member for member in members if member.suffix != ".xml"]
    languages = [PurePosixPath(side.name).suffix[1:] for side in sides]
    stems = {side.name.rpartition(".")[0] for side in sides}
    # OPUS names both languages again before the suffix: Books.de-en.de
    if len(stems) != 1 or not all(meaning(code) or code in min(stems) for code in languages):
        listed = ", ".join(repr(member.member) for member in members[:10]) or "no corpus"
        raise InputError(f"{file} holds {listed}; unpack it, and give the files that you want")
    source, target = choose_columns(languages, [], choices, file)
    reader = open_aligned(sides[source], sides[target])
    return reader._replace(columns=(languages[source], languages[target]))


def _members(file: File) -> list[str]:
    with file.open("a zip archive", seeks=True) as stream, zipfile.ZipFile(stream) as archive:
        return archive.namelist()


def _corpus_members(file: File) -> list[File]:
    names = sorted(name for name in _members(file) if not _ASIDE.search(name))
    return [replace(file, name=f"{file}/{name}", member=name) for name in names]
