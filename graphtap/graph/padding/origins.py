"""Follows each axis of each input forward, to tell which inputs an axis of a tensor runs along.

Two sequences can have one size, or one name for their sizes, and still differ in their padding.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import onnx_ir as ir

from graphtap.graph import operators, topology
from graphtap.graph.facts import attribute, shape_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axis_links import Axis, links_of


class Part(enum.Enum):
    """Which part of an axis an input fills, after any Concat."""

    WHOLE = enum.auto()
    FIRST = enum.auto()
    LAST = enum.auto()
    INNER = enum.auto()


class Origin(NamedTuple):
    """An axis of an input, as a part of another axis."""

    value: ir.Value
    axis: int
    part: Part = Part.WHOLE


def size_of(axis: Axis | Origin) -> dims.Dim:
    return (shape_of(axis[0]) or ())[axis[1]]


def axes_of(value: ir.Value) -> list[Axis]:
    return [(value, axis) for axis in range(len(shape_of(value) or ()))]


class AxisOrigins:
    """The origins of every axis of a graph. The tensors in `made` count as inputs too."""

    def __init__(self, graph: ir.Graph, made: Collection[ir.Value] = ()) -> None:
        self._made = made
        self._traced: dict[Axis, set[Origin]] = defaultdict(set)
        # Where no link leads to an axis, its dynamic size suggests origins.
        self._guessed: dict[Axis, set[Origin]] = defaultdict(set)
        self._by_size: dict[dims.Dim, set[Origin]] = defaultdict(set)
        self._behind = {value: frozenset([value]) for value in graph.inputs}
        for axis in (axis for value in graph.inputs for axis in axes_of(value)):
            self._traced[axis].add(Origin(*axis))
            if isinstance(size := size_of(axis), dims.Sym):
                self._by_size[size].add(Origin(*axis))
        for node in graph:
            self._visit(node)

    def traced(self, axis: Axis) -> set[Origin]:
        """The origins that operators link to an axis."""
        return self._traced.get(axis, set())

    def likely(self, axis: Axis) -> set[Origin]:
        """The traced origins, or else the input axes that have the same dynamic size."""
        return self.traced(axis) or self._guessed.get(axis, set())

    def inputs_behind(self, value: ir.Value) -> frozenset[ir.Value]:
        """The inputs whose contents reach a tensor."""
        return self._behind.get(value, frozenset())

    def _visit(self, node: ir.Node) -> None:
        bodies = topology.subgraphs(node)
        links = [(b, a) if a[0].producer() is node else (a, b) for a, b in links_of(node)]
        read = [] if node.op_type in operators.SHAPE_READERS else topology.inputs_of(node)
        for body in bodies:
            self._derive(body.inputs, read)
            for source, target in links:
                if target[0] in body.inputs:
                    self._flow(source, target)
            for inner in body:
                self._visit(inner)
        self._derive(node.outputs, [*read, *(value for body in bodies for value in body.outputs)])
        links = [link for link in links if link[1][0].producer() is node]
        for source, target in links:
            self._flow(source, target, _part(node, source))
        linked = {axis for link in links for axis in link}
        lost = [axis for value in read[:1] for axis in axes_of(value) if axis not in linked]
        for target in (axis for value in node.outputs for axis in axes_of(value)):
            if target not in linked:
                self._recover(node, lost, target)
            if target[0] in self._made:
                self._traced[target].add(Origin(*target))
            if not self.likely(target) and (same := self._by_size.get(size_of(target))):
                behind = self.inputs_behind(target[0])
                self._guessed[target] = {o for o in same if o.value in behind} or set(same)

    def _derive(self, values: Iterable[ir.Value], read: Iterable[ir.Value]) -> None:
        behind = frozenset[ir.Value]().union(*map(self.inputs_behind, read))
        self._behind.update(dict.fromkeys(values, behind))

    def _flow(self, source: Axis, target: Axis, part: Part = Part.WHOLE) -> None:
        if size_of(target) != 1:
            for table in (self._traced, self._guessed):
                if origins := table.get(source):
                    table[target].update([_within(origin, part) for origin in origins])

    def _recover(self, node: ir.Node, lost: list[Axis], target: Axis) -> None:
        """Give an axis that has no link the origins of the input axes that went into it."""
        size = size_of(target)
        same = [axis for axis in lost if size_of(axis) == size and isinstance(size, dims.Sym)]
        for source in same:
            self._flow(source, target)
        if same or size == 1 or node.op_type not in operators.RESHAPES:
            return
        for table in (self._traced, self._guessed):
            origins = {origin for source in lost for origin in table.get(source, ())}
            whole = {origin for origin in origins if size_of(origin) == size}
            table[target] |= whole or {o for o in origins if _may_hold(size, size_of(o))}


def _may_hold(merged: dims.Dim, size: dims.Dim) -> bool:
    """Whether a reshape can have merged an axis of `size` into one of size `merged`."""
    if dims.shown(merged) is None:
        return True
    if isinstance(size, int):
        return dims.divide_exactly(merged, size) is not None
    return not dims.symbols(size).isdisjoint(dims.symbols(merged))


def _part(node: ir.Node, source: Axis) -> Part:
    """Which part of its output's axis a node fills with this axis of an input."""
    value, axis = source
    if operators.float_equivalent(node.op_type) != "Concat":
        return Part.WHOLE
    parts = operators.operands(node)
    if len(parts) == 1 or axis != attribute(node, "axis", 0) % len(axes_of(value)):
        return Part.WHOLE
    return Part.LAST if value is parts[-1] else Part.FIRST if value is parts[0] else Part.INNER


def _within(origin: Origin, part: Part) -> Origin:
    if part in (Part.WHOLE, origin.part):
        return origin
    return origin._replace(part=part if origin.part is Part.WHOLE else Part.INNER)
