"""Matrix products, Einsum and determinants."""

import itertools

import numpy as np
import pytest

from harness.finite_differences import check_op
from harness.onnx_models import randn


def arrays(shapes):
    return [randn(*shape, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (3,)],
        [(3,), (3, 2)],
        [(3,), (2, 3, 4)],
        [(2, 3), (3,)],
        [(2, 4, 3), (3,)],
        [(2, 4, 3), (3, 5)],
        [(4, 3), (2, 3, 5)],
        [(2, 1, 2, 3), (3, 3, 1)],
        [(0, 2, 3), (3, 4)],
        [(2, 0), (0, 4)],
        [(2, 0, 3), (2, 3, 4)],
    ],
    ids=str,
)
def test_matmul(shapes):
    check_op("MatMul", *arrays(shapes))


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([0, 1], repeat=2)))
def test_gemm(flip_a, flip_b):
    bias = [(), (4,), (2, 1), (2, 4)][2 * flip_a + flip_b]
    shapes = [(3, 2) if flip_a else (2, 3), (4, 3) if flip_b else (3, 4), bias]
    check_op("Gemm", *arrays(shapes), transA=flip_a, transB=flip_b, alpha=0.5, beta=-2.0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("bA, Ac", [(2, 3), (3, 4)]),
        ("ijk->j", [(2, 3, 4)]),
        ("ij->", [(2, 3)]),
        ("i,i", [(3,), (3,)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ii", [(3, 3)]),
        ("iji,j->i", [(2, 3, 2), (3,)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iii->i", [(2, 2, 2)]),
        ("...ij,jk->...ik", [(2, 2, 2, 3), (3, 2)]),
        ("...ij,...jk", [(1, 2, 2, 3), (3, 1, 3, 2)]),
        ("i...j,j...->...i", [(2, 1, 3), (3, 4)]),
        ("i...->i...", [(2, 3)]),
        ("ij,ij->i", [(2, 3), (1, 1)]),
        ("ij,jk,kl->il", [(2, 3), (3, 2), (2, 4)]),
        ("ij,k->k", [(2, 3), (4,)]),
        ("i,->i", [(3,), ()]),
        ("ij,jk->ik", [(0, 3), (3, 2)]),
    ],
)
def test_einsum(equation, shapes):
    check_op("Einsum", *arrays(shapes), equation=equation)


@pytest.mark.parametrize(
    "x", [randn(1, 1), randn(2, 1, 3, 3), np.float32([[1, 2, 3], [2, 4, 6], [1, 0, 1]])]
)
def test_det(x):
    check_op("Det", x)
