"""Models against what ONNX Runtime's own converter to float16 makes of them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphtap as gt
from harness.half_models import CASES, X, float_model, in_float16, with_half_body
from harness.onnx_models import parse, randn, relative_error
from tests.analysis.diff.test_ports import named


def truly(model, x):
    """The output in NumPy's float16 arithmetic."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("case", CASES)
def test_the_first_node_out_of_range_is_blamed_and_the_advice_works(case):
    body, x, culprits, words = CASES[case]
    a = float_model(body)
    found, expected = gt.diff(a, in_float16(a), x), truly(a, x)
    assert not relative_error(truly(in_float16(a), x), expected) < 0.05
    assert (found.match, named(found), found.unpaired_b) == (False, culprits, [])
    assert words in found.culprits[0].cause
    assert not gt.diff(a, in_float16(a), x, tolerance=0.05).match
    assert any("rounded after every node" in note for note in found.notes)
    mended = in_float16(a, found.nodes_to_exclude)
    assert "product" not in found.nodes_to_exclude
    assert relative_error(truly(mended, x), expected) < 5e-3
    assert found.advice.expected < 5e-3
    assert gt.diff(a, mended, x).match


def test_within_its_range_float16_matches():
    a = float_model(CASES["overflow"][0])
    found = gt.diff(a, in_float16(a), X)
    assert (found.match, found.nodes_to_exclude, found.advice) == (True, [], None)
    assert 1e-5 < found.score < 2e-3


def test_an_overflow_inside_a_step_is_found():
    a = float_model("[norm] d = RMSNormalization (x, ones) [product] y = MatMul (d, w)", 23)
    b = in_float16(float_model(CASES["overflow"][0]))
    [culprit] = gt.diff(a, b, 1000 * X).culprits
    assert culprit.node == "square"
    assert (
        f"reaches {float((1000 * X).astype(np.float16).astype('f').__abs__().max()) ** 2:.3g}"
        in culprit.cause
    )


def test_a_bug_in_a_float16_model_is_not_put_down_to_its_range():
    body = "[soft] p = Softmax (x) [product] y = MatMul (p, w)"
    a, wrong = float_model(body), float_model(body)
    [weight] = [tensor for tensor in wrong.graph.initializer if tensor.name == "w"]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).T, "w"))
    found = gt.diff(a, in_float16(wrong), 10 * X)
    assert (named(found), found.nodes_to_exclude) == (["product"], [])
    assert "transposed" in found.culprits[0].cause


def test_bfloat16_is_judged_as_bfloat16():
    a, b = (with_half_body(kind) for kind in (onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16))
    x = (100 + X).astype(ml_dtypes.bfloat16)
    exact = x.astype("f")
    expected = relative_error(
        ((x * x + x) - x * x).astype("f"), (exact * exact + exact) - exact * exact
    )
    assert gt.diff(a, b, exact).score == pytest.approx(expected, rel=1e-3)
    assert expected > 0.05


def test_an_overflow_in_a_recording_has_its_value():
    with np.errstate(over="ignore"):
        found = gt.diff({"h": X, "y": X * 1e5}, {"h": X.astype("f2"), "y": (X * 1e5).astype("f2")})
    assert f"reaches {np.abs(X * 1e5).max():.3g}, and the limit is 65504" in found.culprits[0].cause


def test_a_match_says_in_its_first_line_that_float16_was_simulated():
    a = float_model("y = MatMul (x, w)")
    found = gt.diff(a, in_float16(a), X)
    assert found.match
    assert "simulated on the CPU" in found.verdict


def test_a_model_whose_fusion_crashes_the_runtime_is_compared_with_a_note():
    text = """g (float[3,2,8] x) => (float[2,3,8] y) {{ h = Cast <to = {}> (x)
        [swap] t = Transpose <perm = [1, 0, 2]> (h) m = MatMul (t, w) y = Cast <to = 1> (m) }}"""
    a, b = (
        parse(text.format(to), 18, {"w": randn(8, 8).astype(dtype)})
        for to, dtype in ((1, np.float32), (10, np.float16))
    )
    found = gt.diff(a, b, randn(3, 2, 8))
    assert found.match
    assert any("may crash as it fuses swap" in note for note in found.notes)
