"""Reductions, running totals, normalisations over axes, and losses."""

import numpy as np
import pytest

from harness.finite_differences import check_op, gradients
from harness.onnx_models import randn

X = randn(2, 3, 4)
NO_AXES = np.array([], np.int64)
REDUCTIONS = ["Sum", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp", "Max", "Min", "Prod"]


@pytest.mark.parametrize("kind", REDUCTIONS)
@pytest.mark.parametrize(
    ("x", "axes", "attrs"),
    [
        (X, [-1, 0], {"keepdims": 0}),
        (X, [1], {}),
        (X, None, {"keepdims": 0}),
        (X, NO_AXES, {"keepdims": 0}),
        (X, NO_AXES, {"keepdims": 0, "noop_with_empty_axes": 1}),
        (randn(), None, {}),
        (randn(0, 3), [1], {"keepdims": 0}),
        (randn(2, 0), [1], {}),
    ],
)
def test_reductions(kind, x, axes, attrs):
    check_op(f"Reduce{kind}", np.asarray(abs(x) + 0.5) if kind == "LogSum" else x, axes, **attrs)


def test_a_product_with_no_one_and_two_zeros():
    check_op("ReduceProd", np.float32([[1, 2, 3], [2, 0, 3], [0, 2, 0]]), [1])


@pytest.mark.parametrize(
    ("op", "x", "cotangent", "expected"),
    [
        ("ReduceMax", [2, 1, 2, 2], 3, [1, 0, 1, 1]),
        ("ReduceMin", [-np.inf, 1, -np.inf], 2, [1, 0, 1]),
        ("ReduceL2", [0, 0], 1, [0, 0]),
        ("ReduceLogSum", [0, 0], 0, [0, 0]),
        ("ReduceLogSumExp", [-np.inf, 1e6, 1e6], 1, [0, 0.5, 0.5]),
        ("ReduceLogSumExp", [-np.inf, -np.inf], 0, [0, 0]),
        ("LpNormalization", [0, 0], 1, [0, 0]),
    ],
)
def test_ties_and_singular_points(op, x, cotangent, expected):
    np.testing.assert_allclose(gradients(op, np.float32(x), cotangent=cotangent), [expected])


def test_a_float16_mean_of_more_elements_than_float16_can_count():
    (grad,) = gradients("ReduceMean", np.ones(2**17, np.float16), cotangent=2**10)
    np.testing.assert_array_equal(grad, 2**-7)


@pytest.mark.parametrize("op", ["CumSum", "CumProd"])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_running_totals(op, exclusive, reverse):
    x = np.float32([[1, 2, 3, -1], [2, 0, 3, 2], [0, 2, 0, 3], [2, 3, 2, 0]])
    check_op(op, x, -1, exclusive=exclusive, reverse=reverse, opset=26)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("LayerNormalization", [X, randn(4), randn(4)], {"outputs": 3}),
        ("LayerNormalization", [X, randn(3, 4)], {"axis": 1, "epsilon": 0.5}),
        ("LayerNormalization", [X, randn(2, 1, 4), randn(1, 3, 4)], {}),
        ("LayerNormalization", [X[:0], randn(4), randn(4)], {}),
        ("RMSNormalization", [X, randn(3, 4)], {"axis": -2, "epsilon": 0.5, "opset": 23}),
        ("RMSNormalization", [X, randn(4)], {"axis": 1, "opset": 23}),
        ("LpNormalization", [X], {"p": 1, "axis": 1}),
        ("LpNormalization", [X], {}),
        ("MeanVarianceNormalization", [X], {"axes": [0, 2]}),
        ("MeanVarianceNormalization", [randn(2, 2, 2, 2)], {}),
    ],
)
def test_normalisations(op, inputs, attrs):
    check_op(op, *inputs, **attrs)


@pytest.mark.parametrize("op", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses(op, reduction):
    labels = [[0, 2, -100, 2], [1, 1, 0, -100]]
    check_op(op, X, labels, 1 + abs(randn(3)), reduction=reduction, ignore_index=-100)


def test_a_loss_whose_labels_are_all_ignored_has_a_zero_gradient():
    (grad,) = gradients("SoftmaxCrossEntropyLoss", X[0], [9, 9, 9], ignore_index=9)
    np.testing.assert_array_equal(grad, 0)
