import csv
import gzip
import io
import json
import random
import unicodedata

import pytest

from keras_transformer.data.corpus.pairs import read_pairs
from keras_transformer.errors import DataWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.errors.DataWarning")

PAIRS = [("Go.", "Ve."), ("Yes, sir.", "Sí, señor.")]
TSV = "Go.\tVe.\nYes, sir.\tSí, señor.\n"
CSV = 'Go.,Ve.\n"Yes, sir.","Sí, señor."\n'
CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (a) & #2 (b)"


@pytest.fixture
def read(tmp_path):
    def read(text, name="pairs.txt", **options):
        (tmp_path / name).write_bytes(text.encode())
        return list(read_pairs(tmp_path / name, **options))

    return read


def rows(template):
    """PAIRS, one to a line, with {0} for the source, {1} for the target and {n} for a count."""
    return "".join(template.format(*pair, n=n) + "\n" for n, pair in enumerate(PAIRS))


def records(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in PAIRS)


TABLES = {
    "tabs": TSV,
    "commas": CSV,
    "semicolons": rows("{0};{1}"),
    "separator hint": "sep=;\n" + rows("{0};{1}"),
    "decomposed": unicodedata.normalize("NFD", TSV),
    "empty rows": "\n \n" + rows("{0}\t{1}\n\t\n"),
    "trailing separator": rows("{0}\t{1}\t"),
    "every cell quoted": rows('"{0}"\t"{1}"'),
    "all text quoted": '"id"\t"a"\t"b"\n' + rows('{n}\t"{0}"\t"{1}"'),
    "roles": "Source text,Target text\n" + CSV,
    "a classifier's header": "text,category\n" + CSV,
    "roles reversed": "tgt\tsrc\n" + rows("{1}\t{0}"),
    "language names": "English \tEspañol \n" + TSV,
    "language codes": "en-US\tspa_Latn\n" + TSV,
    "rare language names": "Quechua\tAymara\n" + TSV,
    "a machine translation beside the languages": "en\tes\tmt\n" + rows("{0}\t{1}\t{1}"),
    "roles and a provenance": "corpus\tsource\ttarget\n" + rows("the web\t{0}\t{1}"),
    "Indonesian": "id\ten\n" + TSV,
    "title": "My corpus\n# May, 2020\nDraft,\n\nen,es\n" + CSV,
    "credits": rows("{0}\t{1}\t" + CREDIT),
    "credits on some rows": TSV.replace("Ve.", f"Ve.\t{CREDIT}"),
    "an empty column": rows("\t{0}\t{1}"),
    "spaces after commas": 'en, es\nGo., Ve.\n"Yes, sir.", "Sí, señor."\n',
    "spaces after most commas": 'en, es\nGo., Ve.\n"Yes, sir.","Sí, señor."\n',
    "a repeated header": rows("en\tes\n{0}\t{1}"),
    "a row of totals": "n\ten\tes\n" + rows("{n}\t{0}\t{1}") + "Total\t\t\n",
    "numbered rows": "No.\ten\tes\n" + rows("{n}\t{0}\t{1}"),
    "roles and their languages": "src_lang\tsrc\ttgt_id\ttgt\n" + rows("en\t{0}\t{n}\t{1}"),
    "a glossary's header": "Term\tTranslation\n" + TSV,
    "a glossary's languages": "English term\tspanish_term\n" + TSV,
    "terms beside the pair": "source\ttarget\tsource term\n" + rows("{0}\t{1}\tlift"),
    "ids under a header": "id\ten\tes\tnote\n" + rows("{n}\t{0}\t{1}\tchecked"),
    "ids under an unknown header": "\tfoo\tbar\n" + rows("{n}\t{0}\t{1}"),
    "objects": records(lambda s, t: {"a": s, "b": t}),
    "arrays": records(lambda s, t: [s, t]),
    "objects with roles": records(lambda s, t: {"target": t, "by": "Ann", "source": s}),
    "nested objects": records(lambda s, t: {"id": 7, "translation": {"en": s, "es": t}}),
}


@pytest.mark.parametrize("name", ["pairs.txt", "pairs.tsv", "pairs.csv"])
@pytest.mark.parametrize("form", TABLES)
def test_every_form_gives_the_clean_pairs_whatever_the_suffix(read, form, name):
    assert read(TABLES[form], name) == PAIRS


