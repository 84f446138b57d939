"""Computes an expression of arrays, through a model that takes them as its inputs."""

import numpy as np
from numpy.testing import assert_allclose
from onnx import helper

import graphtap as gt
from harness.onnx_models import build


def model_of(arrays, dynamic=False):
    """With `dynamic`, each size above 1 is a named dimension, and equal sizes share a name."""

    def declared(array):
        return array.dtype, [f"n{n}" if dynamic and n > 1 else n for n in array.shape]

    first = next(iter(arrays))
    nodes = [helper.make_node("Identity", [first], ["unused"])]
    return gt.load(build(nodes, {name: declared(a) for name, a in arrays.items()}, ["unused"]))


def evaluate(expression, model, arrays):
    return model.tap({"result": expression}, outputs=False)(arrays).values["result"]


def assert_as_numpy(found, expected, expression):
    """The values, the shape and the type are NumPy's, and the expression announced the last two."""
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), expression
    assert expression.dtype == expected.dtype
    sizes = zip(expression.shape, expected.shape, strict=True)
    assert all(own == size for own, size in sizes if isinstance(own, int))
    if expected.dtype.kind == "f":
        tolerance = 2e-3 if expected.dtype == np.float16 else 2e-5
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=str(expression))
    else:
        assert found.tolist() == expected.tolist(), expression
