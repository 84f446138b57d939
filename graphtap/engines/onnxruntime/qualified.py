"""The operators whose values and gradients the tests have held to the CPU's, by provider."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.engines.onnxruntime.providers import CPU, Provider
from graphtap.graph import topology

QUALIFIED: dict[str, frozenset[str]] = {}


def is_qualified(provider: Provider, graph: ir.Graph) -> bool:
    """Whether the provider is known to be right on every operator of the graph."""
    known = QUALIFIED.get(provider.name, frozenset())
    return provider.name == CPU or all(node.op_type in known for node in topology.all_nodes(graph))
