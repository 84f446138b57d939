"""Links the axes of tensors that mean the same, such as a Transpose's input and output axes.

Sizes can coincide, so they decide nothing. Each operator links axes of its inputs and outputs, and
a role, such as "the samples", spreads along the links from the axes where it is certain.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from graphtap.graph import operators, topology
from graphtap.graph.facts import attribute, int_argument, rank_of, shape_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim, Shape

Axis: TypeAlias = tuple[ir.Value, int]
_AxisPair: TypeAlias = tuple[Axis, Axis]

# No axis of their output continues an axis of their input.
_UNLINKED = operators.named("Shape ConstantOfShape NonZero NonMaxSuppression GatherND Range")
_DROP_OR_ADD_AXES = operators.REDUCTIONS | operators.ARG_REDUCTIONS | {"Squeeze", "Unsqueeze"}


class AxisLinks:
    """The links of a graph whose facts are inferred."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.neighbours: dict[Axis, list[Axis]] = defaultdict(list)
        for node in topology.all_nodes(graph):
            for a, b in links_of(node):
                self.neighbours[a].append(b)
                self.neighbours[b].append(a)

    def spread(self, seeds: Iterable[Axis]) -> dict[ir.Value, list[int]]:
        """Each tensor's axes that the seeds reach, the nearest first."""
        queue = deque(dict.fromkeys(seeds))
        seen = set(queue)
        found: dict[ir.Value, list[int]] = defaultdict(list)
        while queue:
            value, axis = at = queue.popleft()
            found[value].append(axis)
            fresh = [other for other in self.neighbours.get(at, ()) if other not in seen]
            seen.update(fresh)
            queue.extend(dict.fromkeys(fresh))
        return dict(found)

    def spread_with_size(self, seeds: list[Axis]) -> dict[ir.Value, list[int]]:
        """Like `spread`, but a seed's dynamic size also marks the axes that no link reaches.

        An axis whose size cannot be a seed's is left out.
        """
        sizes = {(shape_of(value) or ())[axis] for value, axis in seeds}
        dynamic = {dim for dim in sizes if isinstance(dim, dims.Sym)}
        marked = [
            (value, axis)
            for value in topology.all_values(self._graph)
            for axis, dim in enumerate(shape_of(value) or ())
            if dim in dynamic
        ]
        return {
            value: kept
            for value, axes in self.spread(seeds + marked).items()
            if (kept := [a for a in axes if _may_be((shape_of(value) or ())[a], sizes)])
        }


def _may_be(dim: Dim, sizes: set[Dim]) -> bool:
    return dim in sizes or (
        isinstance(dim, dims.Sym) and not any(isinstance(s, int) for s in sizes)
    )


def links_of(node: ir.Node) -> Iterator[_AxisPair]:
    """The pairs of axes that one node links."""
    try:
        for (a, i), (b, j) in _candidate_links(node):
            left, right = shape_of(a), shape_of(b)
            if left and right and -len(left) <= i < len(left) and -len(right) <= j < len(right):
                yield (a, i % len(left)), (b, j % len(right))
    except (IndexError, TypeError, ZeroDivisionError):
        # The node is malformed. If it ever runs, the runtime says how.
        return


def _aligned(a: ir.Value, b: ir.Value, axes: Iterable[int] | None = None) -> Iterator[_AxisPair]:
    if axes is None:
        axes = range(rank_of(a) or 0) if rank_of(a) == rank_of(b) else ()
    return (((a, axis), (b, axis)) for axis in axes)