@pytest.mark.parametrize("separator", "\t;")
@pytest.mark.parametrize(
    "other", ["2024-03-0{n} 09:00:17", "menu.file.title", "0,2{n}", "doc-{n}", "https://a.org/{n}"]
)
@pytest.mark.parametrize(("place", "columns"), [(0, (2, 3)), (1, (1, 3)), (2, (1, 2))])
def test_three_columns_with_no_header_are_listed_and_left_to_the_user(
    read, separator, other, place, columns
):
    cells = ["{0}", "{1}"]
    cells.insert(place, other)
    text = rows(separator.join(cells))
    with pytest.raises(InputError, match=rf"3 columns .*{columns[0]}: 'Go\.'.*--columns"):
        read(text)
    assert read(text, columns=columns) == PAIRS


def test_keys_before_commas_are_not_taken_for_sentences(read):
    with pytest.raises(InputError, match="1: 'menu.file.title', 2: 'Go.', 3: 'Ve.'"):
        read(rows('menu.file.title,"{0}","{1}"').replace('"Go.","Ve."', "Go.,Ve."), "a.csv")


def test_most_json_records_decide_the_direction(read):
    usual, turned = records(lambda s, t: {"en": s, "es": t}), '{"es": "Ve.", "en": "Go."}\n'
    with pytest.warns(DataWarning, match=r"skipped 1 row \(line 1\)"):
        assert read('{"es": "Hola."}\n' + usual) == PAIRS
    assert read(turned + usual * 2) == [PAIRS[0], *PAIRS * 2]
    with pytest.raises(InputError, match="'en', 'es'; choose them with --columns"):
        read(usual + turned * 2)
    assert read(turned * 2 + usual, columns=("en", "es")) == [PAIRS[0]] * 2 + PAIRS


def test_a_missing_key_is_not_made_up_for_by_one_of_the_same_language(read):
    text = records(lambda s, t: {"body": {"en": s, "es": t}})
    with pytest.warns(DataWarning, match=r"skipped 1 row \(line 3\)"):
        odd = '{"title": {"en": "A"}, "body": {"es": "B"}}'
        assert read(text + odd, columns=("body.en", "body.es")) == PAIRS


def test_a_gzipped_utf16_table_is_read(tmp_path):
    path = tmp_path / "pairs.csv.gz"
    path.write_bytes(gzip.compress(CSV.replace("\n", "\r\n").encode("utf-16")))
    assert list(read_pairs(path)) == PAIRS


def test_a_named_format_overrides_the_content(read):
    assert read("a\tb,c\n", file_format="csv") == [("a\tb", "c")]
    assert read("a\tb,c\n", "pairs.csv", file_format="tsv") == [("a", "b,c")]


@pytest.mark.parametrize("columns", [("Foo", "bar"), (3, 1), ("3", "1"), ("foo", 1)])
def test_columns_are_chosen_by_name_or_number(read, columns):
    text = "Title\nbar\tby\tfoo\n" + rows("{1}\tAnn\t{0}")
    assert read(text, columns=columns, header=True) == PAIRS


def test_names_in_columns_find_the_header(read):
    assert read("foo,bar\n" + CSV, columns=("foo", "bar")) == PAIRS


def test_json_keys_are_chosen_by_dotted_name(read):
    text = records(lambda s, t: {"translation": {"de": "x", "es": t, "en": s}})
    assert read(text, columns=("translation.en", "translation.es")) == PAIRS


@pytest.mark.parametrize("header", ["Spanish\tEnglish", "es-419\ten_GB", "text_spa\ttext_eng"])
def test_a_language_finds_its_column_under_any_of_its_names(read, header):
    assert read(f"{header}\n" + rows("{1}\t{0}"), columns=("en", "es")) == PAIRS


def test_a_dictionary_may_repeat_its_words(read):
    text = "source,target,note\ngo,ve,informal\ngo,vaya,formal\n"
    assert read(text) == [("go", "ve"), ("go", "vaya")]


def test_rare_codes_are_a_header_above_sentences(read):
    pair = ("We open at nine.", "Abrimos a las nueve.")
    assert read("qu\tay\n" + "\t".join(pair)) == [pair]


