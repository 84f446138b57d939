"""Finds the expressions that reorder samples or tokens, so that the model's mask does not fit."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.builder import origin_of
from graphtap.plan import EXPRESSION

# The operators that can put the elements along their `axis` in another order, with its default.
_DEFAULT_AXIS = {"Concat": 0, "Gather": 0, "GatherElements": 0, "TopK": -1}


def is_reordered(value: ir.Value, axes: Iterable[int]) -> bool:
    """Whether the expression behind `value` may reorder one of these axes, known by its size."""
    sizes = [(facts.shape_of(value) or ())[axis] for axis in axes]
    pending, seen = [value], set[ir.Node]()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or not origin_of(node).startswith(EXPRESSION):
            continue
        seen.add(node)
        shape = facts.shape_of(node.outputs[0]) or ()
        own = [shape[axis] for axis in _reordered_axes(node) if -len(shape) <= axis < len(shape)]
        if len(shape) > 1 and any(size != 1 and size in sizes for size in own):
            return True
        pending += topology.inputs_of(node)
    return False


def _reordered_axes(node: ir.Node) -> list[int]:
    if node.op_type == "Slice":
        steps = facts.int_argument(node, 4) or []
        axes = facts.int_argument(node, 3) or range(len(steps))
        return [axis for axis, step in zip(axes, steps, strict=False) if step < 0]
    # A single index removes the axis, and leaves the others as they are.
    if node.op_type == "Gather" and facts.rank_of(topology.inputs_of(node)[1]) == 0:
        return []
    default = _DEFAULT_AXIS.get(node.op_type)
    return [] if default is None else [facts.attribute(node, "axis", default)]
