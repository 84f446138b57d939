"""Takes one branch of a graph that is two models behind a flag, as a merged decoder is."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph import attention, facts, topology
from graphtap.graph.builder import Builder
from graphtap.graph.kinds import kinds
from graphtap.graph.names import SHARED_NAME
from graphtap.graph.rewrites.patch import rename


def switch_of(graph: ir.Graph) -> ir.Value | None:
    """The input that chooses the branch of an If which gives all the outputs, and has attention."""
    node = graph.outputs[0].producer() if graph.outputs else None
    if node is None or node.op_type != "If" or any(y.producer() is not node for y in graph.outputs):
        return None
    flag = topology.inputs_of(node)[0]
    return (
        flag if flag.is_graph_input() and attention.attended_values(graph, kinds(graph)) else None
    )


def inline_branch(graph: ir.Graph, flag: bool) -> None:
    """Replace the If behind `switch_of` by the nodes of one branch, in place."""
    node = graph.outputs[0].producer()
    assert node is not None
    branch: ir.Graph = facts.attribute(node, "then_branch" if flag else "else_branch")
    nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    graph.extend(nodes)
    for weight in weights:
        graph.initializers.add(weight)
    b = Builder(graph)
    b.replace(node, [b[result] for result in results])
    for value in list(topology.all_values(graph)):
        if value.graph is graph and (shared := value.meta.pop(SHARED_NAME, None)):
            rename(value, shared)
