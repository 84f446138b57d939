"""Where a NaN starts that only the gradients have."""

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import parse


@pytest.mark.parametrize(
    ("body", "x", "tensor", "reason"),
    [
        ("[f] r = Sqrt(a) y = Neg(r)", 0, "a", "Sqrt 'f', which is infinite at zero."),
        ("[f] r = Asin(a) s = Sin(a) y = Add(r, s)", 1, "a", "Asin 'f', which is infinite at ±1."),
        (
            "[f] r = Reciprocal(a) y = Neg(r)",
            1e-30,
            "a",
            "from finite gradients of up to 1 in size.",
        ),
        ("n = Neg(a) r = Sqrt(n) y = Neg(r)", 1, "n", "This follows from 'r'."),
    ],
)
def test_the_warning_names_the_derivative_at_fault(body, x, tensor, reason):
    model = parse(f"g (float[1,2] x) => (y) {{ h = Identity(x) a = Abs(h) {body} }}")
    warnings = gt.report(model, np.float32([[x, 0.5]]), grad="y").warnings
    (found,) = (line for line in warnings if line.startswith("NaN or infinite gradients"))
    assert f"in {tensor!r}," in found and found.endswith(reason)