def test_the_header_option_overrides_detection(read):
    assert read("foo\tbar\n" + TSV, header=True) == PAIRS
    assert read("en\tes\n" + TSV, header=False) == [("en", "es"), *PAIRS]


@pytest.mark.parametrize(
    "text", ["No\tNo\n", "German\tDeutsch\n", "Hi.\tEs.\n", TSV + "It\tEs\n", "to\tzu\n" + TSV]
)
def test_a_pair_that_resembles_a_header_is_kept(read, text):
    assert read(text) == [tuple(line.split("\t")) for line in text.splitlines()]


def test_a_row_with_one_empty_side_is_a_pair(read):
    expected = [("a", ""), ("", "b")]
    assert read("a\t\n\t\n\tb\n") == expected
    assert read('["a", null]\n["", ""]\n["", "b"]\n') == expected


def test_a_greek_question_mark_is_no_separator(read):
    assert read("What?;Τι\u037e\n") == [("What?", "Τι;")]


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hi." "Bye."', '"Hola." "Adiós."'), ('"Stop!"', '"¡Alto!"')],
        [('"Stop!"', '"¡Alto!"'), *PAIRS],
        [('"Hello', "Hola"), *PAIRS, ('Bye"', "Adiós")],
        [("Hello", '"Hola'), ("Bye", 'Adiós"')],
        [('"Hello', 'Hola"'), *PAIRS],
    ],
)
def test_quotes_that_are_not_quoting_stay_in_tsv(read, pairs):
    assert read("".join(f"{source}\t{target}\n" for source, target in pairs)) == pairs


@pytest.mark.parametrize("last", ["Bye,Adiós", 'Bye",Adiós', '"No" he said,"No" dijo'])
def test_an_unbalanced_quote_swallows_no_rows_of_csv(read, last):
    lines = ['"Hello,Hola', "Go.,Ve.", last]
    assert read("\n".join(lines), "pairs.csv") == [tuple(line.split(",")) for line in lines]


def test_a_line_break_in_a_middle_column_is_no_new_row(read):
    assert read('id,en,es\n1,"Go.\nNow.",Ve.\n2,Hi.,Hola.\n')[0] == ("Go.\nNow.", "Ve.")


def test_spreadsheet_quoting_is_noticed_far_down_a_tsv_file(read):
    pairs = read(TSV * 1500 + '"Say ""hi""."\t"Di\n\nhola."\n')
    assert pairs[2999:] == [PAIRS[1], ('Say "hi".', "Di\n\nhola.")]


def test_quotes_around_commas_alone_are_left_to_the_user(read):
    text = 'Go.\tVe.\n"Yes, sir."\t"Sí, señor."\n'
    with pytest.raises(InputError, match="pairs.txt, line 2: .*--quoting"):
        read(text)
    assert read(text, quoting=True) == PAIRS
    assert read(text, quoting=False)[1] == ('"Yes, sir."', '"Sí, señor."')


@pytest.mark.parametrize("extra", ["", "\t", f"\t{CREDIT}"])
def test_a_tab_inside_a_sentence_costs_its_row_and_one_warning(tmp_path, extra):
    path = tmp_path / "pairs.tsv"
    path.write_bytes((f"a\tb\tc{extra}\n" + rows("{0}\t{1}" + extra)).encode() * 7)
    corpus = read_pairs(path)
    with pytest.warns(DataWarning, match=r"skipped 7 rows \(lines 1, 4, 7, 10, 13, \.\.\.") as seen:
        assert list(corpus) == list(corpus) == PAIRS * 7
    assert len(seen) == 1


@pytest.mark.parametrize("text", ["alone\n" + TSV, "Hi\tHola\nsource\ttarget\n" + TSV])
def test_a_first_row_that_may_be_no_title_is_reported(read, text):
    with pytest.warns(DataWarning, match=r"skipped 1 row \(line 1\)"):
        assert read(text) == PAIRS


