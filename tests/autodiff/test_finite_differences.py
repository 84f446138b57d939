"""The check that the other gradient tests rely on says what it ran, and fails when it should."""

import numpy as np
import pytest

from graphtap.autodiff.registry import RULES, Rule
from harness import finite_differences
from harness.finite_differences import NO_KERNEL, VARIANTS, check_op
from harness.onnx_models import randn


def test_every_variant_runs_at_the_tolerance_of_its_type():
    coverage = check_op("Tanh", randn(2, 3))
    assert (coverage.evaluator, coverage.skipped) == ("runtime, float64", {})
    assert list(coverage.tolerances) == VARIANTS
    assert list(coverage.tolerances.values()) == [1e-4, 1e-4, 1e-4, 1e-4, 1e-6, 1e-2]


def test_a_missing_kernel_and_a_looser_tolerance_are_reported():
    coverage = check_op("Erf", randn(2, 3))
    assert coverage.evaluator == "runtime, float32" and coverage.rejected
    assert coverage.skipped == {(np.float64, "dynamic", False): NO_KERNEL}
    assert coverage.tolerances[VARIANTS[0]] == 3e-3


def test_a_looser_tolerance_that_is_not_listed_fails(monkeypatch):
    monkeypatch.setattr(finite_differences, "FLOAT32_DIFFERENCES", set())
    with pytest.raises(AssertionError, match="looser tolerance"):
        check_op("Erf", randn(2, 3))


def test_a_variant_that_is_left_out_for_no_listed_reason_fails(monkeypatch):
    monkeypatch.setattr(finite_differences, "RUNTIME_LIMITS", {})
    with pytest.raises(AssertionError, match="float16 with static shapes was not checked"):
        check_op("ScatterND", randn(3), np.array([[1]]), randn(1), reduction="add")


def test_a_gradient_that_is_a_thousandth_off_fails(monkeypatch):
    monkeypatch.setitem(RULES, ("", "Neg"), Rule(lambda op, grad: grad * -1.001, False))
    with pytest.raises(AssertionError, match="x0 in float32"):
        check_op("Neg", randn(2, 3))
