"""The classes of operators that a comparison tells apart."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph.shapes.shape_rules import operators

MOVES = operators("Identity Reshape Transpose Flatten Squeeze Unsqueeze Dropout")
CONVERSIONS = operators("Cast CastLike QuantizeLinear DequantizeLinear")
_KINDS = {"Gemm": "MatMul", "FusedGemm": "MatMul", "FusedMatMul": "MatMul", "FusedConv": "Conv"}


def kind_of(node: ir.Node) -> str:
    """The operator, under one name for all its forms."""
    op = node.op_type.removeprefix("QLinear").removesuffix("Integer").replace("QGemm", "Gemm")
    return _KINDS.get(op, op)
