"""Translators' and corpora's own forms of file, and several files at once."""

import datetime
import gzip
import io
import json
import lzma
import pickle
import sys
import tarfile
import zipfile
from collections import Counter
from html import escape
from pathlib import Path

import numpy as np
import pytest

from keras_transformer.data.corpus import markup
from keras_transformer.data.corpus.pairs import column_names, descriptions, following, read_pairs
from keras_transformer.data.corpus.reader import File
from keras_transformer.errors import DataWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.errors.DataWarning")

PAIRS = [
    ("The lift is out.", "Der Aufzug ist außer Betrieb."),
    ("Salt & <pepper>", "Salz & <Pfeffer>"),
]
TURNED = [pair[::-1] for pair in PAIRS]
SOURCES, TARGETS = ("".join(f"{text}\n" for text in side) for side in zip(*PAIRS, strict=True))


def each(template, spell=escape):
    return "".join(template.format(*map(spell, pair), n=n) for n, pair in enumerate(PAIRS))


def tmx(body, prolog='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    return f'{prolog}\n<tmx version="1.4"><header srclang="en-GB"/><body>\n{body}</body></tmx>'


def tu(**texts):
    variants = (f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in texts.items())
    return f"<tu>{''.join(variants).replace('_', '-')}</tu>\n"


def xliff(body, languages='source-language="en" target-language="de"'):
    root = '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">'
    return f"{root}<file {languages}><body>\n{body}</body></file></xliff>"


def po(body, language="de", charset="UTF-8", more=""):
    header = f'"Language: {language}\\n"\n"Content-Type: text/plain; charset={charset}\\n"\n{more}'
    return (
        f'# A comment\n#, fuzzy\nmsgid ""\nmsgstr ""\n"PO-Revision-Date: soon\\n"\n{header}\n{body}'
    )


def sgml(root, side, document="d1"):
    segments = each(f'<seg id="{{n}}">{{{side}}}</seg>\n', str)
    return f'<{root} setid="s">\n<DOC docid="{document}">\n<p>\n{segments}</p>\n</DOC>\n</{root}>\n'


def wmt(*sides):
    texts = (
        f"<{tag} {attributes}><p>" + each(f'<seg id="{{n}}">{{{side}}}</seg>') + f"</p></{tag}>"
        for tag, attributes, side in sides
    )
    return f'<dataset id="t"><collection><doc id="d">{"".join(texts)}</doc></collection></dataset>'


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("train.en"))
    return buffer.getvalue()


def parquet(rows):
    arrow, buffer = pytest.importorskip("pyarrow"), io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(rows), buffer, 1)
    return buffer.getvalue()


def workbook(*sheets):
    book, buffer = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


