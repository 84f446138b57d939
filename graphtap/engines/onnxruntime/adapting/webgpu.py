"""Leaves to the CPU the nodes that WebGPU accepts, and then fails on or gets wrong."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from graphtap.engines.onnxruntime.providers import Provider
from graphtap.graph import facts, topology
from graphtap.graph.topology import name_of

_OPTION = "forceCpuNodeNames"


def adapted(provider: Provider, graph: ir.Graph, on_cpu: Collection[str]) -> Provider:
    """The provider, told to leave the faulty nodes and `on_cpu` to the CPU, besides the user's."""
    names = [name_of(n) for n in topology.all_nodes(graph) if n.name in on_cpu or _is_faulty(n)]
    joined = "\n".join(filter(None, [provider.options.get(_OPTION), *names]))
    return replace(provider, options=provider.options | {_OPTION: joined}) if names else provider


def _is_faulty(node: ir.Node) -> bool:
    match node.op_type:
        case "MaxPool":
            # It has no indices.
            return len(topology.outputs_of(node)) > 1
        case "ConvTranspose":
            return _is_faulty_conv_transpose(node)
    return False


def _is_faulty_conv_transpose(node: ir.Node) -> bool:
    shape, groups = facts.shape_of(topology.inputs_of(node)[1]), facts.attribute(node, "group", 1)
    # It fails on three spatial axes, and refuses a graph with `output_shape`.
    if shape is None or len(shape) > 4 or "output_shape" in node.attributes:
        return True
    # It is wrong, without an error, where a group makes one channel of several.
    inputs, outputs = shape[:2]
    return groups > 1 and inputs != groups and not (isinstance(outputs, int) and outputs > 1)
