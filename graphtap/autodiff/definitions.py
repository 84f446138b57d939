"""Writes an operator out as the function by which the ONNX standard defines it."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.copying import expand_call
from graphtap.graph.protos import write_type
from graphtap.graph.rewrites.upgrade import upgrade_nodes
from graphtap.graph.schemas import schema_of
from graphtap.graph.shapes.inference import Inference


def definition_of(b: Builder, node: ir.Node) -> ir.Function | None:
    """The function by which the standard defines an operator, if it does."""
    opset = b.root.opset_imports.get(node.domain, 1)
    schema: Any = schema_of(node.op_type, node.domain, opset)
    if schema is None:
        return None
    fixed = [v for v in schema.function_opset_versions if v <= opset]
    varying = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
    content = None
    if varying:
        types = [onnx.TypeProto() if v is None else write_type(v, {}) for v in node.inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            max(varying),
            ir.serde.serialize_node(node).SerializeToString(),
            [proto.SerializeToString() for proto in types],
        )
    elif fixed:
        content = schema.get_function_with_opset_version(max(fixed))
    proto = onnx.FunctionProto.FromString(content or b"")
    if not proto.node:
        return None
    # A body does not compute the optional outputs that this node leaves out.
    made = {name for inner in proto.node for name in inner.output}
    for name in (name for name in proto.output if name not in made):
        proto.node.append(onnx.helper.make_node("Identity", proto.input[:1], [name]))
    function = ir.serde.deserialize_function(proto)
    for name, attr in schema.attributes.items():
        if attr.default_value.name:
            function.attributes[name] = ir.serde.deserialize_attribute(attr.default_value)
    return function


def write_out(b: Builder, node: ir.Node) -> list[Tensor | None]:
    """Append the nodes of the operator's definition, and return their results."""
    function = definition_of(b, node)
    assert function is not None
    nodes, results = expand_call(node, function, lambda name: b.name(f"{node.name}/{name}"))
    inference = Inference(b.root.opset_imports)
    # Readers of the results follow them if an upgrade replaces their nodes.
    ends = [ir.Node("", "Identity", [value]) if value else None for value in results]
    for inner in (*nodes, *filter(None, ends)):
        b.append(inner)
        upgrade_nodes(b, [inner], function.opset_imports.get("", b.opset))
        if inner.graph is not None:
            inference.node(inner)
    return [None if end is None else b[end.outputs[0]] for end in ends]
