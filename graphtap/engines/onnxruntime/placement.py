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
from graphtap.graph.topology import name_of
from graphtap.support.notes import Note, NoteKind

# What the runtime appends to the name of a node that it rewrites or fuses.
_SUFFIXES = re.compile(r"(_token_\d+|/\w*(Fusion|Optimizer|Transformer)\w*/?|_nhwc|_nchwc)+$")
# Tensors up to this size are scales and sizes, which the runtime computes on the CPU by choice.
_SMALL = 8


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


def fallen_back(assigned: Mapping[ir.Node, str]) -> list[ir.Node]:
    """The nodes on the CPU that read or write the elements of a floating-point tensor."""
    return [
        node
        for node, provider in assigned.items()
        if provider == CPU
        and node.op_type not in ("Shape", "Size", "Constant", "If", "Loop", "Scan")
        and any(map(_is_float_data, [*topology.inputs_of(node), *topology.outputs_of(node)]))
    ]


def _is_float_data(value: ir.Value) -> bool:
    shape = facts.shape_of(value)
    sizes = [size for size in shape or () if isinstance(size, int)]
    small = shape is not None and len(sizes) == len(shape) < 2 and math.prod(sizes) <= _SMALL
    return facts.is_float(value) and not small


def fallback_notes(assigned: Mapping[ir.Node, str], provider: str) -> list[str]:
    nodes = fallen_back(assigned)
    if not nodes:
        return []
    counts = collections.Counter(node.op_type for node in nodes).most_common()
    kinds = listing(f"{count} {op_type}" for op_type, count in counts)
    text = (
        f"Floating-point work runs on the CPU, not on {provider}: {kinds} "
        f"({listing(map(name_of, nodes), 3)}). `tap.placement` has every node."
    )
    return [Note(text, NoteKind.FALLBACK)]
