"""Graphs of any number of nodes on tensors of 8 floats, and ports of them."""

import numpy as np
import onnx
from onnx import helper

from harness.onnx_models import build, randn, run_plain

SHAPES = ("chain", "residual", "wide", "identical", "identical wide")
X = {"x": randn(1, 8)}


def graph(shape, count, wrong=None, quantised=False):
    """A model of about `count` nodes, in layers of a MatMul `p{i}`, an Add and an activation.

    The weight of the layer `wrong` is scaled. In the identical graphs, all layers have equal
    weights and give equal values. `quantised` rounds each layer's result to 8 bits.
    """
    nodes, weights, ends, source = [], {}, [], "x"

    def add(operator, inputs, name, **attributes):
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    for i in range(layers(shape, count)):
        seed = 0 if shape.startswith("identical") else i
        weight, bias = np.linalg.qr(randn(8, 8, seed=seed))[0], randn(8, seed=seed + 1)
        if shape == "identical":
            # Every layer undoes what its MatMul does to one positive vector.
            start = X["x"][0] if i == 0 else np.abs(X["x"][0])
            weight = weight / 2
            bias = np.abs(X["x"][0]) - start @ weight
        weights[f"w{i}"], weights[f"b{i}"] = weight * (1.5 if i == wrong else 1), bias
        total = add("Add", [add("MatMul", [source, f"w{i}"], f"p{i}"), f"b{i}"], f"z{i}")
        result = add("Relu" if shape == "identical" else "Tanh", [total], f"a{i}")
        if quantised:
            weights |= {"step": np.float32(1 / 64), "zero": np.int8(0)}
            integers = add("QuantizeLinear", [result, "step", "zero"], f"q{i}")
            result = add("DequantizeLinear", [integers, "step", "zero"], f"d{i}")
        if shape == "residual":
            weights["decay"] = np.float32(0.5)
            result = add("Add", [result, add("Mul", [source, "decay"], f"k{i}")], f"h{i}")
        ends.append(result)
        source = "x" if shape.endswith("wide") else result
    add("Concat", ends if shape.endswith("wide") else ends[-1:], "y", axis=1)
    return build(nodes, {"x": [1, 8]}, ["y"], weights)


def layers(shape, count):
    return count // (5 if shape == "residual" else 3)


def recorded(model):
    """Every activation of a model, in order, from ONNX Runtime."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=n.output[0]) for n in model.graph.node)
    return run_plain(copy, X, optimise=False)