MOMENT = np.datetime64(1, "ns")
TMX = tmx(each(tu(DE="{1}", en_GB="{0}")))
UNITS = each('<trans-unit id="{n}"><source>{0}</source><target>{1}</target></trans-unit>\n')
SEGMENTS = each('<unit id="{n}"><segment><source>{0}</source><target>{1}</target></segment></unit>')
MESSAGES = each('#: a.c:{n}\nmsgid ""\n"{0}"\nmsgstr "{1}"\n\n', str)
SRC, REF, HYP = ("src", 'lang="en"', 0), ("ref", 'lang="de"', 1), ("hyp", 'lang="de"', 0)
OPUS = {
    "README": "",
    "LICENSE": "",
    "B.de-en.xml": "",
    "B.de-en.de": TARGETS,
    "B.de-en.en": SOURCES,
}
FORMS = {
    "tmx": lambda: TMX,
    "tmx 1.1": lambda: TMX.replace("xml:lang", "lang"),
    "tmx in UTF-16": lambda: f'<?xml version="1.0" encoding="UTF-16"?>\n{TMX}'.encode("utf-16"),
    "tmx in Latin-1": lambda: f'<?xml version="1.0" encoding="latin1"?>\n{TMX}'.encode("latin1"),
    "tmx.gz": lambda: gzip.compress(TMX.encode()),
    "xliff 1.2": lambda: xliff(f"<group>{UNITS}</group>"),
    "xliff from a po file": lambda: xliff(
        UNITS.replace('id="', 'restype="x-gettext-domain-header" id="') + UNITS
    ),
    "xliff with one language": lambda: xliff(UNITS, 'source-language="en"'),
    "xliff 2": lambda: f'<xliff srcLang="en" trgLang="de"><file>{SEGMENTS}</file></xliff>',
    "po": lambda: po(f'#, fuzzy\n#~ msgid "a"\n#~ msgstr "b"\n\n{MESSAGES}msgid "c"\nmsgstr ""'),
    "po in Latin-1": lambda: po(MESSAGES, charset="ISO-8859-1").encode("latin1"),
    "po from Windows": lambda: po(MESSAGES).replace("\n", "\r\n").encode("utf-8-sig"),
    "wmt": lambda: wmt(SRC, REF, HYP),
    "tsv.xz": lambda: lzma.compress(("en\tde\n" + each("{0}\t{1}\n", str)).encode()),
    "one file in a zip": lambda: zipped({"_about.txt": "", "d/a.tmx": TMX, "__MACOSX/d/._a": ""}),
    "parquet": lambda: parquet([{"id": 1, "en": a, "de": b, "at": MOMENT} for a, b in PAIRS]),
    "nested parquet": lambda: parquet([{"translation": {"en": a, "de": b}} for a, b in PAIRS]),
    "xlsx": lambda: workbook(
        [["Signs"], [], [None, "English", "German"], *([7, *p] for p in PAIRS)]
    ),
}


@pytest.fixture
def write(tmp_path):
    def write(data, name="corpus"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_known_by_its_content_and_read_in_either_direction(write, form):
    path = write(FORMS[form]())
    corpus = read_pairs(path)
    assert list(corpus) == list(corpus) == list(pickle.loads(pickle.dumps(corpus))) == PAIRS
    assert list(read_pairs(path, columns=("de", "en"))) == TURNED
    with pytest.raises(InputError, match="'fr'"):
        read_pairs(path, columns=("fr", "it"))


@pytest.mark.parametrize("form", ["tmx", "xliff 2", "wmt", "parquet", "xlsx", "one file in a zip"])
def test_a_truncated_file_is_refused(write, form):
    with pytest.raises(InputError, match="corpus cannot be read as"):
        list(read_pairs(write(FORMS[form]()[:-9])))


def test_a_zip_from_opus_has_a_file_for_each_language(write):
    assert list(read_pairs(write(zipped(OPUS)))) == TURNED
    assert list(read_pairs(write(zipped(OPUS)), columns=("en", "de"))) == PAIRS


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (sgml("srcset", 0), sgml("refset", 1).replace("&", "&amp;").replace("</seg", "\n</seg")),
        (sgml("srcset", 0), TARGETS),
        (wmt(SRC), wmt(REF)),
        (wmt(SRC, REF), wmt(SRC, REF, HYP)),
        (zipped({"a.en": SOURCES}), TARGETS),
    ],
    ids=["sgml", "sgml and text", "xml apart", "xml together", "zip"],
)
def test_the_two_sides_of_a_test_set_are_aligned(write, source, target):
    assert list(read_pairs(write(source, "a"), write(target, "b"))) == PAIRS


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (sgml("refset", 1, "d2"), "do not list the same documents"),
        (sgml("refset", 1).replace("</seg>", "", 1), "line 4: each <seg> needs one </seg>"),
        (wmt(SRC), "has no <ref>"),
        (TMX, "is a TMX file, not lines of text; give it as --pairs"),
    ],
)
def test_a_side_that_would_not_line_up_is_refused(write, target, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write(sgml("srcset", 0), "a"), write(target, "b"))


def test_a_second_reference_is_pointed_out_and_can_be_chosen(write):
    path = write(wmt(SRC, REF, ("ref", 'lang="de" translator="B"', 0)))
    with pytest.warns(DataWarning, match="--columns en de:B"):
        assert list(read_pairs(path)) == PAIRS
    assert list(read_pairs(path, columns=("en", "de:B"))) == [(a, a) for a, _ in PAIRS]


