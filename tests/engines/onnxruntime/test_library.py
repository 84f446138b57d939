"""What differs between the versions of ONNX Runtime."""

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import parse, randn


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_input_in_a_result_does_not_share_the_callers_memory(order):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    x = np.array(randn(2, 3), order=order)
    expected = x.copy()
    result = gt.extract(model, x)
    x[:] = 0
    np.testing.assert_array_equal(result.values["x"], expected)
