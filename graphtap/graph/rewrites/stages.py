"""Cuts a graph into stages that run one after another, and so give its outputs a few at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.rewrites.expose import is_native
from graphtap.graph.subgraph import GIVEN, excerpt, in_order_behind
from graphtap.graph.topology import name_of


@dataclass(frozen=True)
class GraphStage:
    """A part of a graph as a model. Its outputs are the graph's own, and those that later read."""

    model: ir.Model
    # The tensor that each input stands for: an input of the graph, or an earlier stage's output.
    reads: Mapping[str, str]


def into_stages(model: ir.Model, sizes: Mapping[ir.Value, int], budget: int) -> list[GraphStage]:
    """Stages that compute the outputs in `sizes` in that order, about `budget` bytes in each.

    A tensor that is the same on every run is computed in each stage that reads it, since the
    runtime folds and packs only the weights that it can see.
    """
    constants = _constants(model.graph)
    given: set[ir.Value] = set(model.graph.inputs)
    needs: dict[ir.Value, list[ir.Node]] = {}
    done = given | constants
    for value in sizes:
        needs[value] = [] if value in done else in_order_behind([value], done)
        done.update(output for node in needs[value] for output in node.outputs)
    last_read = {
        read: place
        for place, (value, nodes) in enumerate(needs.items())
        for read in (value, *(read for node in nodes for read in topology.reads(node)))
    }
    stages = []
    for outputs, handed_on in _cuts(needs, last_read, sizes, budget):
        # An output that an earlier stage has handed on is not given twice.
        wanted = [value for value in dict.fromkeys([*outputs, *handed_on]) if value not in given]
        if wanted:
            stages.append(_stage(model, wanted, given))
        given.update(handed_on)
    return stages


def _constants(graph: ir.Graph) -> set[ir.Value]:
    found = set(graph.initializers.values())
    for node in graph:
        is_plain = node.domain == "" and not topology.subgraphs(node)
        if is_plain and not operators.is_random(node) and found.issuperset(topology.reads(node)):
            found.update(node.outputs)
    return found


def _cuts(
    needs: Mapping[ir.Value, Sequence[ir.Node]],
    last_read: Mapping[ir.Value, int],
    sizes: Mapping[ir.Value, int],
    budget: int,
) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
    """For each stage, the graph's outputs that it gives, and the tensors that it hands on."""
    outputs: list[ir.Value] = []
    alive: list[ir.Value] = []
    used = 0
    for place, (value, nodes) in enumerate(needs.items()):
        if used and used + sizes[value] > budget:
            alive = [made for made in alive if last_read.get(made, -1) >= place]
            if all(map(_can_pass, alive)):
                yield outputs, alive
                outputs, alive, used = [], [], 0
        outputs.append(value)
        alive += [made for node in nodes for made in node.outputs]
        used += sizes[value]
    yield outputs, []


def _can_pass(value: ir.Value) -> bool:
    """Whether a tensor arrives unchanged. Inside a session, the CPU keeps halves in float32."""
    dtype = value.dtype
    if not facts.is_tensor(value) or dtype is None:
        return False
    return is_native(dtype) and dtype not in (*facts.HALF_TYPES, ir.DataType.STRING)


def _stage(model: ir.Model, wanted: Sequence[ir.Value], given: Collection[ir.Value]) -> GraphStage:
    part = excerpt(model, wanted, given)
    reads = {name_of(value): name_of(value).removeprefix(GIVEN) for value in part.graph.inputs}
    originals = {name_of(value): value for value in given}
    for value in part.graph.inputs:
        # The optimiser needs the numbers of channels to keep the CPU's blocked layout.
        if (shape := facts.shape_of(originals[reads[name_of(value)]])) is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in shape])
    return GraphStage(part, reads)
