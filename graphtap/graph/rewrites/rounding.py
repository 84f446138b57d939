"""Makes a float16 or bfloat16 graph round after every node, on a provider that would not.

ONNX Runtime's CPU provider computes a run of float16 nodes in float32, and rounds once at its end.
That hides every overflow within the run. It does keep the casts that a graph spells out.
"""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import HALF_TYPES, DataType
from graphtap.graph.names import namer_for

# They compute nothing, and every provider runs them in any type.
_EXACT = (
    operators.MOVES - operators.with_forms("Dropout")
    | operators.CONVERSIONS
    | operators.UNREAD_INPUT.keys()
    | operators.named("Concat Gather Slice Split")
)


def half_type(graph: ir.Graph) -> DataType | None:
    """Float16 or bfloat16, if any node of a graph computes in one."""
    nodes = filter(_computes_in_half, topology.all_nodes(graph))
    types = (value.dtype for node in nodes for value in topology.inputs_of(node))
    return next((dtype for dtype in types if dtype in HALF_TYPES), None)


def round_after_every_node(graph: ir.Graph) -> None:
    """Compute each half-precision node in float32 between two casts, in place.

    Every tensor keeps its name and its type.
    """
    free = namer_for(graph)
    for node in list(filter(_computes_in_half, topology.all_nodes(graph))):
        inner = topology.graph_of(node)
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALF_TYPES:
                cast = cast_node(value, DataType.FLOAT, free(f"graphtap/widened:{value.name}"))
                inner.insert_before(node, cast)
                node.replace_input_with(index, cast.outputs[0])
        for value in topology.outputs_of(node):
            if (dtype := value.dtype) in HALF_TYPES:
                name, cast = value.name, cast_node(value, dtype, free("graphtap/rounding"))
                inner.insert_after(node, cast)
                value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
                cast.replace_input_with(0, value)
                value.name, cast.outputs[0].name = free(f"graphtap/unrounded:{name}"), name
                value.type = ir.TensorType(DataType.FLOAT)


def cast_node(value: ir.Value, dtype: DataType, name: str) -> ir.Node:
    """A Cast of `value` that is in no graph yet. It and its output are called `name`."""
    node = ir.Node("", "Cast", [value], [ir.AttrInt64("to", dtype)], name=name)
    [result] = node.outputs
    result.name, result.type, result.shape = name, ir.TensorType(dtype), value.shape
    facts.set_facts(result, facts.shape_of(value))
    return node


def _computes_in_half(node: ir.Node) -> bool:
    inputs = topology.inputs_of(node)
    return (
        any(value.dtype in HALF_TYPES for value in inputs)
        and node.op_type not in _EXACT
        # A library's own operator may have no kernel for float32.
        and node.domain in ("", "com.microsoft")
        and not topology.subgraphs(node)
        and "dtype" not in node.attributes
        and all(map(facts.is_tensor, (*inputs, *topology.outputs_of(node))))
    )
