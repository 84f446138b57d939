"""Bias correction: a product's bias takes up the mean of what its rounded weight adds."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphtap.analysis.precision.int8.units import output_axis
from graphtap.analysis.precision.preparation import weight_of
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array


def bias_of(node: ir.Node) -> ir.Value | None:
    """The vector that only this product adds to each of its output channels, if it has one."""
    weight, bias = weight_of(node, 1), facts.input_at(node, 2)
    is_plain = all(facts.attribute(node, name, 1.0) == 1 for name in ("alpha", "beta"))
    if weight is None or not is_plain or facts.attribute(node, "transA"):
        return None
    if node.op_type == "MatMul" and not node.outputs[0].is_graph_output():
        after = [x for x in node.outputs[0].consumers() if x.op_type == "Add"]
        sole = after if len(node.outputs[0].uses()) == 1 else []
        bias = next(
            (x for add in sole for x in topology.inputs_of(add) if x.is_initializer()), None
        )
    if bias is None or len(bias.uses()) > 1 or node.op_type == "ConvTranspose":
        return None
    first = node.op_type == "Conv" or facts.attribute(node, "transB")
    return bias if facts.shape_of(bias) == (weight.shape[0 if first else -1],) else None


def channel_means(node: ir.Node, x: Array) -> Array:
    """The mean of each channel of a product's input."""
    axis = 1 if node.op_type == "Conv" else x.ndim - 1
    return np.asarray(x.mean(tuple(other for other in range(x.ndim) if other != axis)))


def spread_means(node: ir.Node, shape: tuple[int, ...], means: Array) -> Array:
    """The mean of what each element of the weight multiplies, in a shape that broadcasts to it."""
    if node.op_type != "Conv":
        return means[None] if facts.attribute(node, "transB") else means[:, None]
    groups = facts.attribute(node, "group", 1)
    rows = np.repeat(means.reshape(groups, -1), shape[0] // groups, 0)
    return np.expand_dims(rows, tuple(range(2, len(shape))))


def mean_shift(node: ir.Node, error: Array, means: Array) -> Array:
    """What an error of the weight adds to the mean of each output channel."""
    terms = np.moveaxis(error * spread_means(node, error.shape, means), output_axis(node), 0)
    return np.asarray(terms.reshape(len(terms), -1).sum(1))


def corrected_gradient(node: ir.Node, weight: Array, bias: Array, means: Array) -> Array:
    """From the gradients of a weight and its bias, the weight's if the bias is corrected for it."""
    by_channel = np.expand_dims(bias, tuple(range(1, weight.ndim))).swapaxes(0, output_axis(node))
    return np.asarray(weight - by_channel * spread_means(node, weight.shape, means))
