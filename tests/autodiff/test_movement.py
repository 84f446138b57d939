"""Operators that move, gather and scatter elements."""

import numpy as np
import pytest

import graphtap as gt
from harness.finite_differences import check_op, gradients, one_node
from harness.onnx_models import randn

X = randn(2, 3, 4)
EMPTY = randn(2, 0, 4)
END = 2**63 - 1
NOTHING = np.array([], np.int64)

CASES = [
    ("Reshape", [X, [0, -1]], {}),
    ("Reshape", [EMPTY, [0, 8]], {"allowzero": 1}),
    ("Flatten", [X], {"axis": -1}),
    ("Squeeze", [X[:1, :1, :1]], {}),
    ("Unsqueeze", [randn(), [0, -1]], {}),
    ("Expand", [X[:, :1], [2, 1, 3, 1]], {}),
    ("Transpose", [X], {}),
    ("Transpose", [X], {"perm": [1, 2, 0]}),
    ("Concat", [X, EMPTY, X[:, :1]], {"axis": -2}),
    ("Concat", [X], {"axis": 0}),
    ("Split", [X, [1, 0, 3]], {"axis": -1, "outputs": 3}),
    ("Split", [X], {"axis": 1, "num_outputs": 2, "outputs": 2}),
    ("Slice", [X, [1, -END], [END, -1]], {}),
    ("Slice", [X, [END], [END], [1]], {}),
    ("Slice", [X, [2], [1], [-1]], {}),
    ("Slice", [X, np.int32([-3]), np.int32([9]), np.int32([2])], {}),
    ("Slice", [X, np.int32([0]), np.int32([9]), np.int32([2]), np.int32([2])], {}),
    ("Slice", [X, [-1], [-END], [1], [-1]], {}),
    ("Slice", [X, [0, 3], [9, 0], [1, 2], [2, -2]], {}),
    ("Slice", [EMPTY, [1], [3], [2]], {}),
    ("Tile", [X, [2, 1, 3]], {}),
    ("Tile", [X, [1, 0, 2]], {}),
    ("Trilu", [X, 1], {"upper": 0}),
    ("Trilu", [X], {}),
    ("ReverseSequence", [X, [3, 2]], {"batch_axis": 0, "time_axis": 1}),
    ("ReverseSequence", [X, [0, 2, 1]], {}),
    ("DepthToSpace", [randn(2, 8, 1, 3)], {"blocksize": 2}),
    ("DepthToSpace", [randn(2, 8, 1, 3)], {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", [randn(1, 3, 2, 4)], {"blocksize": 2}),
    ("SpaceToDepth", [randn(1, 3, 2, 4)], {"blocksize": 2, "mode": "CRD", "opset": 28}),
    ("Compress", [X, [True, False, True]], {"axis": -1}),
    ("Compress", [X, [False, True, True]], {}),
    ("Range", [np.float32(1), np.float32(3.2), np.float32(0.5)], {}),
    ("OneHot", [[[0, -1], [7, 2]], 3, np.float32([2, 5])], {"axis": 1}),
    ("Unique", [X], {}),
    ("Unique", [X], {"axis": 1, "sorted": 0, "outputs": 4}),
    ("TopK", [X, [2]], {"axis": 1, "largest": 0, "outputs": 2}),
    ("Gather", [X, [[0, 0], [-1, 2]]], {"axis": 1}),
    ("Gather", [X, np.int32(-1)], {"axis": -1}),
    ("Gather", [X[0, 0], 1], {}),
    ("Gather", [X, NOTHING], {}),
    ("Gather", [EMPTY, [1, 1]], {"axis": 2}),
    ("GatherElements", [X, [[[0, -1], [0, 2]]]], {"axis": 1}),
    ("GatherND", [X, [[0, 1], [0, 1], [-1, -1]]], {}),
    ("GatherND", [X, [[[1], [1]], [[0], [2]]]], {"batch_dims": 1}),
    ("TensorScatter", [X, X[:, :2] * 2, [1, 0]], {"opset": 24}),
    ("TensorScatter", [X, X[:, :2] * 2, [2, 4]], {"mode": "circular", "opset": 24}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_movement(op, inputs, attrs):
    check_op(op, *inputs, **attrs)


@pytest.mark.parametrize("seed", range(8))
def test_random_slices(seed):
    rng = np.random.default_rng(seed)
    axes = rng.permutation(3)[: rng.integers(1, 4)] - 3 * (seed % 2)
    steps = rng.choice([1] if seed < 3 else [-2, -1, 1, 2, 3], len(axes))
    starts, ends = (np.sign(steps) * rng.integers(*span, len(axes)) for span in [(-7, 2), (3, 7)])
    check_op("Slice", randn(*rng.integers(2, 6, 3)), starts, ends, axes, steps)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("zeros", [False, True])
def test_scatters_with_repeated_indices(reduction, zeros):
    updates = randn(3, 4, seed=1)
    if zeros:
        updates[0, :2] = updates[2, 1:3] = 0
    check_op("ScatterND", X[0], [[1], [0], [-2]], updates, reduction=reduction)
    indices = [[0, 1, 2, -1], [0, 1, 0, 2], [0, 1, 2, 1]]
    check_op("ScatterElements", X[0], indices, updates, reduction=reduction)


def test_a_scattered_maximum_shares_a_tie():
    data, updates = np.float32([1, 5]), np.float32([1, 1, 0])
    found = gradients("ScatterElements", data, [0, 0, 1], updates, cotangent=3, reduction="max")
    np.testing.assert_array_equal(np.concatenate(found), [1, 3, 1, 1, 0])


def test_a_row_that_is_gathered_many_times_gets_every_term():
    (grad,) = gradients("Gather", np.ones((2, 64), np.float16), np.zeros(4100, np.int64))
    np.testing.assert_array_equal(grad, [[4100] * 64, [0] * 64])


def test_the_parts_of_a_split_that_are_not_used_get_zeros():
    model, feeds = one_node("Split", randn(4), [1, 2, 1], outputs=3)
    np.testing.assert_array_equal(gt.extract(model, feeds, grad="y1").grads["x0"], [0, 1, 1, 0])
