"""Parts of a graph."""

import numpy as np
import onnx_ir as ir
import pytest

import graphtap as gt
from graphtap.graph import subgraph
from harness.onnx_models import parse, randn, run_plain

# `y` has the contents of `other`, and only the shape of `b`.
MODEL = """g (float[N,2] x, float[M] other) => (float[] y) {
    a = Relu(x)  b = Neg(a)  shape = Shape(b)  y = Reshape(other, shape) }"""


@pytest.fixture
def source():
    return gt.load(parse(MODEL)).source


def names(values):
    return {value.name for value in values}


def test_a_shape_needs_nodes_to_run_but_passes_no_contents(source):
    x, a, b, y = (source.values[name] for name in "xaby")
    assert {n.op_type for n in subgraph.nodes_behind([y])} == {"Relu", "Neg", "Shape", "Reshape"}
    assert {n.op_type for n in subgraph.nodes_behind([y, b], [a, b])} == {"Neg", "Shape", "Reshape"}
    assert names(subgraph.made_from([y])) == {"y", "other", "shape"}
    assert names(subgraph.made_from([b], [a])) == {"a", "b"}
    assert names(subgraph.made_from([b], [b])) == {"b"}
    assert names(subgraph.reached_by(source.standard.graph, [x])) == {"x", "a", "b"}


def test_an_excerpt_computes_each_step_from_the_given_tensors(source):
    x, a, b = (source.values[name] for name in "xab")
    part = ir.to_proto(subgraph.excerpt(source.standard, [a, b], {x, a}))
    feeds = {subgraph.GIVEN + "x": randn(3, 2), subgraph.GIVEN + "a": randn(3, 2, seed=1)}
    found = run_plain(part, feeds)
    np.testing.assert_array_equal(found["a"], np.maximum(randn(3, 2), 0))
    np.testing.assert_array_equal(found["b"], -randn(3, 2, seed=1))
