"""The nodes of A that a quantiser or a converter must skip, to avoid an error of B's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.causes.number_range import limits, overflows, underflowed
from graphtap.analysis.diff.local_errors.steps import Segment
from graphtap.graph import operators, topology
from graphtap.graph.operators import PASS_THROUGH
from graphtap.graph.topology import name_of

_WEIGHTED = operators.PRODUCTS | {"Gather"}
# A quantiser gives their results the grid of their inputs, and quantises nothing for their sake.
_KEEP_GRID = PASS_THROUGH | operators.named("Relu Clip MaxPool AveragePool Resize Slice Pad Gather")
# Other inputs may give larger values than those that were seen.
_MARGIN = 2


def for_quantiser(a: Segment, b: Segment) -> list[str]:
    """The nodes to leave in float for a step that only B has quantised, its own node first.

    A tensor is quantised for its producer and for each consumer, so all of those must be skipped.
    """
    run = a.side
    if not b.quantised or a.quantised or not isinstance(run, ModelRun):
        return []
    group = run.group[a.tensor]
    nodes = a.nodes or run.nodes_between(a.tensor, _OtherGroups(run, group))
    work = [node for node in nodes if node.op_type not in PASS_THROUGH]
    # A quantiser fuses an activation into the node before it, and goes by that node's name.
    if len(work) == 1 and work[0].op_type in ("Relu", "Clip"):
        work = [*filter(None, (value.producer() for value in work[0].inputs[:1] if value)), *work]
    own = next((node for node in work if kind_of(node) in _WEIGHTED), next(iter(work), None))
    rounds_only = all(node.op_type in PASS_THROUGH for node in b.nodes)
    rounds_result = rounds_only or b.nodes[-1].op_type in operators.QUANTISERS
    readers = list(_quantising_readers(run, run.tensors[group])) if rounds_result else []
    names = [run.tapped.producer(node).node for node in filter(None, [own, *readers])]
    # Dynamic quantisation splits a Gemm and renames it before it reads the list.
    if own and own.op_type == "Gemm" and any(n.op_type == "MatMulInteger" for n in b.nodes):
        names[0] += "_MatMul"
    return list(dict.fromkeys(names))


class _OtherGroups:
    """The first tensor of every group but one."""

    def __init__(self, run: ModelRun, group: str) -> None:
        self._groups, self._group = run.members, group

    def __contains__(self, name: object) -> bool:
        return name != self._group and name in self._groups


def _quantising_readers(run: ModelRun, value: ir.Value) -> Iterator[ir.Node]:
    pending = [value]
    while pending:
        for node in filter(run.tapped.signatures.__contains__, pending.pop().consumers()):
            if node.op_type in _KEEP_GRID:
                pending += node.outputs[:1]
            else:
                yield node


def out_of_range(run: ModelRun, dtype: np.dtype[np.generic]) -> set[str]:
    """A's tensors that overflow a type, or come close to it."""
    floats = ((name, x) for name, x in run.values.items() if measure.is_float(x))
    return {name for name, x in floats if overflows(x, dtype, _MARGIN)}


def masks_among(run: ModelRun, tensors: Iterable[str], dtype: np.dtype[np.generic]) -> list[str]:
    """Those of A's tensors that hide positions with a number too low for a type."""
    floats = (name for name in tensors if measure.is_float(run.values[name]))
    lowest = -float(limits(dtype).max)
    return [name for name in floats if measure.wide(run.values[name]).min(initial=0) < lowest]


def with_later_ones(run: ModelRun, tensors: Iterable[str], dtype: np.dtype[np.generic]) -> set[str]:
    """Some tensors of A, and those after them that are as tiny, or hold the same mask."""

    def tiny(name: str) -> float:
        size = np.abs(measure.wide(run.values[name]))
        return float(np.mean((size > 0) & (size < float(limits(dtype).smallest_normal))))

    def usable(name: str) -> bool:
        return measure.is_float(x := run.values.get(name)) and bool(x.size)

    found = set(tensors)
    pending = [(n, float(underflowed(run.values[n], dtype).mean())) for n in found if usable(n)]
    while pending:
        name, share = pending.pop()
        for node in run.tensors[name].consumers():
            for later in filter(usable, map(name_of, node.outputs)):
                is_tiny = share and tiny(later) >= share / 2
                if later not in found and (
                    is_tiny or len(masks_among(run, (name, later), dtype)) == 2
                ):
                    found.add(later)
                    pending.append((later, share))
    return found


def for_converter(run: ModelRun, tensors: set[str], nodes: set[str]) -> list[str]:
    """In A's order: `nodes`, and every node that makes or reads one of `tensors`."""
    found = {
        run.tapped.producer(node).node: None
        for node in run.tapped.nodes
        if node.op_type not in operators.SHAPE_READERS
        and (
            run.tapped.producer(node).node in nodes
            or not tensors.isdisjoint(map(name_of, (*topology.reads(node), *node.outputs)))
        )
    }
    return list(found)
