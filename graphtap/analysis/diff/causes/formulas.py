"""Finds the wrong node where one model writes out what the other has as a fused operator."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.graph import patterns


def odd_one_out(
    fused: ir.Node, run: ModelRun, nodes: Sequence[ir.Node]
) -> tuple[str, ir.Node] | None:
    """The only one of `nodes` that departs from the formula of `fused`, and how it does."""
    formula = patterns.formula_of(fused)
    if formula is None or len(nodes) < 2:
        return None
    found = [
        (text, node)
        for node in nodes
        for text in patterns.deviations(formula, node, run.tapped.constants(node))
    ]
    if len(found) != 1:
        return None
    return f"{found[0][0]}, which has no place in A's {fused.op_type}", found[0][1]
