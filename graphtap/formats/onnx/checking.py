"""Checks that a graph is wired soundly, and sorts it. The runtime checks the operators."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphtap.formats.onnx.weights import tensor_holders
from graphtap.graph import topology
from graphtap.graph.facts import attribute

_DATA_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
# Larger tensors are not decoded only to check them.
_LARGEST_DECODED = 2**14


def check_and_sort(graph: ir.Graph) -> None:
    """Sort a graph in place, and raise ValueError if it is wired wrongly.

    `onnx.checker` would refuse models that run.
    """
    if not all(isinstance(domain, str) for domain in graph.opset_imports):
        raise ValueError("the name of an opset is not text.")
    if graph.opset_imports.get("", 1) < 1:
        raise ValueError(f"there is no opset {graph.opset_imports['']}.")
    for inner in topology.all_graphs(graph):
        _decode_names(inner)
    for tensor, *_ in tensor_holders(graph):
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            _check_tensor(tensor)
    defined = set(topology.all_values(graph))
    for value in defined:
        if value.dtype == ir.DataType.UNDEFINED:
            if value.producer() is None:
                raise ValueError(f"its input {value.name!r} has no type.")
            value.type = None
    seen: set[ir.Node | None] = {None}
    in_order = True
    for node in topology.all_nodes(graph):
        what = f"{node.op_type} node {node.name!r}"
        for value in topology.inputs_of(node):
            if value not in defined:
                raise ValueError(f"{what} reads {value.name!r}, which nothing produces.")
            in_order &= value.producer() in seen
        if not _bodies_fit(node):
            raise ValueError(f"the inputs, outputs and nested graphs of {what} do not fit.")
        if (node.domain, node.op_type) == ("", "Cast") and _casts_to_nothing(node):
            raise ValueError(f"{what} casts to no type.")
        seen.add(node)
    for inner in topology.all_graphs(graph):
        for value in inner.outputs:
            if value not in defined:
                raise ValueError(f"nothing produces its output {value.name!r}.")
    if not in_order:
        try:
            graph.sort()
        except ValueError:
            raise ValueError("its graph has a cycle.") from None


def _casts_to_nothing(node: ir.Node) -> bool:
    target = node.attributes.get("to")
    return target is not None and target.value == ir.DataType.UNDEFINED


def _check_tensor(tensor: ir.serde.TensorProtoTensor) -> None:
    """Raise ValueError if a stored tensor's numbers do not fit its type and shape."""
    proto, what = tensor.raw, f"the tensor {tensor.name or 'of a node'!r}"
    if tensor.dtype == ir.DataType.UNDEFINED:
        raise ValueError(f"{what} has no type.")
    own = onnx.helper.tensor_dtype_to_field(proto.data_type)
    if any(getattr(proto, field) for field in _DATA_FIELDS if field != own):
        raise ValueError(f"{what} is {tensor.dtype.name}, and holds numbers of another type.")
    if tensor.size <= _LARGEST_DECODED:
        try:
            tensor.numpy()
        except ValueError as cause:
            raise ValueError(f"the numbers of {what} do not fit its shape: {cause}") from None


def _decode_names(graph: ir.Graph) -> None:
    """Turn names that are not UTF-8, which protobuf returns as bytes, into text."""
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    items: list[ir.Graph | ir.Node | ir.Value] = [graph, *graph, *values]
    for item in items:
        name: object = item.name
        if isinstance(name, bytes):
            item.name = name.decode(errors="backslashreplace")
        item.doc_string = None
    if not all(
        isinstance(text, str) for n in graph for text in (n.op_type, n.domain, *n.attributes)
    ):
        raise ValueError("the name of an operator or an attribute is not text.")


def _bodies_fit(node: ir.Node) -> bool:
    inputs, outputs = len(node.inputs), len(node.outputs)
    if node.domain != "" or node.op_type not in ("If", "Loop", "Scan", "SequenceMap"):
        return node.domain != "" or not topology.subgraphs(node)
    keys = ("then_branch", "else_branch") if node.op_type == "If" else ("body",)
    if any(key in node.attributes and node.attributes[key].is_ref() for key in keys):
        return True
    bodies = [attribute(node, key) for key in keys]
    if not all(isinstance(body, ir.Graph) for body in bodies):
        return False
    sizes = {(len(body.inputs), len(body.outputs)) for body in bodies}
    if node.op_type == "If":
        return len(topology.inputs_of(node)) == 1 and sizes == {(0, outputs)}
    if node.op_type == "Loop":
        carried = node.inputs[2:]
        return None not in carried and sizes == {(len(carried) + 2, outputs + 1)}
    # At opset 8, Scan has one more input than its body.
    return sizes <= {(inputs, outputs), (inputs - 1, outputs)}
