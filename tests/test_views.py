"""Taking one value from a probe view."""

import pytest
from numpy.testing import assert_array_equal

import graphtap as gt
from harness.onnx_models import parse, randn

X = randn(2, 3)
MODEL = parse("g (float[N,3] x) => (float[N,3] y) { [first] h = Neg(x)\n [second] y = Abs(h) }")


def test_get_value_takes_a_path_a_pattern_or_nothing():
    view = gt.extract(MODEL, X).forward_output
    for value in (view.get_value("first"), view.get_value(key="f*"), view["first"].get_value()):
        assert_array_equal(value, -X)
    with pytest.raises(gt.NotFoundError, match="first"):
        view.get_value("frist")
    with pytest.raises(gt.InputError, match="needs one entry"):
        view.get_value("*s*")
