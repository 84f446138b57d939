"""Models against what ONNX Runtime's own quantiser makes of them."""

import onnx
import pytest
from onnxruntime import quantization

import graphtap as gt
from harness.onnx_models import Calibration, randn, relative_error, run_plain
from tests.analysis.diff.test_ports import model

X = randn(64, 8)
BODY = """a = MatMul (x, w1) r = Relu (a) c = {} s = Relu (c) d = MatMul (s, w3) t = Relu (d)
    y = MatMul (t, w4)"""
# One huge weight, which meets only zeros, leaves no steps of the grid for the others.
WEIGHTS = {"w1": randn(8, 8, seed=1), "w2": randn(8, 8, seed=2), "w4": randn(8, 8, seed=6)}
WEIGHTS["w1"][:, 0], WEIGHTS["w2"][0, 0] = 0, 80


def quantised(source, how, exclude=()):
    target = source.with_name("quantised.onnx")
    # Signed weights saturate on some processors.
    kind = quantization.QuantType.QUInt8
    if how == "dynamic":
        quantization.quantize_dynamic(
            source, target, weight_type=kind, nodes_to_exclude=list(exclude)
        )
    else:
        options = {"quant_format": quantization.QuantFormat[how], "nodes_to_exclude": list(exclude)}
        quantization.quantize_static(
            source, target, Calibration({"x": X}), activation_type=kind, weight_type=kind, **options
        )
    return onnx.load(target)


@pytest.mark.parametrize("how", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("weak", ["MatMul (r, w2)", "Gemm (r, w2, b)"])
def test_leaving_the_first_listed_node_in_float_removes_most_of_the_error(how, weak, tmp_path):
    a = model(BODY.format(weak), 18, "(float[N,8] x) => (float[N,8] y)", **WEIGHTS)
    onnx.save(a, tmp_path / "float.onnx")
    b = quantised(tmp_path / "float.onnx", how)
    found = gt.diff(a, b, X)
    assert found.culprits[0].node in ("c", "c_quant", "c_MatMul_quant")
    assert found.culprits[0].effect > 0.5
    assert set(found.unpaired_b) <= {"c_MatMul"}
    better = quantised(tmp_path / "float.onnx", how, found.nodes_to_exclude[:1])
    y, before, after = (run_plain(m, {"x": X}, optimise=False)["y"] for m in (a, b, better))
    assert found.output_error == pytest.approx(relative_error(before, y), rel=1e-3)
    assert relative_error(after, y) < 0.4 * relative_error(before, y)
    assert gt.diff(b, b, X).match
