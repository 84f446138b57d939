"""Makes the random operators of both sides draw the same numbers.

The runtime seeds a node by its place in the graph, which fusion, a tap or another exporter changes.
"""

from __future__ import annotations

import onnx_ir as ir

from graphtap.analysis.diff.activations.opening import OpenedSide
from graphtap.graph import operators, topology
from graphtap.graph.topology import name_of
from graphtap.model import Model

NOTE = "Random operators without a seed got the same one on both sides."


def random_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in topology.all_nodes(graph) if node.op_type in operators.RANDOM]


def seeded_alike(a: OpenedSide, b: OpenedSide) -> tuple[OpenedSide, OpenedSide]:
    """Both sides, with one seed for each pair of random nodes: by name, or else in order.

    A node that has a seed keeps it.
    """
    if not isinstance(a, Model) or not isinstance(b, Model):
        return a, b
    in_a, in_b = (list(map(name_of, random_nodes(x.source.standard.graph))) for x in (a, b))
    # MXNet's engine has its own generator.
    if not (in_a and in_b and a.runtime.abilities.runs_onnx and b.runtime.abilities.runs_onnx):
        return a, b
    return _seeded(a, in_a), _seeded(b, in_a if set(in_a) == set(in_b) else in_b)


def _seeded(model: Model, order: list[str]) -> Model:
    copy = model.source.standard.clone()
    # The runtime's generator gives similar first numbers for seeds that are close.
    seeds = {name: 7_654_321 * (index + 1) % 2**24 for index, name in enumerate(order)}
    for node in random_nodes(copy.graph):
        node.attributes.setdefault("seed", ir.AttrFloat32("seed", seeds[name_of(node)]))
    source = model.source.with_graph(copy)
    source.notes = [*source.notes, NOTE]
    return Model(source, model.runtime)
