import pytest

import graphtap as gt
from graphtap.engines.onnxruntime import choice, staged
from graphtap.graph.rewrites.reduce import PoolingMode
from tests.old_versions import reason_to_skip
from tests.runs.helpers import CNN


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item.name):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cnn():
    return gt.load(CNN)


@pytest.fixture(scope="session")
def tap(cnn):
    return cnn.tap(["image", "relu1", "logits"])


@pytest.fixture(params=PoolingMode, ids=lambda mode: mode.name.lower())
def either_pooling(request, monkeypatch):
    """Runs a test with each way of pooling. Stages are as short as can be."""
    monkeypatch.setattr(choice, "_pooling_mode", lambda *_: request.param)
    monkeypatch.setattr(staged, "_LEAST_STAGE_BYTES", 1)
