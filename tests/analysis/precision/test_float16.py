import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from harness.half_models import CASES, float_model
from harness.onnx_models import randn, relative_error, run_plain
from tests.analysis.precision.models import CONVS, MLP, ROWS, data_for, model, written

HALF = onnx.TensorProto.FLOAT16


def error_in_real_float16(original, small, x):
    """ONNX's reference evaluator computes in each tensor's own type."""
    with np.errstate(all="ignore"):
        [found] = ReferenceEvaluator(small).run(None, {"x": x})
    return relative_error(found, run_plain(original, {"x": x})["y"])


def casts(small):
    return [node for node in small.graph.node if node.op_type == "Cast"]


@pytest.mark.parametrize("body", [MLP, CONVS], ids=["dense", "convolutions"])
def test_a_harmless_model_has_two_casts_and_keeps_its_interface(body):
    original = model(body)
    small, record = written(original, to="float16", max_error=0.01)
    assert (record.narrow_share, record.wide, len(casts(small))) == (1, [], 2)
    assert (small.graph.input, small.graph.output) == (original.graph.input, original.graph.output)
    assert "simulated on the CPU" in record.verdict
    assert {x.data_type for x in small.graph.initializer} == {HALF}
    assert error_in_real_float16(original, small, data_for(original)[:4]) < 0.01


@pytest.mark.parametrize("case", CASES)
def test_each_fault_of_float16_is_avoided_and_the_product_narrowed(case):
    body, x, culprits, _ = CASES[case]
    original, data = float_model(body), np.tile(x, (6, 1)) * np.linspace(0.8, 1, 24, "f")[:, None]
    small, record = written(original, data.astype("f"), to="float16", max_error=0.005)
    assert record.narrow_share == 1
    assert culprits[0] in [node.node for node in record.wide]
    assert error_in_real_float16(original, small, x) < 0.005
    made = {node.output[0] for node in casts(small)}
    assert not any(node.input[0] in made for node in casts(small))


def test_a_margin_is_kept_for_larger_inputs():
    body, x, _, _ = CASES["overflow"]
    original = float_model(body)
    small, record = written(original, 40 * randn(24, 8), to="float16", max_error=0.005)
    assert "too near float16's limit" in record.wide[0].reason
    assert error_in_real_float16(original, small, x) < 0.005


def test_what_computes_an_index_stays_in_float32():
    body = """s = ReduceSum <keepdims = 0> (x, last) [size] a = Abs (s) [scale] p = Mul (a, many)
        i = Cast <to = 7> (p) e = Gather (table, i) y = MatMul (e, w1)"""
    original = model(body, last=np.array([1]), many=np.float32(300), table=randn(6000, 16))
    small, record = written(original, to="float16", max_error=0.005)
    assert {"size", "scale"} <= {x.node for x in record.wide if "indices" in x.reason}
    assert error_in_real_float16(original, small, ROWS) < 0.005


def test_a_wide_weight_that_float16_holds_exactly_is_stored_so():
    exact = (300 * randn(16, 256)).astype(np.float16).astype(np.float32)
    body = "[large] h = MatMul (x, exact) t = Tanh (h) y = MatMul (t, back)"
    original = model(body, exact=exact, back=randn(256, 16))
    small, record = written(original, 100 * ROWS, to="float16", max_error=0.005)
    assert "large" in [node.node for node in record.wide]
    assert {x.data_type for x in small.graph.initializer} == {HALF}
    assert error_in_real_float16(original, small, 100 * ROWS) < 0.005


BATCH_FIRST = """h = Concat <axis = 1> (x, x) t = Transpose <perm = [1, 0, 2]> (h) {}
    m = MatMul (u, w1) y = Transpose <perm = [1, 0, 2]> (m)"""


@pytest.mark.parametrize("between", ["u = Identity (t)", "u = Mul (t, half)"])
def test_a_default_session_opens_a_product_after_a_transposed_batch(between):
    signature = "(float[N,2,16] x) => (float[N,4,16] y)"
    original = model(BATCH_FIRST.format(between), signature, half=np.float32(0.5))
    x = randn(24, 2, 16)
    small, _ = written(original, x, to="float16", max_error=0.005)
    opening = "import onnxruntime; onnxruntime.InferenceSession('small.onnx')"
    assert subprocess.run([sys.executable, "-c", opening], check=False).returncode == 0
    assert error_in_real_float16(original, small, x) < 0.005