@pytest.mark.parametrize(
    "line", ['{"a": "x",', '{"a": "x"}', '{"a": "x", "b": []}', r'{"a": "\ud83d", "b": ""}', '"ab"']
)
def test_a_json_line_without_a_pair_is_reported(read, line):
    with pytest.warns(DataWarning, match=r"skipped 1 row \(line 3\)"):
        assert read(TABLES["objects"] + line) == PAIRS


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("\n\n", {}, "is empty"),
        ("en\tes\n", {}, "no pairs"),
        ("Yes, sir.\nNo, sir.\n", {}, "does not have two columns"),
        ("en\tes\na\tb\tc\n", {}, r"skipped 1 row \(line 2\), expected 2 cells"),
        ("id\ttext\n1\tGo.\n", {}, "'id', 'text'; choose them with --columns"),
        ("en\tes\tde\nGo.\tVe.\tGeh.\n", {}, "--columns"),
        (rows("{n}\t{0}\t{1}\t{1}"), {}, "--columns"),
        ("en\tes\n" + TSV, {"columns": ("en", "fr")}, "no column 'fr' among .*'en', 'es'"),
        (TSV, {"columns": (1, 3)}, "no column 3"),
        (TSV, {"columns": (0, 1)}, "from 1 up"),
        (TSV, {"columns": "en"}, "two names"),
        (TSV, {"file_format": "doc"}, "takes tsv, csv, jsonl"),
        (TSV, {"file_format": "xlsx"}, "cannot be read as a workbook"),
        (rows("quy\tayr\t{0}\t{1}"), {}, "4 columns with no header .*; choose"),
        (rows("quy_Latn\tayr_Latn\t{0}\t{1}"), {}, "4 columns with no header .*; choose"),
        (records(lambda s, t: [7, s, t]), {}, "'1', '2', '3'; choose"),
        ("source\tstory\tsummary\n" + rows("web\t{0}\t{1}") * 2, {}, "'source', 'story'"),
        ("id\ten\tnote\n" + rows("{n}\t{0}\tchecked"), {}, "'id', 'en', 'note'"),
        (
            "english,target,source\n" + rows('"{0}","{1}",part {n}'),
            {},
            "'english', 'target', 'source'",
        ),
        ("sentence\ttarget\tsource\n" + rows("{0}\t{1}\tthe web"), {}, "'sentence', 'target'"),
        ("en\tde\tQuechua\n" + rows("{0}\t{1}\t{1}"), {}, "'en', 'de', 'Quechua'"),
        (rows("eng\t{0}\tspa\t{1}") * 9, {"columns": ("en", "es")}, "no column 'en' among 4"),
        ("en\tpt-PT\n" + TSV, {"columns": ("en", "pt-BR")}, "no column 'pt-BR'"),
        ("en\tpt-PT\tpt-BR\n", {"columns": ("en", "pt")}, "more than one column 'pt'"),
        (TSV, {"file_format": "jsonl"}, "not JSON Lines"),
        (json.dumps(PAIRS), {}, "not JSON Lines"),
        (json.dumps(PAIRS, indent=2), {}, "not JSON Lines"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def awkward_pairs(seed):
    pieces = [*'""\',;\t\n\\{[#\u2028\x85\f', " ", ", ", "x\ry", "año", "猫", "n\u0303", "42"]
    generator = random.Random(seed)

    def sentence():
        chosen = [*generator.choices(pieces, k=generator.randrange(6)), "word"]
        return "".join(generator.sample(chosen, len(chosen)))

    return [(sentence(), sentence()) for _ in range(40)]


def composed(pairs):
    return [tuple(unicodedata.normalize("NFC", side) for side in pair) for pair in pairs]


@pytest.mark.parametrize("style", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", "\t,;")
def test_what_the_csv_module_writes_is_read_back(read, separator, style):
    for seed in range(25):
        pairs, text = awkward_pairs(seed), io.StringIO()
        csv.writer(text, delimiter=separator, quoting=style).writerows(pairs)
        assert read(text.getvalue()) == composed(pairs), f"seed {seed}"


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_what_the_json_module_writes_is_read_back(read, ensure_ascii):
    for seed in range(25):
        pairs = awkward_pairs(seed)
        lines = (json.dumps({"a": a, "b": b}, ensure_ascii=ensure_ascii) for a, b in pairs)
        assert read("\n".join(lines)) == composed(pairs), f"seed {seed}"


def test_sentences_joined_by_tabs_are_read_back(read):
    for seed in range(25):
        pairs = [pair for pair in awkward_pairs(seed) if not {"\t", "\n"} & set("".join(pair))]
        assert read("\n".join(map("\t".join, pairs))) == composed(pairs), f"seed {seed}"
