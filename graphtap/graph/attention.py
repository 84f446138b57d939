"""Finds attention, as a fused operator or written out as products and a softmax."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from graphtap.graph import facts, operators, patterns, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.shapes import dims

_BatchAxis: TypeAlias = Callable[[ir.Value], int | None]
_PRODUCTS = operators.MATMULS | {"Einsum"}
# The operators that scale, mask, round or rearrange the scores on their way.
_BETWEEN = operators.PASS_THROUGH | operators.with_forms("Add Sub Mul Div Max Tanh Where")
# The operators that a mask is built with.
_MASKING = _BETWEEN | operators.with_forms(
    "Expand Slice Concat Tile Trilu Gather ScatterND Min Clip"
)
_FARTHEST = 12
_SCORES = patterns.through(patterns.any_op(_PRODUCTS).named("scores"), _BETWEEN, _FARTHEST)
_SOFTMAX = patterns.op("Softmax", _SCORES).named("softmax")
_WEIGHTS = patterns.through(_SOFTMAX, _BETWEEN, _FARTHEST).named("weights")
_WRITTEN_OUT = patterns.any_op(_PRODUCTS, _WEIGHTS)


@dataclass(frozen=True)
class Attention:
    """One attention of a graph.

    `node` is a softmax, whose output is the map, or a fused operator, which keeps it inside.
    """

    node: ir.Node
    heads: int | None
    # The values that the attention map weighs.
    values: ir.Value


def attentions(
    graph: ir.Graph, kinds: Mapping[ir.Value, Kind], batch_axis: _BatchAxis
) -> dict[ir.Node, Attention]:
    """The attentions of a graph, in forward order."""
    found = {}
    for node, values in attended_values(graph, kinds).items():
        fused = node.op_type in operators.ATTENTION
        heads = _fused_heads(node) if fused else _heads(graph, batch_axis, node.outputs[0])
        found[node] = Attention(node, heads, values)
    return found


def attended_values(graph: ir.Graph, kinds: Mapping[ir.Value, Kind]) -> dict[ir.Node, ir.Value]:
    """For each attention's softmax or fused operator, the values that it weighs."""

    def data(inputs: Iterable[ir.Value | None]) -> list[ir.Value]:
        return [value for value in inputs if value is not None and kinds[value] is Kind.DATA]

    found: dict[ir.Node, ir.Value] = {}
    for node in topology.all_nodes(graph):
        if node.op_type in operators.ATTENTION:
            found[node] = (data(node.inputs[:3]) or topology.inputs_of(node))[-1]
        elif node.op_type in _PRODUCTS and len(operands := data(node.inputs)) > 1:
            for match in patterns.matches(_WRITTEN_OUT, node.outputs[0]):
                if len(data(match.node("scores").inputs)) > 1:
                    others = (v for v in operands if v.producer() is not match.node("weights"))
                    softmax = match.node("softmax")
                    found.setdefault(softmax, next(others, topology.inputs_of(softmax)[0]))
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


def _fused_heads(node: ir.Node) -> int | None:
    heads = facts.attribute(node, "num_heads") or facts.attribute(node, "q_num_heads")
    match facts.shape_of(topology.inputs_of(node)[0]):
        case (_, int(own), _, _):
            return heads or own
    return heads or None


def _heads(graph: ir.Graph, batch_axis: _BatchAxis, weights: ir.Value) -> int | None:
    match facts.shape_of(weights):
        case (_, int(heads), _, _):
            return heads
        case (merged, _, _):
            inputs = [(v, batch_axis(v)) for v in graph.inputs]
            batches = [(facts.shape_of(v) or ())[axis] for v, axis in inputs if axis is not None]
            each = dims.divide_exactly(merged, batches[0]) if batches else None
            return each if isinstance(each, int) else None
    return None
