"""The documentation's code runs, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex

import pytest

import keras_transformer as kt
from keras_transformer.cli.main import _parser
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def pages_with(language):
    slow = [pytest.mark.slow] if language == "python" else []
    return [
        pytest.param(page, id=page.name, marks=slow) for page in PAGES if blocks(page, language)
    ]


@pytest.mark.tensorflow
@pytest.mark.filterwarnings("error::keras_transformer.DecodingWarning")
@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_runs(page, tmp_path, monkeypatch, mirrored):
    code = "\n".join(blocks(page, "python"))
    if "keras_nlp" in code:
        pytest.importorskip("keras_nlp", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorflow.distribute.MirroredStrategy", lambda: mirrored)
    exec(code, {"__name__": "page"})


@pytest.mark.parametrize("page", pages_with("toml"))
def test_the_config_files_are_valid(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "config.toml").write_text(text)
        assert kt.read_config(tmp_path / "config.toml")[1] != kt.Recipe()


def test_the_commands_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"keras-transformer ([^|<>\n#]+)", text)
    assert len(commands) > 10
    for command in commands:
        _parser().parse_args(shlex.split(command.rstrip("'")))


def test_the_links_lead_somewhere():
    for page in [*PAGES, *ROOT.glob("CHANGELOG.md"), *ROOT.glob("[es]*/**/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
            assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page_once():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[^)]+)\)", PAGES[0].read_text("utf-8"), re.M)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_files_that_the_makefile_and_the_page_on_development_name_exist():
    for path, test in re.findall(r"(tests/[\w/.]+)(?:::(\w+))?", (ROOT / "Makefile").read_text()):
        assert (ROOT / path).exists() and (not test or test in (ROOT / path).read_text("utf-8"))
    page = (ROOT / "docs" / "development.md").read_text("utf-8")
    for path in re.findall(r"`(\w+/[\w/.]*)`", page):
        assert any((ROOT / top / path).exists() for top in ("", "keras_transformer", "tests")), path


def test_the_files_that_the_page_on_architecture_names_exist():
    files = [path.as_posix() for top in ROOT.glob("[bekt]*/") for path in top.rglob("*.py")]
    for path in re.findall(
        r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text("utf-8")
    ):
        assert any(file.endswith(f"/{path}") for file in files), path


def test_the_api_reference_is_current_and_whole():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert text == runpy.run_path(ROOT / "docs" / "make_api.py")["reference"]()
    assert sorted(re.findall(r"^### (\w+)", text, re.M)) == sorted(kt.__all__)
