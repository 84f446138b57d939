"""Traversals of a graph and of the graphs nested in it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches or body of a node."""
    # This is called for every node in every traversal, and the mapping's own methods are slow.
    if not (attributes := node.attributes.data):
        return []
    return [attr.value for attr in attributes.values() if type(attr.value) is ir.Graph]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in forward order, so the inside of a node comes before the node."""
    for node in graph:
        for inner in subgraphs(node):
            yield from all_nodes(inner)
        yield node


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every input, initializer and node output, in forward order."""
    yield from (value for value in graph.inputs if not value.is_initializer())
    yield from graph.initializers.values()
    for node in graph:
        for inner in subgraphs(node):
            yield from all_values(inner)
        yield from outputs_of(node)


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for value in all_values(graph)}


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def graph_of(item: ir.Value | ir.Node) -> ir.Graph:
    assert isinstance(item.graph, ir.Graph)
    return item.graph


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The inputs, without the optional ones that are omitted."""
    return [value for value in node.inputs if value is not None]


def outputs_of(node: ir.Node) -> list[ir.Value]:
    """The outputs, without the optional ones that are omitted."""
    return [value for value in node.outputs if value.name]


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that `graph` reads."""
    own = {*graph.inputs, *graph.initializers.values()}
    own.update(value for node in graph for value in node.outputs)
    read = [value for node in graph for value in reads(node)] + list(graph.outputs)
    return [value for value in dict.fromkeys(read) if value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """All that a node reads: its inputs, and what its branches or body capture."""
    return inputs_of(node) + [value for inner in subgraphs(node) for value in captures(inner)]


def owners(graph: ir.Graph) -> dict[ir.Graph, ir.Node]:
    """The node that holds each nested graph."""
    return {inner: node for node in all_nodes(graph) for inner in subgraphs(node)}
