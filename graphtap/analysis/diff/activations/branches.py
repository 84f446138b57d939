"""Replaces each `If` node by the branch that a batch takes.

Some models lie wholly inside one branch, and would otherwise be a single step. An `If` whose
condition reads activations stays, since an error before it could send B down the other branch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.topology import name_of
from graphtap.model import Model

# The name of each `If` that runs, with the attribute that holds the branch it takes.
TakenBranches = tuple[tuple[str, str], ...]


def taken_branches(model: Model, inputs: Mapping[str, Any]) -> TakenBranches:
    """The branch that each `If` takes for these inputs, unless activations decide it."""
    source = model.source
    if_nodes = list(_if_nodes(source.model.graph)) if source.native is None else []
    if not if_nodes:
        return ()
    known = kinds(source.model.graph)
    conditions = {name_of(node): topology.inputs_of(node)[0] for node in if_nodes}
    conditions = {name: x for name, x in conditions.items() if not _reads_activations(x, known)}
    stored = {name_of(x): facts.constant_of(x) for x in conditions.values()}
    values = {name: array for name, array in stored.items() if array is not None}
    if computed := [name_of(x) for x in conditions.values() if name_of(x) not in values]:
        tap = model.tap(computed, outputs=False)
        values |= tap({name: inputs[name] for name in tap.inputs if name in inputs}).values
    return tuple(
        (name, "then_branch" if values[name_of(x)].all() else "else_branch")
        for name, x in conditions.items()
        if name_of(x) in values
    )


def _if_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The `If` nodes outside loops."""
    for node in graph:
        if (node.domain, node.op_type) == ("", "If"):
            yield node
            for branch in topology.subgraphs(node):
                yield from _if_nodes(branch)


def _reads_activations(condition: ir.Value, known: Mapping[ir.Value, Kind]) -> bool:
    pending, seen = [condition], set()
    while pending:
        value = pending.pop()
        if value not in seen and known[value] is Kind.DATA:
            if facts.is_float(value):
                return True
            seen.add(value)
            pending += topology.reads(node) if (node := value.producer()) else []
    return False


def with_branches_inlined(model: Model, taken: TakenBranches) -> Model:
    """A copy of the model with the taken branches inlined. All names are kept."""
    copy, choices = model.source.standard.clone(), dict(taken)
    graph = copy.graph
    while if_nodes := [node for node in graph if name_of(node) in choices]:
        for node in if_nodes:
            _inline(graph, node, node.attributes[choices.pop(name_of(node))].value)
    return Model(model.source.with_graph(copy), model.runtime)


def _inline(graph: ir.Graph, if_node: ir.Node, branch: ir.Graph) -> None:
    nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    # The other branch must not stay on as a reader of the graph's tensors.
    for node in [n for other in topology.subgraphs(if_node) for n in topology.all_nodes(other)]:
        node.resize_inputs(0)
    for weight in weights:
        graph.register_initializer(weight)
    ends = [
        ir.Node("", "Identity", [result], name=f"{if_node.name}:{index}" if index else if_node.name)
        for index, result in enumerate(results)
    ]
    ir.convenience.replace_nodes_and_values(
        graph, if_node, [if_node], nodes + ends, if_node.outputs, [end.outputs[0] for end in ends]
    )
