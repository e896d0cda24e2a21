import contextlib
import shutil

import pytest

import keras_transformer as kt


@pytest.fixture(scope="session")
def version(translator, tmp_path_factory):
    """An export with every signature. Tests must not change it."""
    about = {"licence": "CC0", "bleu": 99.5}
    with contextlib.chdir(tmp_path_factory.mktemp("export")):  # Users give relative paths.
        return kt.export(translator, "m", n_best=3, about=about).resolve()


@pytest.fixture(scope="session")
def exported(version):
    return kt.ExportedModel(version)


@pytest.fixture
def copy(version, tmp_path):
    return shutil.copytree(version, tmp_path / "1")
