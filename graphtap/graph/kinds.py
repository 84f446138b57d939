"""Tells the data that flows through a model from its constants and its shape arithmetic."""

from __future__ import annotations

import enum

import onnx_ir as ir

from graphtap.graph import operators, topology
from graphtap.graph.facts import is_float, shape_of
from graphtap.graph.shapes import dims


class Kind(enum.IntEnum):
    """What a tensor depends on. A node's outputs have the highest kind among its inputs."""

    CONSTANT = 0
    SHAPE = 1
    DATA = 2


def kinds(graph: ir.Graph) -> dict[ir.Value, Kind]:
    """The kind of every value, in nested graphs too."""
    found: dict[ir.Value, Kind] = {}
    for inner in topology.all_graphs(graph):
        found.update(dict.fromkeys(inner.inputs, Kind.DATA))
        found.update(dict.fromkeys(inner.initializers.values(), Kind.CONSTANT))
    for node in topology.all_nodes(graph):
        inputs = topology.inputs_of(node)
        results = [value for inner in topology.subgraphs(node) for value in inner.outputs]
        kind = max((found[value] for value in results or inputs), default=Kind.CONSTANT)
        if node.op_type in operators.SHAPE_READERS or (results and kind is Kind.CONSTANT):
            kind = Kind.SHAPE
        elif node.op_type in operators.RANDOM_GENERATORS:
            kind = Kind.DATA
        elif kind is Kind.SHAPE and any(
            found[v] is Kind.CONSTANT and _is_embedding_table(v) for v in inputs
        ):
            # Position embeddings depend on the input's length alone, and are data all the same.
            kind = Kind.DATA
        found.update(dict.fromkeys(node.outputs, kind))
    return found


def _is_embedding_table(value: ir.Value) -> bool:
    size = dims.product(shape_of(value) or ())
    quantised = value.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    return (is_float(value) or quantised) and isinstance(size, int) and size > 8