def test_languages_are_looked_up_in_each_unit(write):
    body = tu(en="a", fr="b") * 1001 + tu(de_AT="x", en_US="y") + tu(en_GB="v", de="w")
    with pytest.warns(DataWarning, match=r"skipped 1001 rows \(lines 3, 4"):
        assert list(read_pairs(write(tmx(body)), columns=("en", "de"))) == [("y", "x"), ("v", "w")]


def test_formatting_is_dropped_and_placeholders_are_kept(write):
    source = "Press <bpt>&lt;b&gt;</bpt>Save<ept>&lt;/b&gt;</ept>,<ph>&lt;br/&gt;</ph><ph>%s</ph>"
    target = "<hi>Spei<!-- a note -->chern</hi><ph/>jetzt<ph/>."
    assert list(read_pairs(write(tmx(tu(en=source, de=target))))) == [
        ("Press Save,%s", "Speichern jetzt.")
    ]


@pytest.mark.parametrize(
    "text",
    [
        po(MESSAGES + '#, c-format, fuzzy\nmsgid "a"\nmsgstr "b"\n'),
        xliff(
            UNITS + '<trans-unit><source>a</source><target state="needs-review-translation">b'
            "</target></trans-unit><trans-unit><source>c</source><alt-trans><target>d</target>"
            '</alt-trans></trans-unit><group translate="no">' + UNITS + "</group>"
        ),
    ],
    ids=["po", "xliff"],
)
def test_a_draft_is_skipped_and_reported(write, text):
    with pytest.warns(DataWarning, match="skipped 1 row"):
        assert list(read_pairs(write(text))) == PAIRS


@pytest.mark.parametrize(
    ("rule", "count", "expected"),
    [
        ("n != 1", 2, [("file", "0"), ("files", "1")]),
        ("0", 1, [("file", "0")]),
        (
            "n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : n<=10 ? 3 : n<=99 ? 4 : 5",
            6,
            [("file", "1"), ("files", "3")],
        ),
    ],
)
def test_plural_forms_follow_the_languages_rule(write, rule, count, expected):
    forms = "".join(f'msgstr[{n}] "{n}"\n' for n in range(count))
    more = f'"Plural-Forms: nplurals={count}; plural={rule};\\n"\n'
    text = po(f'msgctxt "disk"\nmsgid "file"\nmsgid_plural "files"\n{forms}', more=more)
    assert list(read_pairs(write(text))) == expected


@pytest.mark.parametrize(
    ("header", "unit"),
    [("en-US", ""), ("EN", ""), ("*all*", "en"), ("es", "en-GB"), ("", "en_US"), ("en", "*all*")],
)
def test_tmx_starts_from_the_language_that_its_unit_or_header_names(write, header, unit):
    body = tu(es="El perro corre.", en="The dog runs.").replace("<tu>", f'<tu srclang="{unit}">')
    text = tmx(body).replace('header srclang="en-GB"', f'header srclang="{header}"')
    assert list(read_pairs(write(text))) == [("The dog runs.", "El perro corre.")]


def test_a_half_done_xliff_file_gives_only_what_is_finished():
    with pytest.warns(DataWarning, match=r"skipped 1 row \(line 6\)"):
        pairs = list(read_pairs(Path(__file__).with_name("half-done.xlf")))
    assert pairs == [
        ("The dog runs.", "El perro corre."),
        ("Hello {{ name }}!", "¡Hola {{ name }}!"),
    ]


