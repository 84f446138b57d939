"""What differs between the versions of ONNX Runtime."""

import numpy as np
import pytest

import graphtap as gt
from graphtap.engines.onnxruntime.library import import_runtime
from harness.onnx_models import parse, randn


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_input_in_a_result_does_not_share_the_callers_memory(order):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    x = np.array(randn(2, 3), order=order)
    expected = x.copy()
    result = gt.extract(model, x)
    x[:] = 0
    np.testing.assert_array_equal(result.values["x"], expected)


POOL = "AveragePool <kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = {}>"


@pytest.mark.parametrize(
    ("node", "opset", "version", "noted"),
    [
        (POOL.format(1), 18, "1.22.0", True),
        (POOL.format(1), 18, "1.32.0", False),
        (POOL.format(1), 19, "1.22.0", False),
        (POOL.format(0), 18, "1.22.0", False),
        ("ReduceL1 <noop_with_empty_axes = 1>", 18, "1.22.0", True),
        ("ReduceL1", 18, "1.22.0", False),
    ],
)
def test_what_an_old_runtime_gets_wrong_is_noted(node, opset, version, noted, monkeypatch):
    monkeypatch.setattr(import_runtime(), "__version__", version)
    model = parse(f"g (float[1, 1, L] x) => (float[1, 1, N] y) {{ y = {node} (x) }}", opset)
    notes = gt.extract(model, randn(1, 1, 1 if "noop" in node else 3)).notes
    assert any("1.22.0 may give wrong values for" in note for note in notes) == noted
