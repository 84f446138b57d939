import pytest

import graphtap as gt
from tests.runs.helpers import CNN


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cnn():
    return gt.load(CNN)


@pytest.fixture(scope="session")
def tap(cnn):
    return cnn.tap(["image", "relu1", "logits"])