@pytest.mark.parametrize(
    "mark", ["fuzzy-match", "mt-suggestion", "tm-suggestion", "rejected-length"]
)
def test_a_suggestion_is_a_pair_only_once_it_is_approved(write, mark):
    def suggested(state):
        return UNITS.replace("<target>", f'<target state="{state}" state-qualifier="{mark}">')

    with pytest.warns(DataWarning, match="skipped 2 rows"):
        assert list(read_pairs(write(xliff(suggested("translated") + suggested("final"))))) == PAIRS


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ('<ph id="0" equiv="INTERPOLATION" disp="{{ n }}"/>', "{{ n }}"),
        ('<ph id="0" dataRef="d"/>', "%s"),
        ('<ph id="0" equiv="%d"/>', "%d"),
        ('<ph id="0" equiv="INTERPOLATION"/>', "{1}"),
        ('<ph id="0" type="fmt"/>', ""),
    ],
)
def test_xliff_2_has_the_same_placeholder_on_both_sides(write, code, text):
    data = '<originalData><data id="d">%s</data></originalData>'
    sides = f'<source>Hi {code}!</source><target>Hallo <ph id="0"/>!</target>'
    path = write(f"<xliff><file><unit>{data}<segment>{sides}</segment></unit></file></xliff>")
    assert list(read_pairs(path)) == [(f"Hi {text}!", f"Hallo {text}!")]


@pytest.mark.parametrize(
    ("charset", "spelled", "text"),
    [
        ("UTF-8", r"caf\303\251 caf\xc3\xa9", "café café"),
        ("UTF-8", 'caf\\303"\n"\\251', "café"),
        ("ISO-8859-1", r"caf\351", "café"),
        ("UTF-8", r"C:\\303\\new\42\a\t\"", 'C:\\303\\new"\a\t"'),
        ("UTF-8", "a\u2028b\x85c", "a\u2028b\x85c"),
    ],
)
def test_pos_escapes_are_read_as_gettext_reads_them(write, charset, spelled, text):
    body = f'#no space\n#:a.c\nmsgid "{spelled}"\nmsgstr "{spelled}"\n#~| msgid "old"'
    assert list(read_pairs(write(po(body, charset=charset)))) == [(text, text)]


def test_a_workbooks_cells_are_read_as_text_and_other_sheets_are_reported(write):
    rows = [["en", "de"], [42, "#N/A"], [datetime.time(9, 30), "a_x000D_\nb"], ["alone"]]
    with pytest.warns(DataWarning, match="sheet 'Sheet2' is read, not 'Sheet1', 'Sheet3'"):
        corpus = read_pairs(write(workbook([["Notes"]], rows, PAIRS)))
    assert list(corpus) == [("42", ""), ("09:30:00", "a\r\nb"), ("alone", "")]


def test_xml_reads_no_other_file(write):
    other = write('<!ENTITY word "leaked">', "other.dtd").as_uri()
    for doctype in (f'SYSTEM "{other}"', f'[<!ENTITY word SYSTEM "{other}">]'):
        with pytest.raises(InputError, match="cannot be read as XML .*'word'"):
            list(read_pairs(write(tmx(tu(en="a", de="&word;"), f"<!DOCTYPE tmx {doctype}>"))))


def test_entities_expand_only_within_bounds(write):
    levels = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    prolog = f'<!DOCTYPE tmx [<!ENTITY e0 "ha">{levels}]>'
    assert list(read_pairs(write(tmx(tu(en="a", de="&e1;"), prolog)))) == [("a", "ha" * 10)]
    with pytest.raises(InputError, match="cannot be read as XML .*amplification"):
        list(read_pairs(write(tmx(tu(en="a", de="&e9;"), prolog))))


def test_xml_is_not_held_in_memory(write):
    file = File.find(write(xliff(f"<group>{UNITS}</group>" * 5000)))
    *_, last = markup.elements(file, "trans-unit")
    assert len(list(last.getroottree().iter())) < 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tmx(tu(en="a", de="b", fr="c")), "'en', 'de', 'fr'; choose them with --columns"),
        (tmx(""), "has no entry with a translation"),
        (po('msgid "a"\nmsgstr ""\n'), "has no entry with a translation"),
        (po('msgid "a"\nmsgstr "b'), "line 10 is not valid PO"),
        (po('msgid "a"\n\nmsgid "b"\nmsgstr "c"'), r"cannot be read as PO .*line 11"),
        (po(MESSAGES, charset="klingon"), "unknown charset 'klingon'"),
        (sgml("srcset", 0), "one side of a test set"),
        ('<?xml version="1.0"?>\n<resources>a,b</resources>', "XML with the root <resources>"),
        (zipped({"train.tsv": "", "dev.tsv": ""}), "holds 'dev.tsv', 'train.tsv'; unpack it"),
        (gzip.compress(zipped(OPUS)), "compressed again"),
        (tarred(), "a tar archive"),
        (b"\xd0\xcf\x11\xe0", "save it as xlsx"),
        (b"\xde\x12\x04\x95", "msgunfmt"),
    ],
    ids=lambda value: "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(write, data, message):
    with pytest.raises(InputError, match=message):
        list(read_pairs(write(data)))


