"""Finds the parts of a tensor that a Concat has joined, such as a detector's boxes and scores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.graph import facts, operators
from graphtap.graph.scores import ScoreKind, score_kind
from graphtap.graph.shapes.axis_links import links_of

# An axis that passes through these with its size keeps its order too, so a join still shows.
_TRANSPARENT = (
    operators.PASS_THROUGH | operators.SLICES | operators.UNARY | operators.named("Pad Tile")
)


@dataclass(frozen=True)
class Branch:
    """The places from `start` to `stop` along an axis, and what kind of numbers they hold."""

    start: int
    stop: int
    kind: ScoreKind


def joined_branches(value: ir.Value) -> dict[int, list[Branch]]:
    """The branches along each axis of a tensor that has several, of known sizes."""
    found = {axis: _along(value, axis) for axis in range(facts.rank_of(value) or 0)}
    return {axis: branches for axis, branches in found.items() if len(branches) > 1}


def _along(value: ir.Value, axis: int) -> list[Branch]:
    """The branches along one axis. It is empty if the size of the axis is not known."""
    size = (facts.shape_of(value) or ())[axis]
    if not isinstance(size, int):
        return []
    whole = [Branch(0, size, score_kind(value))]
    if whole[0].kind is not ScoreKind.LOGITS:
        # Probabilities share one scale, wherever they come from.
        return whole
    while (node := value.producer()) is not None and node.op_type in _TRANSPARENT:
        before = [end for end in _linked(node, value, axis) if end[0] is node.inputs[0]]
        if not before or (facts.shape_of(before[0][0]) or ())[before[0][1]] != size:
            return whole
        value, axis = before[0]
    if node is None or operators.float_equivalent(node.op_type) != "Concat":
        return whole
    rank, parts = facts.rank_of(value), operators.operands(node)
    if not rank or any(facts.rank_of(part) != rank for part in parts):
        return whole
    inner = [_along(part, axis) for part in parts]
    if facts.attribute(node, "axis") % rank != axis:
        # The scales of a detector are joined along its anchors, and each has the same branches.
        return inner[0] if inner[0] and inner.count(inner[0]) == len(inner) else whole
    found: list[Branch] = []
    for branches in inner:
        offset = found[-1].stop if found else 0
        found += [Branch(x.start + offset, x.stop + offset, x.kind) for x in branches]
    found = [branch for branch in found if branch.stop > branch.start]
    return found if found and found[-1].stop == size else whole


def _linked(node: ir.Node, value: ir.Value, axis: int) -> Iterator[tuple[ir.Value, int]]:
    for link in links_of(node):
        for own, other in (link, link[::-1]):
            if own[0] is value and own[1] == axis:
                yield other
