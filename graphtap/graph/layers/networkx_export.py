"""A model's graph for networkx."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphtap.graph import topology
from graphtap.graph.layers.outline import ROOT, Outline
from graphtap.graph.names import Namer, public_name
from graphtap.graph.topology import name_of

if TYPE_CHECKING:
    import networkx as nx


def to_networkx(outline: Outline) -> nx.DiGraph[str]:
    """A vertex for each node and each input, and an edge wherever tensors pass between two.

    The results of a branch or body lead to the node that holds it, so there are no cycles.
    """
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    free = Namer(map(name_of, outline.scopes))
    vertex = {value: free(name_of(value)) for value in outline.graph.inputs}
    for value, name in vertex.items():
        graph.add_node(name, op="Input", layer=ROOT, outputs=(public_name(value),))
    for node, scope in outline.scopes.items():
        name, outputs = name_of(node), topology.outputs_of(node)
        layer = scope[-1].path if scope else ROOT
        graph.add_node(name, op=node.op_type, layer=layer, outputs=tuple(map(public_name, outputs)))
        vertex.update(dict.fromkeys(outputs, name))
        results = [value for body in topology.subgraphs(node) for value in body.outputs]
        for value in dict.fromkeys(topology.inputs_of(node) + results):
            if value in vertex:
                known = graph.get_edge_data(vertex[value], name, {}).get("tensors", ())
                graph.add_edge(vertex[value], name, tensors=(*known, public_name(value)))
    return graph