@pytest.mark.parametrize(
    ("data", "module", "extra"),
    [
        (b"PAR1\x15", "pyarrow.parquet", "parquet"),
        (zipped({"[Content_Types].xml": ""}), "openpyxl", "xlsx"),
        (b"\x28\xb5\x2f\xfd", "backports.zstd", "zstd"),
    ],
    ids=lambda value: "",
)
def test_a_missing_library_is_named_with_its_extra(write, monkeypatch, data, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
        read_pairs(write(data))


def records(*keys):
    sides = {"en": 0, "de": 1, "fr": 1}
    rows = ({"translation": {key: pair[sides[key]] for key in keys}} for pair in PAIRS)
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("columns", [None, (1, 2)])
def test_later_files_follow_the_first_ones_names(write, columns):
    later = [records("de", "en"), records("fr", "de", "en"), zipped(OPUS), each("{0}\t{1}\n", str)]
    paths = [write(data, str(n)) for n, data in enumerate([records("en", "de"), *later])]
    assert list(read_pairs(paths, columns=columns)) == PAIRS * 5


def test_one_language_in_common_keeps_its_side(write):
    paths = [
        write(records("de", "en"), "a"),
        write(po(MESSAGES), "b"),
        write(records("en", "fr"), "c"),
    ]
    assert list(read_pairs(paths)) == TURNED * 3


def test_a_language_that_is_not_stated_is_not_taken_for_a_column_called_source(write):
    table = write("source\tde\ten\n" + each("web\t{1}\t{0}\n", str), "b")
    assert list(read_pairs([write(po(MESSAGES), "a"), table])) == PAIRS * 2


def test_a_dev_set_follows_unless_its_columns_were_chosen(write):
    names, path = column_names(read_pairs(write(TMX, "a"))), write(records("de", "en"), "b")
    assert list(following(read_pairs(path), names)) == PAIRS
    assert list(following(read_pairs(path, columns=("de", "en")), names)) == TURNED
    assert following(PAIRS, names) is PAIRS and following(None, names) is None


def test_files_of_pairs_and_aligned_files_mix_and_are_described(write):
    paths, targets = [write(SOURCES, "a.en"), write(TMX, "b")], [write(TARGETS, "a.de"), None]
    corpus = read_pairs(paths, targets)
    assert list(corpus) == PAIRS * 2
    first = "First pair: 'The lift is out.' -> 'Der Aufzug ist außer Betrieb.'"
    assert descriptions(corpus) == [
        f"Reading {paths[0]} and {targets[0]}, line for line. {first}",
        f"Reading {paths[1]}, columns 'en-gb' -> 'de'. {first}",
    ]


@pytest.mark.parametrize(
    ("weights", "counts"), [((1, 3), (4, 12)), ((0.3, 0.1), (12, 4)), ((2, 3), (4, 6))]
)
def test_weights_repeat_pairs_and_leave_none_out(write, weights, counts):
    paths = [write("".join(f"{name}\tx{n}.\n" for n in range(4)), name) for name in "ab"]
    pairs = list(read_pairs(paths, weights=weights))
    assert tuple(Counter(source for source, _ in pairs).values()) == counts
    assert len(set(pairs)) == 8


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, float("nan")], [1, 1e9], "12", 3])
def test_bad_weights_are_refused(write, weights):
    with pytest.raises(InputError, match=r"--weights takes .*\(2 here\)"):
        read_pairs([write(TMX)] * 2, weights=weights)
