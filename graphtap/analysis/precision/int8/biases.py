"""Bias correction: a product's bias takes up the mean of what its rounded weight adds."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphtap.analysis.precision.int8.units import output_axis, spread_over_weight
from graphtap.analysis.precision.preparation import weight_of
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array


def bias_of(node: ir.Node) -> ir.Value | None:
    """The vector that only this product adds to each of its output channels, if it has one."""
    weight, bias = weight_of(node, 1), facts.input_at(node, 2)
    if weight is None or facts.attribute(node, "transA"):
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


def mean_shift(node: ir.Node, error: Array, means: Array) -> Array:
    """What an error of the weight adds to the mean of each output channel."""
    terms = np.moveaxis(error * spread_over_weight(node, error.shape, means), output_axis(node), 0)
    return np.asarray(terms.reshape(len(terms), -1).sum(1))
