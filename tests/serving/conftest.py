import shutil

import pytest

import keras_transformer as kt


@pytest.fixture(scope="session")
def exported(version):
    return kt.ExportedModel(version)


@pytest.fixture
def copy(version, tmp_path):
    return shutil.copytree(version, tmp_path / "1")
