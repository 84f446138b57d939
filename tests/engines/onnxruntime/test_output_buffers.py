"""A first run writes its large outputs into one block of NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.engines.onnxruntime import output_buffers, program
from harness.onnx_models import parse, randn

BODY = """a = Relu(x)  t = Transpose(a)  positive = Cast <to = 9> (a)  places = NonZero(positive)
    y = Reshape(t, flat)"""
X = randn(5, 3)


@pytest.fixture
def tap(monkeypatch):
    monkeypatch.setattr(output_buffers, "_LEAST_BYTES", 1)
    monkeypatch.setattr(program, "_LARGE_RUN_BYTES", 1)
    return gt.load(parse(f"g (float[N,3] x) => (float[] y) {{ {BODY} }}", 17, {"flat": [-1]})).tap()


def check(values, x):
    assert_array_equal(values["x"], x)
    assert_allclose(values["y"], np.maximum(x, 0).T.ravel())
    assert_array_equal(values["positive"], x > 0)
    assert_array_equal(values["places"], np.nonzero(x > 0))


def test_a_later_run_leaves_the_first_results_as_they_are(tap):
    given = X.copy()
    first, second = tap(given).values, tap(-X).values
    given[:] = 0
    assert first["a"].base is first["t"].base is not None
    check(first, X)
    check(second, -X)


def test_a_buffer_of_the_wrong_shape_is_not_used(tap, monkeypatch):
    monkeypatch.setattr(program, "output_buffers", lambda *_: {"a": np.zeros((4, 3), np.float32)})
    check(tap(X).values, X)
