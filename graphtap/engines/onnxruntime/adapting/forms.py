"""Forms of nodes that both WebGPU and OpenVINO fail on or get wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.footprint import sizes_of
from graphtap.graph.topology import name_of

_UNUSUAL_GATES = ("activation_alpha", "activation_beta", "clip", "input_forget")
_USUAL_ACTIVATIONS = {"Sigmoid", "Tanh"}
# They take an input whose free size is 0, such as a decoder's first cache.
_TAKE_EMPTY = operators.SHAPE_READERS | operators.named("Concat Constant Identity")


def is_faulty(node: ir.Node) -> bool:
    """Whether the node has a form that is right only on the CPU."""
    match node.op_type:
        case "LSTM" | "GRU" | "RNN":
            own = {*facts.attribute(node, "activations", ())} - _USUAL_ACTIVATIONS
            return bool(own) or any(facts.attribute(node, name) for name in _UNUSUAL_GATES)
        case "MultiHeadAttention":
            # Where there are more keys than queries, they align a causal mask otherwise.
            return bool(facts.attribute(node, "unidirectional"))
        case "Resize":
            return bool(facts.attribute(node, "antialias"))
    return is_reduction_over_no_axes(node)


def is_reduction_over_no_axes(node: ir.Node) -> bool:
    """Whether it should apply its function to each element, where some kernels copy them."""
    return (
        node.op_type in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
        and bool(facts.attribute(node, "noop_with_empty_axes"))
        and not facts.argument(node, 1, "axes", [])
    )


def on_empty_tensors(graph: ir.Graph, feeds: Mapping[str, Any]) -> frozenset[str]:
    """The nodes that may compute with an empty tensor for these feeds, which crashes a provider."""
    sizes = sizes_of(graph, feeds)

    def is_empty(value: ir.Value, node: ir.Node) -> bool:
        shape = (facts.is_float(value) and facts.shape_of(value)) or ()
        if node.op_type in _TAKE_EMPTY:
            return 0 in shape and node.op_type != "Constant"
        # An unknown size counts as large, so that it stays above 0 through a window or a stride.
        return any(dims.evaluate(size, sizes, 2**20) == 0 for size in shape)

    # The tensors whose sizes follow from a selection by value, or from an empty feed of no shape.
    names = empty_feeds(feeds)
    empty = {value for value in graph.inputs if value.shape is None and name_of(value) in names}
    unsized, found = set(empty), set()
    for node in topology.all_nodes(graph):
        # A selection of axes, as a backward graph makes to undo broadcasting, empties nothing.
        data = node.inputs[: 1 if node.op_type in operators.REDUCTIONS else None]
        if node.op_type in operators.DATA_DEPENDENT_SIZE or unsized.intersection(data):
            unsized.update(node.outputs)
            if _sums_over_a_free_size(node) or empty.intersection(node.inputs):
                found.add(name_of(node))
        if any(is_empty(v, node) for v in [*_data_inputs(node), *topology.outputs_of(node)]):
            found.add(name_of(node))
    return frozenset(found)


def empty_feeds(feeds: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of the feeds that have no elements."""
    return {name: x.shape for name, x in feeds.items() if 0 in getattr(x, "shape", ())}


def _sums_over_a_free_size(node: ir.Node) -> bool:
    if node.op_type not in ("MatMul", "Gemm"):
        return node.op_type == "Einsum"
    shape = facts.shape_of(topology.inputs_of(node)[0])
    return not shape or not isinstance(shape[0 if facts.attribute(node, "transA") else -1], int)


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    """Resize's settings are left out, since exporters give an empty tensor for an absent one."""
    return topology.inputs_of(node)[: 1 if node.op_type in operators.RESIZES else None]
