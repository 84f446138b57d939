"""How much memory a run needs, from the symbolic shapes of its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.shapes import dims
from graphtap.graph.subgraph import nodes_behind
from graphtap.plan import Plan

_NOMINAL = 128


@dataclass(frozen=True)
class _Evaluated:
    """The bytes at some sizes: what each graph returns, the largest tensor, and all tensors."""

    sizes: Mapping[str, int]
    kept: Mapping[ir.Graph, int]
    largest: int
    total: int


class Footprint:
    """A lower bound on a plan's memory. A size that depends on the data counts as 1."""

    def __init__(self, graph: ir.Graph, values: Mapping[str, ir.Value], plan: Plan) -> None:
        self._owners = topology.owners(graph)
        self._last: _Evaluated | None = None
        self._returned = [values[name] for name in plan.outputs]
        selected = [values[name] for name in plan.values]
        whole = [values[name] for name in plan.values if plan.reduction_of(name) is None]
        self._returned = list(dict.fromkeys(self._returned + whole))
        self._returned += [values[name] for name in plan.grads if plan.reduction_of(name) is None]
        self._returned += [values[name] for name in plan.weight_grads]
        ends = [v for v in self._returned + selected if v.graph is graph]
        needed = nodes_behind(graph.outputs if plan.objective else ends)
        self._intermediate = Counter(_size(value) for node in needed for value in node.outputs)
        self._kept = Counter((_size(value), topology.graph_of(value)) for value in self._returned)

    def bytes(
        self, sizes: Mapping[str, int], inputs: Mapping[str, Any], most: int | None = None
    ) -> int:
        """The larger of all that is returned, capped at `most`, and the largest intermediate."""
        at = self._at(sizes)
        kept = sum(size * self._trips(graph, inputs) for graph, size in at.kept.items())
        return max(min(kept, most or kept), at.largest)

    def total(self, sizes: Mapping[str, int]) -> int:
        """The bytes of all the tensors that the forward pass makes."""
        return self._at(sizes).total

    def _at(self, sizes: Mapping[str, int]) -> _Evaluated:
        """Most runs have the sizes of the run before."""
        if (last := self._last) is None or last.sizes != sizes:
            kept = Counter[ir.Graph]()
            for (size, graph), count in self._kept.items():
                kept[graph] += _evaluate(size, sizes) * count
            each = [(_evaluate(size, sizes), count) for size, count in self._intermediate.items()]
            largest, total = max(each, default=(0, 0))[0], sum(n * count for n, count in each)
            self._last = last = _Evaluated(dict(sizes), kept, largest, total)
        return last

    def _trips(self, graph: ir.Graph, inputs: Mapping[str, Any]) -> int:
        trips = 1
        while (owner := self._owners.get(graph)) is not None:
            graph = topology.graph_of(owner)
            if (
                owner.op_type == "Loop"
                and (limit := owner.inputs[0]) is not None
                and runs_out(owner)
            ):
                count = inputs.get(topology.name_of(limit), facts.constant_of(limit))
                trips *= 1 if count is None else max(int(np.max(count)), 0)
        return trips


def sizes_of(graph: ir.Graph, inputs: Mapping[str, Any]) -> dict[str, int]:
    """The size that these inputs give to each named dimension."""
    return {
        str(dims.shown(dim)): size
        for value in graph.inputs
        if isinstance(array := inputs.get(topology.name_of(value)), np.ndarray)
        for dim, size in zip(facts.shape_of(value) or (), array.shape, strict=False)
    }


def bytes_of(value: ir.Value, root: ir.Graph, sizes: Mapping[str, int]) -> int | None:
    """The size of a tensor, or None if only a run can tell."""
    shape = facts.shape_of(value)
    known = shape is not None and None not in map(dims.shown, shape) and value.graph is root
    return _evaluate(_size(value), sizes) if known else None


def nominal_bytes(value: ir.Value) -> int:
    """The size of a tensor if every dynamic dimension is 128, for comparing it with others."""
    return _evaluate(_size(value), {}, _NOMINAL)


def runs_out(loop: ir.Node) -> bool:
    """Whether a loop always runs its full trip count, as its condition never ends it early."""
    body = facts.attribute(loop, "body")
    go = body.outputs[0]
    while (node := go.producer()) is not None and node.op_type == "Identity":
        go = node.inputs[0]
    known = facts.constant_of(go)
    return go is body.inputs[1] or (known is not None and bool(known.all()))


def _size(value: ir.Value) -> dims.Shape:
    """The factors of a tensor's size in bytes."""
    width = 1 if value.dtype is None else value.dtype.numpy().itemsize
    return (width, *(facts.shape_of(value) or ()))


def _evaluate(factors: dims.Shape, sizes: Mapping[str, int], default: int = 1) -> int:
    total = 1
    for dim in factors:
        total *= max(dims.evaluate(dim, sizes, default), 0)
    return total
