"""Removes what a graph's outputs do not need."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph.topology import all_nodes, subgraphs


def prune(graph: ir.Graph) -> None:
    """Remove dead nodes, weights and inputs, in place."""
    _prune(graph)
    graph.inputs[:] = [value for value in graph.inputs if _used(value)]
    domains = {"", *(node.domain for node in all_nodes(graph))}
    for domain in set(graph.opset_imports) - domains:
        del graph.opset_imports[domain]


def _used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _prune(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        if not any(map(_used, node.outputs)):
            remove(graph, node)
            continue
        for inner in subgraphs(node):
            _prune(inner)
    for name, value in list(graph.initializers.items()):
        if not _used(value):
            del graph.initializers[name]


def remove(graph: ir.Graph, node: ir.Node) -> None:
    """Remove a node that nothing reads, so that what its bodies captured is free too."""
    for inner in subgraphs(node):
        for nested in all_nodes(inner):
            nested.resize_inputs(0)
    graph.remove(node, safe=True)
