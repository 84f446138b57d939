"""Finds attention where an exporter has spelled it out as products and a softmax."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.shape_rules import operators

FUSED = operators("Attention QAttention MultiHeadAttention GroupQueryAttention")
_PRODUCTS = operators("MatMul FusedMatMul Einsum MatMulInteger QLinearMatMul")
# What scales, masks, rounds or rearranges the scores on their way.
_BETWEEN = operators(
    "Add Sub Mul Div Max Tanh Where Cast CastLike Identity Dropout Reshape Flatten Transpose "
    "Squeeze Unsqueeze QuantizeLinear DequantizeLinear DynamicQuantizeLinear"
)
_MASKING = _BETWEEN | operators("Expand Slice Concat Tile Trilu Gather ScatterND Min Clip")
_FARTHEST = 12


@dataclass(frozen=True)
class Attention:
    """`node` is a softmax, whose output is the map, or a fused operator, which keeps it inside."""

    node: ir.Node
    heads: int | None
    # What the map weighs.
    values: ir.Value


def attentions(source: Source, kinds: Mapping[ir.Value, Kind]) -> dict[ir.Node, Attention]:
    """Those of the standard graph, in forward order."""
    found = {}
    for node in topology.all_nodes(source.standard.graph):
        inputs = topology.inputs_of(node)
        if node.op_type in FUSED:
            data = [value for value in inputs[:3] if kinds[value] is Kind.DATA] or inputs
            found[node] = Attention(node, _fused_heads(node), data[-1])
        elif node.op_type == "Softmax" and _product(node, ir.Node.predecessors, kinds):
            way = _product(node, ir.Node.successors, kinds)
            if way is not None:
                operands = (v for v in topology.inputs_of(way[1]) if kinds[v] is Kind.DATA)
                values = next((v for v in operands if v.producer() is not way[0]), inputs[0])
                found[node] = Attention(node, _heads(source, node.outputs[0]), values)
    return found


def masked(found: Iterable[ir.Node], kinds: Mapping[ir.Value, Kind]) -> dict[str, bool]:
    """The tensors that may hold an attention's mask, and whether they hold its scores too."""
    pending = [
        value
        for node in found
        for value in (node.inputs[:1] if node.op_type == "Softmax" else node.inputs[3:])
        if value is not None
    ]
    seen: set[ir.Value] = set()
    scores: list[ir.Value] = []
    while pending:
        value = pending.pop()
        node = value.producer()
        if node and node.op_type in _PRODUCTS:
            scores.append(value)
        elif value not in seen:
            seen.add(value)
            if node and (node.op_type in _MASKING or kinds[value] is not Kind.DATA):
                pending += topology.inputs_of(node)
    mixed: set[ir.Value] = set()
    while scores:
        after = seen.intersection(v for n in scores.pop().consumers() for v in n.outputs) - mixed
        mixed |= after
        scores += after
    return {topology.name_of(value): value in mixed for value in seen}


def _product(
    start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]], kinds: Mapping[ir.Value, Kind]
) -> tuple[ir.Node, ir.Node] | None:
    """The nearest product of data with data, after the node that leads to it."""
    queue, seen = deque([(start, 0)]), {start}
    while queue:
        node, distance = queue.popleft()
        for other in step(node):
            data = [value for value in topology.inputs_of(other) if kinds[value] is Kind.DATA]
            if other.op_type in _PRODUCTS and len(data) > 1:
                return node, other
            if other.op_type in _BETWEEN and other not in seen and distance < _FARTHEST:
                seen.add(other)
                queue.append((other, distance + 1))
    return None


def _fused_heads(node: ir.Node) -> int | None:
    heads = facts.attribute(node, "num_heads") or facts.attribute(node, "q_num_heads")
    match facts.shape_of(topology.inputs_of(node)[0]):
        case (_, int(own), _, _):
            return heads or own
    return heads or None


def _heads(source: Source, weights: ir.Value) -> int | None:
    match facts.shape_of(weights):
        case (_, int(heads), _, _):
            return heads
        case (merged, _, _):
            inputs = [(v, source.axes.batch(v)) for v in source.standard.graph.inputs]
            batches = [(facts.shape_of(v) or ())[axis] for v, axis in inputs if axis is not None]
            each = dims.divide_exactly(merged, batches[0]) if batches else None
            return each if isinstance(each, int) else None
    return None
