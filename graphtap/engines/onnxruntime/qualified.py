"""The operators whose values and gradients the tests have held to the CPU's, by provider."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.engines.onnxruntime.providers import CPU, WEBGPU, Provider
from graphtap.graph import facts, topology
from graphtap.graph.facts import DataType
from graphtap.graph.operators import named

# WebGPU is tested on a software adapter. So its products, convolutions and normalisations are left
# out, whose kernels differ from one GPU to another, and functions whose precision is the driver's.
# OpenVINO has no entry: it compiles whole graphs, and is wrong on some whose nodes are right alone.
QUALIFIED: dict[str, frozenset[str]] = {
    WEBGPU: named(
        "Add Cast Concat Div Expand Gather Greater Mul Neg Relu Reshape Slice Split Squeeze Sub "
        "Transpose Unsqueeze Where"
    )
}
_TESTED_TYPES = {DataType.FLOAT, *facts.INDEX_TYPES}


def is_qualified(provider: Provider, graph: ir.Graph) -> bool:
    """Whether the provider is known to be right on every operator and type of the graph."""
    known = QUALIFIED.get(provider.name, frozenset())
    return provider.name == CPU or (
        all(not node.domain and node.op_type in known for node in topology.all_nodes(graph))
        and all(value.dtype in _TESTED_TYPES for value in topology.all_values(graph))
    )
