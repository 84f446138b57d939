"""A pytest plug-in that records the models of the gradient tests, in place of checking them.

    pytest -p harness.drawn_cases --record-cases FILE tests/autodiff/test_resize.py

The file is a pickled list of `Case`, in float32, with static and dynamic shapes in turn. A test
ends at its first model. tools/coverage/devices.py runs the cases on a device.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

from harness import finite_differences
from harness.device_cases import at_tested_opset
from harness.finite_differences import _RUNTIME_ERRORS, NotRunnable, _declared, _runtime, is_float
from harness.node_cases import Case

_cases = {}
_running = []


def _record(model, feeds, wrt=None, variants=None):
    wrt = [name for name, x in feeds.items() if is_float(x)] if wrt is None else wrt
    feeds = feeds | {name: feeds[name].astype(np.float32) for name in wrt}
    name, operator = _running[-1], model.graph.node[-1].op_type
    for shapes in [("dynamic", "static")[len(_cases) % 2], "static"]:
        declared, given = _declared(model, feeds, wrt, shapes, constants=True)
        for variant in (at_tested_opset(declared), declared):
            try:
                _runtime(variant)(given)
            except _RUNTIME_ERRORS:
                continue
            _cases[name] = Case(name, operator, variant, given, wrt, {}, None)
            pytest.skip("recorded")
    raise NotRunnable("the runtime does not run it in float32")


def pytest_addoption(parser):
    parser.addoption("--record-cases", type=Path, required=True)


def pytest_configure():
    # The tests import this name later.
    finite_differences.check_model = _record


def pytest_runtest_setup(item):
    _running.append(f"{item.path.stem}::{item.name}")


def pytest_sessionfinish(session):
    session.config.option.record_cases.write_bytes(pickle.dumps(list(_cases.values())))
