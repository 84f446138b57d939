"""Finds an expression that combines the samples of a batch, as `h - h.mean(0)` does.

A model with a fixed batch takes other numbers of samples in several runs. Such an expression would
then see the samples of one run, and give another result than on a dynamic batch.
"""

from __future__ import annotations

import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import origin_of
from graphtap.graph.derivative_nodes import derivatives_in
from graphtap.graph.shapes.axis_links import AxisLinks
from graphtap.plan import EXPRESSION

# They work along the axis that their attribute `axis` names, and keep an axis there.
_ALONG_AXIS = operators.named(
    "ArgMax ArgMin Concat Gather GatherElements Hardmax LogSoftmax LpNormalization Softmax Split "
    "TopK"
)
_HARMLESS = operators.BROADCASTING | operators.UNARY | operators.PASS_THROUGH | _ALONG_AXIS
_HARMLESS |= operators.REDUCTIONS | operators.SPATIAL | operators.RESIZES
_HARMLESS |= operators.named(
    "BitwiseAnd BitwiseOr BitwiseXor CumSum Einsum Expand Gemm IsInf IsNaN LayerNormalization "
    "MatMul Slice Tile Trilu"
)


def mixing_expression(source: Source) -> str | None:
    """The name of the first expression that is not known to treat each sample by itself."""
    graph = source.standard.graph
    links = AxisLinks(graph).neighbours
    derivatives = {derivative.node: derivative for derivative in derivatives_in(graph)}
    found: dict[ir.Value, int | None] = {}

    def sample_axis(value: ir.Value) -> int | None:
        if value in found or value not in source.sample_dependent:
            return found.get(value)
        merge = source.axes.merges.get(value)
        return source.axes.batch(value) if merge is None else merge.axis

    for node in topology.all_nodes(graph):
        if not origin_of(node).startswith(EXPRESSION):
            continue
        given = [(x, a) for x in topology.inputs_of(node) if (a := sample_axis(x)) is not None]
        found.update(dict.fromkeys(node.outputs))
        if not given or node.op_type in operators.SHAPE_READERS:
            continue
        y = node.outputs[0]
        if node in derivatives:
            # The gradient at a weight is a sum over the samples.
            x = derivatives[node].x
            kept = [set() if derivatives[node].is_jacobian else {sample_axis(x)} - {None}]
        else:
            kept = [{b for other, b in links.get((x, a), ()) if other is y} for x, a in given]
        same = len(kept[0]) == 1 and all(axes == kept[0] for axes in kept)
        if not same or any(_works_along(node, x, axis) for x, axis in given):
            return origin_of(node).removeprefix(EXPRESSION)
        found.update(dict.fromkeys(node.outputs, *kept[0]))
    return None


def _works_along(node: ir.Node, x: ir.Value, axis: int) -> bool:
    """Whether a node that keeps an axis of its input `x` may still combine positions on it."""
    op, rank = node.op_type, facts.rank_of(x) or 1
    if op not in _HARMLESS:
        return True
    if op in _ALONG_AXIS:
        usual = 0 if op.startswith(("Arg", "Gather")) or op == "Split" else -1
        indexes = op == "Gather" and x is not node.inputs[0]
        return not indexes and bool(facts.attribute(node, "axis", usual) % rank == axis)
    if op == "Tile":
        return (facts.argument(node, 1) or [None] * rank)[axis] != 1
    if op == "Trilu":
        return axis >= rank - 2
    if op in operators.REDUCTIONS or op in ("Slice", "CumSum"):
        axes = facts.int_argument(node, 3 if op == "Slice" else 1)
        return not axes or axis in {a % rank for a in axes}
    return axis != 0 and (op in operators.SPATIAL or op in operators.RESIZES)