def _candidate_links(node: ir.Node) -> Iterator[_AxisPair]:
    if topology.subgraphs(node):
        yield from _control_links(node)
        return
    inputs, op = operators.operands(node), operators.float_equivalent(node.op_type)
    if not inputs or not node.outputs or not (out := shape_of(y := node.outputs[0])):
        return
    x = inputs[0]
    shape = shape_of(x) or ()
    if op in operators.BROADCASTING or op == "Expand":
        for value in inputs[:1] if op == "Expand" else inputs:
            own = shape_of(value) or ()
            yield from _aligned(
                value, y, (a for a in range(-len(own), 0) if own[a] != 1 or out[a] == 1)
            )
    elif op == "Transpose":
        perm = attribute(node, "perm") or range(len(out))[::-1]
        yield from (((x, source), (y, axis)) for axis, source in enumerate(perm))
    elif op in _DROP_OR_ADD_AXES:
        yield from _dropped_axes(node, x, y)
    elif op in operators.RESHAPES:
        yield from (((x, a), (y, b)) for a, b in _reshaped(shape, out))
    elif op == "Gather":
        axis = attribute(node, "axis", attribute(node, "gather_axis", 0)) % max(len(shape), 1)
        yield from _aligned(x, y, [*range(axis), *range(axis + 1 - len(shape), 0)])
        yield from (((inputs[1], a), (y, axis + a)) for a in range(rank_of(inputs[1]) or 0))
    elif op in ("MatMul", "Gemm"):
        rows = (x, -1 if attribute(node, "transA", 0) else -2)
        yield from [(rows, (y, -2)), *_aligned(x, y, range(-len(shape), -2))]
        if op == "MatMul" and node.op_type not in operators.PACKED_MATMULS:
            yield from _aligned(inputs[1], y, range(-(rank_of(inputs[1]) or 0), -2))
            yield (inputs[1], -2 if attribute(node, "transB", 0) else -1), (y, -1)
    elif op in operators.RECURRENT:
        batch_first = attribute(node, "layout", 0)
        yield from [((x, 0), (y, 0)), ((x, 1), (y, 1 if batch_first else 2))]
        for state in [*node.outputs[1:], *(v for v in node.inputs[5:7] if v is not None)]:
            yield from _aligned(x, state, [0 if batch_first else 1])
    elif op in operators.FUSED_EMBEDDINGS:
        for ids in (value for value in node.inputs[:2] if value is not None):
            yield from (link for made in node.outputs[::2] for link in _aligned(ids, made, [0, 1]))
        yield from (link for count in node.outputs[1:2] for link in _aligned(x, count, [0]))
    elif op == "Einsum":
        yield from _einsum_links(node, y)
    elif op == "Concat":
        yield from (link for value in inputs for link in _aligned(value, y))
    elif op not in _UNLINKED:
        for value in node.outputs:
            yield from _aligned(x, value, None if rank_of(value) == len(shape) else [0])


def _dropped_axes(node: ir.Node, x: ir.Value, y: ir.Value) -> Iterator[_AxisPair]:
    long, short = (y, x) if node.op_type == "Unsqueeze" else (x, y)
    shape = shape_of(long) or ()
    axes = (
        [attribute(node, "axis", 0)]
        if node.op_type in operators.ARG_REDUCTIONS
        else int_argument(node, 1, "axes")
    )
    if not axes:
        axes = [a for a, dim in enumerate(shape) if dim == 1 or node.op_type != "Squeeze"]
    kept = [a for a in range(len(shape)) if a not in {axis % len(shape) for axis in axes}]
    places = kept if rank_of(short) == len(shape) else range(len(kept))
    return (((long, a), (short, b)) for a, b in zip(kept, places, strict=True))


def _reshaped(source: Shape, target: Shape) -> Iterator[tuple[int, int]]:
    """Pairs of axes that a reshape leaves whole: one size, and as many elements before or after."""
    taken: set[int] = set()
    for a, dim in enumerate(source):
        before, after = dims.product(source[:a]), dims.product(source[a + 1 :])
        for b in range(len(target)):
            placed = before == dims.product(target[:b]) or after == dims.product(target[b + 1 :])
            if b not in taken and target[b] == dim and placed:
                taken.add(b)
                yield a, b
                break
        else:
            ones = [b for b, size in enumerate(target) if size == 1]
            if dim == 1 and source.count(1) == len(ones) == 1:
                yield a, ones[0]


def _einsum_links(node: ir.Node, y: ir.Value) -> Iterator[_AxisPair]:
    terms, result = operators.einsum_subscripts(node)
    out = operators.einsum_axes(result, rank_of(y) or 0)
    for term, value in zip(terms, topology.inputs_of(node), strict=False):
        for axis, letter in enumerate(operators.einsum_axes(term, rank_of(value) or 0)):
            if letter in out:
                yield (value, axis), (y, out.index(letter))


def _control_links(node: ir.Node) -> Iterator[_AxisPair]:
    for body in topology.subgraphs(node):
        skip = 2 if node.op_type == "Loop" else 0
        for given, value in zip(node.inputs[skip:], body.inputs[skip:], strict=False):
            if given is not None:
                yield from _aligned(given, value, range(-(rank_of(value) or 0), 0))
        for made, value in zip(body.outputs[skip // 2 :], node.outputs, strict=False):
            yield from _aligned(made, value, range(-(rank_of(made) or 0), 0))
