"""Blocks that are found from a model's wiring."""

import networkx as nx
import numpy as np
import pytest
from onnx import helper

import graphtap as gt
from graphtap.analysis.structure import grouping
from graphtap.analysis.structure.boxes import boxes_of
from graphtap.analysis.structure.tree import Tree
from harness.onnx_models import build, parse, randn
from tests.render.commands import flat_transformer


def grouped(model, most):
    root = boxes_of(Tree(gt.load(model).source), {})
    grouping.group(root, most)
    return root


def test_blocks_are_named_by_what_they_do():
    text = """g (float[1,4,8,8] x) => (y) { a = Conv(x, w) s = Sigmoid(a) b = Mul(a, s)
        d = Conv<group=4>(b, each) r = Relu(d)
        p = GlobalAveragePool(r) q = Conv(p, w) g = Sigmoid(q) e = Mul(r, g)
        f = Conv(e, w) h = Conv(f, w) i = Add(e, h) j = Relu(i)
        k = Conv(j, w) l = MaxPool<kernel_shape=[1,1]>(j) y = Concat<axis=1>(k, l) }"""
    root = grouped(parse(text, weights={"w": randn(4, 4, 1, 1), "each": randn(4, 1, 1, 1)}), 6)
    assert [(box.title, len(box.leaves())) for box in root.inside[1:-1]] == [
        ("Conv + SiLU", 3),
        ("Depthwise conv + Relu", 2),
        ("Squeeze-excite", 4),
        ("Residual block", 4),
        ("Parallel branches", 3),
    ]


def test_a_layer_without_a_class_is_described_by_its_wiring():
    model = flat_transformer(2)[0]
    model.graph.node[0].name = "/words/Gather"
    for at, node in enumerate(model.graph.node[1:]):
        node.name = f"/h.{at // 15}/{node.name}"
    _, _, first, second, _ = grouped(model, 30).inside
    assert grouping.purpose(first) == grouping.purpose(second) == "Transformer block"


@pytest.mark.parametrize("seed", range(6))
def test_any_wiring_gives_small_groups_without_cycles(seed):
    random, nodes = np.random.default_rng(seed), []
    for at in range(150):
        op = str(random.choice(["MatMul", "Relu", "Add", "Add", "Mul", "Identity"]))
        read = [f"t{max(at + 1 - random.geometric(0.9 - 0.15 * seed), 0)}" for _ in range(2)]
        read = {"MatMul": [read[0], "w"], "Relu": read[:1], "Identity": read[:1]}.get(op, read)
        nodes.append(helper.make_node(op, read, [f"t{at + 1}"], f"n{at}"))
    model = build(nodes, {"t0": [1, 4]}, ["t150"], {"w": randn(4, 4)})
    root = grouped(model, 10)
    assert sorted(box.path for box in root.leaves() if box.node) == sorted(n.name for n in nodes)
    for box in root.walk():
        home = {leaf: part for part in box.inside for leaf in part.leaves()}
        arrows = [(home[s], home[leaf]) for leaf in home for s in leaf.sources if s in home]
        assert nx.is_directed_acyclic_graph(nx.DiGraph([(a, b) for a, b in arrows if a is not b]))
        assert sum(not part.is_end for part in box.inside) <= 10
    assert "<svg" in gt.draw(model).svg


def test_a_product_after_a_long_path_is_no_gate():
    convs = " ".join(f"t{at + 1} = Conv(t{at}, w)" for at in range(8))
    text = f"g (float[1,4,8,8] x) => (y) {{ t0 = Conv(x, w) {convs} y = Mul(t0, t8) }}"
    root = grouped(parse(text, weights={"w": randn(4, 4, 1, 1)}), 30)
    assert grouping.purpose(root) == "Conv ×9"


def test_layers_without_a_class_are_counted_by_their_names():
    text = """g (float[1,4] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w)
        y = MatMul(c, w) }"""
    model = parse(text, weights={"w": randn(4, 4)})
    for at, node in enumerate(model.graph.node):
        node.name = f"/experts.{at // 2}/fc{at % 2}/MatMul"
    assert grouping.contents_of(grouped(model, 30).inside[1:-1]) == "experts ×2"


def test_a_box_has_the_shape_that_only_the_sizes_tell():
    text = "g (float[1,A,4] x, float[1,B,4] mask) => (y) { y = Add(x, mask) }"
    tree = Tree(gt.load(parse(text)).source)
    assert {box.shape for box in boxes_of(tree, {"A": 7, "B": 7}).walk()} == {(1, 7, 4)}
    assert "?" not in gt.draw(parse(text), dims={"A": 7, "B": 7}).svg.partition("<svg")[2]
