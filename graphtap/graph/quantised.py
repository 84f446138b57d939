"""Recognises quantised graphs."""

from __future__ import annotations

import re

import onnx_ir as ir

from graphtap.graph.topology import all_nodes

_QUANTISED = re.compile(r"uantize|^Q[A-Z]|Integer|NBits|Bnb4|FpQ4")


def is_quantised_op(op_type: str) -> bool:
    return _QUANTISED.search(op_type) is not None


def is_quantised(graph: ir.Graph) -> bool:
    return any(map(is_quantised_op, {node.op_type for node in all_nodes(graph)}))
