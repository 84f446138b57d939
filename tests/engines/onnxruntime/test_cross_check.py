"""The comparison with the CPU tells what rounding explains from what it does not."""

import numpy as np
import onnx_ir as ir
import pytest

from graphtap.compiler.program import Fetched
from graphtap.engines.onnxruntime import cross_check
from graphtap.engines.onnxruntime.providers import CUDA, Provider
from graphtap.support.notes import NoteKind, of_kind
from harness.onnx_models import parse

SUMS = np.arange(1000, 1100, dtype=np.int32)
QUANTISED = parse("""g (float[N,4] x, int8[4,3] w) => (int32[N,3] y) {
    q, step, zero = DynamicQuantizeLinear (x)  y = MatMulInteger (q, w, zero) }""")
HALF = parse("g (float16[N] x) => (float16[N] y) { y = Relu (x) }")


def notes(found, expected):
    return compared(QUANTISED, Fetched(values={"y": found}), Fetched(values={"y": expected}))


def compared(model, on_device, on_cpu):
    graph = ir.from_proto(model).graph
    return cross_check.notes(graph, Provider(CUDA, {}), on_device, lambda: on_cpu, False)


def test_sums_of_codes_that_are_each_a_little_off_agree():
    assert notes(SUMS + 1, SUMS) == []


def test_a_difference_that_flipped_codes_can_explain_is_noted_without_a_warning():
    found = notes(np.int32(SUMS * 1.12), SUMS)
    assert "by up to 12%, at 'y'" in found[0]
    assert not of_kind(found, NoteKind.WARNING)


@pytest.mark.parametrize(
    ("found", "expected"), [(SUMS * 2, SUMS), (np.int64(SUMS + 1), np.int64(SUMS))]
)
def test_sums_that_are_far_off_and_other_indices_warn(found, expected):
    with pytest.warns(RuntimeWarning, match="part at 'y', by 100.0%"):
        notes(found, expected)


def test_a_float16_gradient_that_holds_only_rounding_errors_is_passed_over():
    def gradients(bias):
        ones = np.ones(4, np.float16)
        return Fetched(weight_grads={"a": ones, "b": ones, "bias": np.float16(bias) * ones})

    assert compared(HALF, gradients(1e-3), gradients(-1e-3)) == []
    with pytest.warns(RuntimeWarning, match="part at the gradient of 'bias'"):
        compared(HALF, gradients(0.02), gradients(-0.02))


def test_a_tensor_that_overflows_on_both_may_do_so_in_other_elements():
    expected = np.float32([np.inf, 3e38, 1e38])
    assert notes(np.float32([3.3e38, np.inf, 1e38]), expected) == []
    for found, on_cpu in [([np.inf, np.nan, 1e38], expected), ([-np.inf] * 2, [-np.inf, 0])]:
        with pytest.warns(RuntimeWarning, match="in what is not finite"):
            notes(np.float32(found), np.float32(on_cpu))
