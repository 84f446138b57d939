"""Makes a default session run on integers the products that were chosen, and no others.

A Sum of one tensor is a copy that the runtime's optimiser neither removes nor looks through.
"""

from __future__ import annotations

import onnx_ir as ir

from graphtap.analysis.precision.int8.units import MOVING_OPERATORS
from graphtap.graph import operators, topology
from graphtap.graph.builder import Builder
from graphtap.graph.names import namer_for

_CLIPS = operators.named("Clip Relu")
_SKIPPED = MOVING_OPERATORS | {"Identity"}


def steer_fusions(graph: ir.Graph) -> None:
    """Put a copy, in place, wherever the runtime would otherwise go against the choice."""
    b, free = Builder(graph), namer_for(graph)

    def copy_before(node: ir.Node) -> None:
        copy = b.node("Sum", 1, b[topology.inputs_of(node)[0]])
        copy.name = free(f"{node.name}/copy")
        copy.metadata_props.update(node.metadata_props)
        node.replace_input_with(0, copy.outputs[0])

    for node in [x for x in graph if x.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]:
        x, weight = map(_is_dequantised, topology.inputs_of(node)[:2])
        is_enclosed = x and _is_quantised(node.outputs[0])
        # It quantises a float32 weight between two quantisers, and with one scale for all of it.
        if is_enclosed and not weight and node.op_type != "MatMul":
            copy_before(node)
        # It fuses a matrix product with a float32 result only if no ReLU follows.
        if x and weight and not is_enclosed and node.op_type in ("Gemm", "MatMul"):
            for clip in (after for after in node.outputs[0].consumers() if after.op_type in _CLIPS):
                copy_before(clip)


def _is_dequantised(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and node.op_type in _SKIPPED:
        value = topology.inputs_of(node)[0]
    return node is not None and node.op_type == "DequantizeLinear"


def _is_quantised(value: ir.Value) -> bool:
    return any(
        node.op_type == "QuantizeLinear"
        or (node.op_type in _SKIPPED | _CLIPS and _is_quantised(node.outputs[0]))
        for node in value.consumers()
    )
