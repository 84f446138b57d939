"""Says which provider runs each node, and what floating-point work has fallen back to the CPU."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Mapping

import onnx_ir as ir

from graphtap.engines.onnxruntime.providers import CPU
from graphtap.errors import listing
from graphtap.graph import facts, topology
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.topology import name_of
from graphtap.support.notes import Note, NoteKind

# What the runtime appends to the name of a node that it rewrites or fuses.
_SUFFIXES = re.compile(r"(_token_\d+|/\w*(Fusion|Optimizer|Transformer)\w*/?|_nhwc|_nchwc)+$")
# These move no floating-point element themselves.
_NO_WORK = ("Shape", "Size", "Constant", "If", "Loop", "Scan")


def original_name(name: str) -> str:
    """The name of the node or tensor after which the runtime has named a node of its own."""
    return _SUFFIXES.sub("", name)


def assigned_nodes(graph: ir.Graph, assignment: Mapping[str, str]) -> dict[ir.Node, str]:
    """The provider of each node that the runtime kept. `assignment` has the runtime's names."""
    nodes = {name_of(node): node for node in topology.all_nodes(graph)}
    renamed = {original_name(name): provider for name, provider in assignment.items()}
    return {
        nodes[n]: provider for n, provider in (renamed | dict(assignment)).items() if n in nodes
    }


def placement(graph: ir.Graph, assigned: Mapping[ir.Node, str], default: str) -> dict[str, str]:
    """The provider of every node. One that was fused or folded away has its first reader's."""
    found, nodes = dict(assigned), list(topology.all_nodes(graph))
    for node in reversed(nodes):
        neighbours = [*node.successors(), *node.predecessors()]
        found.setdefault(node, next((found[n] for n in neighbours if n in found), default))
    return {name_of(node): found[node] for node in nodes}


def fallen_back(graph: ir.Graph, assigned: Mapping[ir.Node, str]) -> list[ir.Node]:
    """The nodes on the CPU that read or write the elements of a floating-point tensor."""
    kind_of = kinds(graph)

    def is_work(value: ir.Value) -> bool:
        # The runtime chooses the CPU for the few numbers that it computes from sizes.
        shape = facts.shape_of(value)
        sizes = [size for size in shape or () if isinstance(size, int)]
        few = shape is not None and len(sizes) == len(shape) and math.prod(sizes) <= facts.SMALL
        return facts.is_float(value) and (kind_of[value] is Kind.DATA or not few)

    return [
        node
        for node, provider in assigned.items()
        if provider == CPU
        and node.op_type not in _NO_WORK
        and any(map(is_work, [*topology.inputs_of(node), *topology.outputs_of(node)]))
    ]


def fallback_notes(graph: ir.Graph, assigned: Mapping[ir.Node, str], provider: str) -> list[str]:
    nodes = fallen_back(graph, assigned)
    if not nodes:
        return []
    counts = collections.Counter(node.op_type for node in nodes).most_common()
    operators = listing(f"{count} {op_type}" for op_type, count in counts)
    text = (
        f"Floating-point work runs on the CPU, not on {provider}: {operators} "
        f"({listing(map(name_of, nodes), 3)}). `tap.placement` has every node."
    )
    return [Note(text, NoteKind.FALLBACK)]
