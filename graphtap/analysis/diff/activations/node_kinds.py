"""The name under which a node's operator is compared with the other side's."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph import operators


def kind_of(node: ir.Node) -> str:
    """The plain operator behind a quantised node or a fused product. A Gemm counts as a MatMul.

    Other fused operators keep their names: a FastGelu in the place of a Gelu is a finding.
    """
    op = node.op_type
    if operators.is_quantised_op(op) or op.startswith("Fused"):
        op = operators.float_equivalent(op)
    return "MatMul" if op == "Gemm" else op
