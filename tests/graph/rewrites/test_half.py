"""Converting to half precision, and rounding after every node."""

import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import graphtap as gt
from graphtap.formats.onnx import writing
from graphtap.graph.rewrites.to_half import to_half
from harness.onnx_models import parse, randn, relative_error, run_plain

NORM = """g (float[2,8] x) => (float[2,8] y) <float eps = {1e-6}> {
    [square] s = Mul (x, x) [mean] v = ReduceMean <axes = [-1]> (s) [lift] e = Add (v, eps)
    [root] r = Sqrt (e) [divide] d = Div (x, r) [product] y = MatMul (d, w) }"""
W = randn(8, 8)


def converted(model, wide=(), dtype=ir.DataType.FLOAT16):
    copy = gt.load(model).source.standard.clone()
    to_half(copy, dtype, wide)
    with tempfile.TemporaryDirectory() as folder:
        writing.write(copy, Path(folder, "half.onnx"))
        proto = onnx.load(Path(folder, "half.onnx"))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def rounded(model, x):
    loaded = gt.load(model)
    return gt.Model(loaded.source, replace(loaded.runtime, rounds_halves=True)).tap([])(x).outputs


def casts(model):
    return [node.input[0] for node in model.graph.node if node.op_type == "Cast"]


@pytest.mark.parametrize("scale", [1, 1000], ids=["within range", "overflowing"])
def test_rounding_gives_what_float16_arithmetic_gives(scale):
    half, x = converted(parse(NORM, 17, {"w": W})), randn(2, 8) * np.float32(scale)
    with np.errstate(over="ignore"):
        [expected] = ReferenceEvaluator(half).run(None, {"x": x})
    assert expected.any() == (scale == 1)
    np.testing.assert_allclose(rounded(half, x)["y"], expected, atol=4e-3)


def test_bfloat16_runs_although_the_cpu_has_no_kernels_for_it():
    model = parse("g (float[8] x) => (float[8] y) { s = Mul (x, x) y = Add (s, x) }")
    x = randn(8).astype(ml_dtypes.bfloat16)
    found = rounded(converted(model, dtype=ir.DataType.BFLOAT16), x.astype("f"))["y"]
    np.testing.assert_array_equal(found, (x * x + x).astype("f"))


def test_wide_neighbours_have_no_casts_between_them():
    model, x = parse(NORM, 17, {"w": W}), randn(2, 8) * np.float32(1000)
    half = converted(model, ["square", "mean", "lift", "root", "divide"])
    assert casts(half) == ["d", "y/float"]
    types = {tensor.name: tensor.data_type for tensor in half.graph.initializer}
    assert types == {"eps": onnx.TensorProto.FLOAT, "w": onnx.TensorProto.FLOAT16}
    assert relative_error(rounded(half, x)["y"], run_plain(model, {"x": x})["y"]) < 2e-3


BODIES = {
    "settings that must stay wide": """<float[3] scales = {1, 1, 2}, int64[1] first = {0}> {
        u = Unsqueeze (x, first) y0 = Resize (u, , scales) y = Relu (y0) }""",
    "a weight that both types read": "{ [wide] a = MatMul (x, w) y = MatMul (a, w) }",
    "an output that is read again": "{ y = Tanh (x) z = Relu (y) }",
    "made tensors": """{ s = Shape (x) c = ConstantOfShape <value = float[1] {2}> (s)
        i = Cast <to = 1> (s) m = ReduceSum (i) k = Cast <to = 1> (m) t = Mul (c, k)
        half = Constant <value = float {0.5}> () u = Mul (t, half) y = Add (x, u) }""",
    "a branch": """<bool yes = {1}> { t = Tanh (x) y = If (yes) <
        then_branch = a () => (float[2,8] p) { p = MatMul (t, w) },
        else_branch = b () => (float[2,8] q) { q = Neg (x) }> }""",
    "a mask": """<float low = {-3e38}, float zero = {0}> { g = Greater (x, zero)
        m = Where (g, x, low) y = Softmax (m) }""",
}


@pytest.mark.parametrize("case", BODIES)
def test_a_converted_model_is_valid_and_close(case):
    shape = "1,2,16" if "Resize" in BODIES[case] else "2,8"
    model = parse(f"g (float[2,8] x) => (float[{shape}] y) {BODIES[case]}", weights={"w": W})
    half, feeds = converted(model, ["wide"]), {"x": randn(2, 8, seed=3)}
    found = rounded(half, feeds)["y"]
    assert found.dtype == np.float32
    assert 0 < relative_error(found, run_plain(model, feeds)["y"]) < 2e-3
