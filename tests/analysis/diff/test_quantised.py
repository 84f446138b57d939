"""Models against what ONNX Runtime's own quantiser makes of them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import graphtap as gt
from graphtap.analysis.diff import Advice, Diff, Score
from graphtap.analysis.diff.layer_errors import LayerErrors
from graphtap.render import diff as render
from graphtap.render import diff_page
from harness.onnx_models import Calibration, parse, randn, relative_error, run_plain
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


HEAD = """p = MatMul (x, w1) q = Sigmoid (p) boxes = Mul (q, size) c = MatMul (x, w3)
    scores = Sigmoid (c) y = Concat <axis = 1> (boxes, scores)"""


def saved(body, folder, columns=8, **weights):
    a = model(body, 18, f"(float[N,8] x) => (float[N,{columns}] y)", **weights)
    onnx.save(a, folder / "float.onnx")
    return a, folder / "float.onnx"


@pytest.mark.parametrize("how", ["QDQ", "QOperator"])
def test_a_concat_that_ruins_the_scores_is_first_and_the_advice_mends_them(how, tmp_path):
    a, path = saved(HEAD, tmp_path, 16, size=np.float32(640))
    found = gt.diff(a, quantised(path, how), X, tolerance=0.05)
    assert found.verdict.startswith("Drift: y[:, 8:16] differs by 100%")
    assert found.culprits[0].node in ("y", "y_quant")
    assert "exceeds the whole range of channels 8 to 15" in found.culprits[0].cause
    assert found.advice.nodes == found.nodes_to_exclude[:1] == ["y"]
    better = quantised(path, how, found.advice.nodes)
    y, after = (run_plain(m, {"x": X}, optimise=False)["y"][:, 8:] for m in (a, better))
    assert relative_error(after, y) == pytest.approx(found.advice.expected, rel=0.5)
    assert relative_error(after, y) < 0.02
    page = str(diff_page.page(found, LayerErrors(found, None, None)))
    assert page.split('id="advice">')[1].split("</pre>")[0].count("&#34;") == 2


def test_a_tensor_is_left_in_float_only_with_its_consumers(tmp_path):
    # One huge channel, which the next weight ignores, leaves no steps for the others.
    first, second = randn(8, 8, seed=1), randn(8, 8, seed=2)
    first[:, 0], second[0] = 1, 0
    body = "a = MatMul (x, w1) m = Mul (a, gains) c = MatMul (m, w2) y = MatMul (c, w3)"
    a, path = saved(body, tmp_path, w1=first, w2=second, gains=np.float32([100] + [1] * 7))
    found = gt.diff(a, quantised(path, "QDQ"), X, tolerance=0.05)
    assert set(found.advice.nodes) == {"m", "c"}
    y, after = (run_plain(m, {"x": X})["y"] for m in (a, quantised(path, "QDQ", ["m", "c"])))
    assert relative_error(after, y) < 0.05 < 0.5 < found.score


def test_a_default_session_that_differs_is_judged_and_noted():
    # The fused kernel quantises its input too, where the graph as written only has int8 weights.
    text = """g (float[N,64] x) => (float[N,8] y) <float scale = {0.01}> {
        d = DequantizeLinear (w, scale) y = MatMul (x, d) }"""
    weight, x = np.int8(randn(64, 8) * 30), randn(4, 64) * np.float32([300] + [1] * 63)
    weight[0] = 0
    a = parse("g (float[N,64] x) => (y) { y = MatMul (x, w) }", 21, {"w": weight / np.float32(100)})
    b = parse(text, 21, {"w": weight})
    error = relative_error(run_plain(b, {"x": x})["y"], run_plain(a, {"x": x})["y"])
    assert error > 0.05
    found = gt.diff(a, b, x, tolerance=0.01)
    assert found.score == pytest.approx(error, rel=1e-3)
    assert found.output_error < 1e-5
    assert "in a default session" in found.verdict and not found.match
    assert "as written" in found.notes[0]


def test_the_pairs_after_a_rearrangement_repeat_no_error(tmp_path):
    body = """c = MatMul (x, w1) t = Transpose (c) u = Gather (t, order) v = Transpose (u)
        y = MatMul (v, w2)"""
    a, path = saved(body, tmp_path, order=np.arange(8) // 2)
    b = quantised(path, "QDQ")
    assert not {"t", "u", "v"} & {culprit.node for culprit in gt.diff(a, b, X).culprits}
    [order] = [weight for weight in b.graph.initializer if weight.name == "order"]
    order.CopyFrom(onnx.numpy_helper.from_array(np.arange(8) // 3, "order"))
    assert gt.diff(a, b, X).culprits[0].node == "u"


def test_saturation_is_the_cause_exactly_where_the_kernel_saturates(tmp_path):
    a, path = saved("y = MatMul (x, even)", tmp_path, even=1 + randn(8, 8) / 50)
    quantization.quantize_dynamic(path, tmp_path / "int8.onnx")
    b, x = onnx.load(tmp_path / "int8.onnx"), 1 + X / 50
    error = relative_error(*(run_plain(m, {"x": x})["y"] for m in (b, a)))
    assert ("saturate" in gt.diff(a, b, x).culprits[0].cause) == (error > 0.1)


def test_a_default_session_that_saturates_is_told_apart_from_the_simulation(tmp_path):
    a, path = saved("y = MatMul (x, even)", tmp_path, even=1 + randn(8, 8) / 50)
    x, unsigned = 1 + X / 50, quantization.QuantType.QUInt8
    quantization.quantize_static(path, "b.onnx", Calibration({"x": x}), activation_type=unsigned)
    b = onnx.load("b.onnx")
    y, written = (run_plain(m, {"x": x}, optimise=False)["y"] for m in (a, b))
    saturates = relative_error(run_plain(b, {"x": x}, optimise=True)["y"], y) > 0.1
    found = gt.diff(a, b, x)
    assert ("`reduce_range=True`" in found.verdict) == saturates
    start = found.advice.as_written or found.score
    assert start == pytest.approx(relative_error(written, y), rel=0.05)


def test_a_product_is_blamed_and_not_the_smoothing_before_it():
    a = model("y = MatMul (x, w1)", 18, "(float[N,8] x) => (float[N,8] y)")
    x = X * np.float32([30, 1, 1, 1, 1, 1, 1, 1])
    small = gt.quantize(a, x, max_error=0.5)
    assert small.quantization.remedies[0].startswith("smoothing")
    assert "Mul" not in {culprit.op for culprit in gt.diff(a, small, x).culprits}


@pytest.mark.parametrize(("expected", "is_listed"), [(0.1, True), (0.6, False)])
def test_nodes_are_listed_only_if_leaving_them_in_float_helps(expected, is_listed):
    advice = Advice(["worst"], expected, "int8")
    found = Diff("a", "b", scores=[Score("y", 0.5, 0.5)], advice=advice)
    for shown in (
        "\n".join(render.lines(found)),
        diff_page.page(found, LayerErrors(found, None, None)),
    ):
        assert ("nodes_to_exclude" in shown) == is_listed
